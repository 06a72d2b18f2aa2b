"""Tells the comparison of weights about Keras's broadcasts and updates, as they run.

It counts the updates of any optimizer, so it does not depend on a wrapper having run.
"""

import functools
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import xxhash

from byteps_like._core.process_sets import ProcessSet
from byteps_like._keras.backend import Action, backend
from byteps_like._keras.variables import is_variable, notes_of
from byteps_like._training import weight_check
from byteps_like._training.notes import Notes

_this_thread = threading.local()


def note_broadcast(variables: Sequence[Any], process_set: ProcessSet, updates: Any) -> None:
    """Records that the members have the same values, or will once `updates` have run."""
    if not backend.is_eager():
        # It may be in a branch that is seldom taken, so the count of updates goes on.
        note_given(variables, process_set, updates)
    else:
        weight_check.note_broadcast(_notes_among(variables), process_set)


def note_given(variables: Sequence[Any], among: ProcessSet | None, results: Any) -> None:
    """As `note_wrapped`, but only for the variables that are not yet watched."""
    unknown = _notes_among(variables)

    def enrol(_: object) -> None:
        weight_check.share([each for each in unknown if not each.is_watched], among)
        unknown.clear()

    if unknown:
        _enrol(("given", *unknown), enrol, results)


def note_wrapped(variables: Sequence[Any], among: ProcessSet | None, results: Any) -> None:
    """Records that a wrapper keeps the variables equal `among` these ranks; None if they differ."""
    listed, is_new = _notes_among(variables), True

    def enrol(_: object) -> None:
        nonlocal is_new
        if is_new or listed[0].shared_among is not among:
            weight_check.share(listed, among)
        is_new = False

    if listed:
        _enrol(("wrapped", listed[0]), enrol, results)


def note_gradients(variables: Sequence[Any], results: Any) -> None:
    """Counts a step as an update, unless some optimizer counts the updates of these variables."""
    if listed := _notes_among(variables):
        backend.now_or_in_each_run(
            ("step", listed[0]), functools.partial(_count_step, listed), results
        )


def step_counter(
    variables: Sequence[Any], before_reading: Callable[[], None]
) -> Callable[[], None]:
    """As `note_gradients`, for a loop that is in Python."""
    listed = _notes_among(variables)

    def digest(chosen: Sequence[Notes]) -> list[str]:
        before_reading()
        return _digests(chosen, None)

    return functools.partial(weight_check.count_step, listed, digest) if listed else lambda: None


def is_updating() -> bool:
    """Whether this thread is inside an optimizer's update. It is not known under a strategy."""
    return getattr(_this_thread, "is_updating", False)


def counting_update(variables: Sequence[Any], apply: Callable[[], Any]) -> Any:
    """Returns `apply()`, and counts that as one update, even if it calls other optimizers."""
    if is_updating() or backend.has_strategy():
        return apply()
    listed = _notes_among(variables)
    if listed and backend.is_eager():
        _count_update(listed, None)
    _this_thread.is_updating = True
    try:
        result = apply()
    finally:
        _this_thread.is_updating = False
    if listed and not backend.is_eager():
        for notes in listed:
            notes.is_trained_in_a_graph = True
        backend.now_or_in_each_run(
            ("update", listed[0]), functools.partial(_count_update, listed), result
        )
    return result


def compare_now(variables: Sequence[Any], when: str, session: Any) -> list[str]:
    """Compares the variables between the ranks. Returns the digests of the shared ones."""
    digest = functools.partial(_digests, session=session)
    return weight_check.compare(_notes_among(variables), when, digest)


def shared_digests(variables: Sequence[Any]) -> list[str]:
    """What `compare_now` would return without a session."""
    groups = weight_check.by_process_set(_notes_among(variables)).values()
    return [digest for listed in groups for digest in _digests(listed, None)]


def kind_of(variables: Sequence[Any]) -> str:
    """A text that is the same for one model on every rank, and tells most models apart."""
    listed = _notes_among(variables)
    return weight_check.kind_of(listed) if listed else ""


def _enrol(key: object, action: Action, results: Any) -> None:
    """Nothing can run before each call of JAX's traced step, and once is enough for this."""
    if backend.is_stateless:
        action(None)
    else:
        backend.now_or_in_each_run(key, action, results)


def _notes_among(variables: Iterable[Any]) -> list[Notes]:
    listed = (notes_of(each) for each in variables if is_variable(each))
    return [notes for notes in listed if not notes.is_local]


def _count_update(listed: Sequence[Notes], session: Any) -> None:
    weight_check.count_update(listed, functools.partial(_digests, session=session))


def _count_step(listed: Sequence[Notes], session: Any) -> None:
    weight_check.count_step(listed, functools.partial(_digests, session=session))


def _digests(listed: Sequence[Notes], session: Any) -> list[str]:
    values = [each for notes in listed if (each := notes.variable()) is not None]
    arrays = backend.arrays_in(session, values)
    return [xxhash.xxh3_64_hexdigest(_bytes_of(each)) for each in arrays]


def _bytes_of(array: Any) -> Any:
    """A variable may hold strings, and Keras 2 lists even that among the trainable weights."""
    is_text = array.dtype.kind in "OS"
    return repr(array.tolist()).encode() if is_text else array.ravel().view(np.uint8).data
