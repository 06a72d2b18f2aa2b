"""Decides when the ranks' weights are compared, and which; `_divergence.py` compares them.

It counts the updates of any optimizer, so it does not depend on a wrapper having run.
"""

import functools
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import xxhash
from tensorflow.python.eager import context, record

from byteps_like._core import job as _job
from byteps_like._core.arrays import summary
from byteps_like._core.process_sets import ProcessSet, serial_of
from byteps_like._keras.variables import is_variable, notes_of
from byteps_like._observe.divergence import is_due
from byteps_like._training.notes import Notes, Origin
from byteps_like.tensorflow._ops.run_hooks import Action, before_each_run, now_or_in_each_run

_AFTER_A_JOIN = (
    "A rank that waits in join() misses the others' updates. After it, broadcast the model's "
    "weights and the optimizer's variables from the rank that join() returns"
)
_OTHERWISE = (
    "Broadcast the initial state, with BroadcastGlobalVariablesCallback or broadcast_variables, "
    "and make every update through DistributedOptimizer or DistributedGradientTape. Register a "
    "variable that is meant to differ as local, or set BYTEPS_CHECK_WEIGHTS=off"
)

_this_thread = threading.local()


def note_broadcast(variables: Sequence[Any], process_set: ProcessSet, updates: Any) -> None:
    """The members have the same values now, or will when a graph's `updates` have run."""
    if not tf.executing_eagerly():
        # It may be in a branch that is seldom taken, so the count of updates goes on.
        note_given(variables, process_set, updates)
        return
    listed = _notes_among(variables)
    job = _job.current()
    _share(listed, process_set)
    era = job.era()
    for place, notes in enumerate(listed):
        notes.era, notes.updates = era, 0
        notes.is_known_to_differ = notes.follows_a_join = notes.has_optimizer = False
        notes.last_broadcast = f"variable {job.broadcasts}.{place}"
        title = notes.last_broadcast if job.broadcasts or place else ""
        notes.origin = notes.origin or Origin(threading.current_thread(), title)
    job.broadcasts += process_set.process_set_id == 0


def note_given(variables: Sequence[Any], among: ProcessSet | None, results: Any) -> None:
    """As `note_wrapped`, but for those alone of which nothing is known yet."""
    unknown = _notes_among(variables)

    def enrol(_: object) -> None:
        _share([each for each in unknown if not each.is_watched], among)
        unknown.clear()

    if unknown:
        now_or_in_each_run(("given", *unknown), enrol, results)


def note_wrapped(variables: Sequence[Any], among: ProcessSet | None, results: Any) -> None:
    """A wrapper keeps them equal on these ranks, or with None lets them differ on purpose."""
    listed, is_new = _notes_among(variables), True

    def enrol(_: object) -> None:
        nonlocal is_new
        if is_new or listed[0].shared_among is not among:
            _share(listed, among)
        is_new = False

    if listed:
        now_or_in_each_run(("wrapped", listed[0]), enrol, results)


def note_gradients(variables: Sequence[Any], results: Any) -> None:
    """A step begins, which counts as an update unless some optimizer counts those."""
    if listed := _notes_among(variables):
        now_or_in_each_run(("step", listed[0]), functools.partial(_count_step, listed), results)


def step_counter(variables: Sequence[Any]) -> Action:
    """As `note_gradients`, for a loop that is in Python."""
    listed = _notes_among(variables)
    return functools.partial(_count_step, listed) if listed else lambda _: None


def counting_update(variables: Sequence[Any], apply: Callable[[], Any]) -> Any:
    """Returns what `apply` does. What an optimizer hands on to others is still one update."""
    if getattr(_this_thread, "is_updating", False) or tf.distribute.has_strategy():
        return apply()
    listed = _notes_among(variables)
    if listed and tf.executing_eagerly():
        _count_update(listed, None)
    _this_thread.is_updating = True
    try:
        result = apply()
    finally:
        _this_thread.is_updating = False
    if listed and not tf.executing_eagerly():
        for notes in listed:
            notes.is_trained_in_a_graph = True
        before_each_run(("update", listed[0]), functools.partial(_count_update, listed), result)
    return result


def compare_now(variables: Sequence[Any], when: str, session: Any) -> list[str]:
    """Returns the digests of those that the ranks should have in common."""
    return _compare(_notes_among(variables), when, session)


def shared_digests(variables: Sequence[Any], session: Any) -> list[str]:
    """What `compare_now` would return."""
    groups = _by_process_set(_notes_among(variables)).values()
    return [digest for listed in groups for digest in _digests(listed, session)]


def kind_of(variables: Sequence[Any]) -> str:
    """The same for one model on every rank. It tells twins apart, as far as anything does."""
    listed = _notes_among(variables)
    return _kind_of(listed) if listed else ""


def _notes_among(variables: Iterable[Any]) -> list[Notes]:
    """The first one's notes hold the count for all."""
    listed = (notes_of(each) for each in variables if is_variable(each))
    return [notes for notes in listed if not notes.is_local]


def _share(listed: Sequence[Notes], among: ProcessSet | None) -> None:
    for notes in listed:
        if notes.shared_among is None and among is not None:
            notes.updates = min(notes.updates, 1)
        notes.is_watched, notes.shared_among = True, among


def _count_update(listed: Sequence[Notes], session: Any) -> None:
    first = listed[0]
    if not first.has_optimizer:
        first.has_optimizer, first.updates = True, 0
    if is_due(_advance(first)):
        _compare(listed, _when(first, "update"), session)


def _count_step(listed: Sequence[Notes], session: Any) -> None:
    """Several steps may make one update, and programs may broadcast after their first update."""
    first = listed[0]
    if first.has_optimizer or first.shared_among is None:
        return
    if (step := _advance(first)) == 1:
        first.first_digest = "".join(_digests([first], session))
    elif is_due(step) and "".join(_digests([first], session)) != first.first_digest:
        _compare(listed, _when(first, "step"), session)


def _when(first: Notes, unit: str) -> str:
    if first.follows_a_join:
        return f"before {unit} {first.updates - 1} after join()"
    return f"before {unit} {first.updates}"


def _advance(first: Notes) -> int:
    """Returns the update's number, or 0 if nothing is compared in this job."""
    job = _job.running
    if job is None or not job.comparison.is_on:
        return 0
    job.comparison.raise_if_failed()
    if first.era != (era := job.era()):
        # The ranks' counts have drifted apart. After a join, this very update is looked at.
        first.follows_a_join = first.era is not None and first.era[0] is job.token
        first.era, first.updates = era, int(first.follows_a_join)
    first.updates += 1
    return first.updates


def _compare(listed: Sequence[Notes], when: str, session: Any) -> list[str]:
    job, all_digests = _job.current(), []
    follows_a_join = any(notes.follows_a_join for notes in listed)
    for process_set, shared in _by_process_set(listed).items():
        all_digests += (digests := _digests(shared, session))
        if job.comparison.is_on:
            job.comparison.submit(
                (process_set.process_set_id or 0, serial_of(process_set)),
                [job.launched[rank] for rank in process_set.ranks],
                _kind_of(shared),
                shared,
                digests,
                when,
                _AFTER_A_JOIN if follows_a_join else _OTHERWISE,
            )
    return all_digests


def _kind_of(listed: Sequence[Notes]) -> str:
    shapes = summary([tuple(notes.variable().shape) for notes in listed])
    return f"{listed[0].last_broadcast} {listed[0].prefix or ''} {shapes}"


def _by_process_set(listed: Sequence[Notes]) -> dict[ProcessSet, list[Notes]]:
    groups: dict[ProcessSet, list[Notes]] = {}
    for notes in listed:
        if notes.shared_among is not None and not notes.is_local and notes.variable() is not None:
            groups.setdefault(notes.shared_among, []).append(notes)
    usable = (each for each in groups if each.size() is not None and each.included())
    return {each: groups[each] for each in usable}


def _digests(listed: Sequence[Notes], session: Any) -> list[str]:
    values = [each for notes in listed if (each := notes.variable()) is not None]
    if session is not None:
        values = session.run(values)
    with context.eager_mode(), record.stop_recording():
        arrays = (np.asarray(each if session else each.value()) for each in values)
        return [xxhash.xxh3_64_hexdigest(each.ravel().view(np.uint8).data) for each in arrays]
