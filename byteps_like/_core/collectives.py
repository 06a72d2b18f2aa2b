"""The collectives on NumPy arrays."""

import functools
import hashlib
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from byteps_like._core import job as _job
from byteps_like._core.arrays import (
    Array,
    Rows,
    as_array,
    begin,
    checked_for_output,
    checked_name,
    decline,
    declining,
)
from byteps_like._core.objects import allgather_object
from byteps_like._core.operations import ADASUM, AVERAGE, Average, Min, Op, check_adasum, code_of
from byteps_like._core.process_sets import (
    ProcessSet,
    engine_root,
    global_process_set,
    id_of,
)
from byteps_like._core.rank_lists import whole_numbers
from byteps_like._native import Call, Collective, Handle
from byteps_like.errors import JobError, UsageError

_NOTHING = np.empty(0, np.uint8)


def push_pull(
    array: ArrayLike,
    name: str | None = None,
    op: Op = Average,
    out: Array | None = None,
    *,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Array:
    """Returns the reduction of `array` over the ranks: the same bits on each.

    Ranks are paired by `name`, and by the order of the calls that share a name. The average of
    integers is float64. `out` receives the result, and may be `array` itself.
    """
    scales = prescale_factor, postscale_factor
    return _reduce(array, checked_name(name), op, out, scales, process_set, True).wait()


def push_pull_async(
    array: ArrayLike,
    name: str | None = None,
    op: Op = Average,
    out: Array | None = None,
    *,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Handle:
    """Begins `push_pull`, and returns at once. Ranks may begin different names in any order."""
    scales = prescale_factor, postscale_factor
    return _reduce(array, checked_name(name), op, out, scales, process_set, False)


def broadcast(
    array: ArrayLike,
    root_rank: int,
    name: str | None = None,
    *,
    process_set: ProcessSet = global_process_set,
) -> Array:
    """Returns the exact bits of the root's `array`. Every rank gives the same shape and dtype."""
    return _broadcast(array, checked_name(name), root_rank, process_set, False).wait()


def broadcast_(
    arrays: Iterable[Array],
    root_rank: int,
    name: str | None = None,
    *,
    process_set: ProcessSet = global_process_set,
) -> list[Array]:
    """Overwrites each array with the root's, and returns them."""
    return _grouped(
        arrays,
        name,
        process_set,
        lambda each, key: _broadcast(each, key, root_rank, process_set, True),
    )


def allgather(
    array: ArrayLike, name: str | None = None, *, process_set: ProcessSet = global_process_set
) -> Array:
    """Joins the ranks' arrays along their first axis, whose length may differ between them."""
    return _gather(array, checked_name(name), process_set, True).wait()


def alltoall(
    array: ArrayLike,
    splits: Sequence[int] | None = None,
    name: str | None = None,
    *,
    process_set: ProcessSet = global_process_set,
) -> Array | tuple[Array, Array]:
    """Sends each rank a block of rows, and joins those that arrive.

    With `splits`, the rows for each rank, it also returns how many came from each.
    """
    name = checked_name(name)
    with declining(name, process_set):
        blocks = [] if splits is None else whole_numbers(splits, "splits")
        if splits is not None and not blocks:
            raise UsageError("splits is empty; give the number of rows for each rank")
        call = Call(Collective.ALLTOALL, process_set=id_of(process_set), splits=blocks)
        rows = Rows(call, name, as_array(array))
    received = rows.wait()
    return received if splits is None else (received, np.array(rows.counts))


def reducescatter(
    array: ArrayLike,
    name: str | None = None,
    op: Op = Average,
    *,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Array:
    """Returns this rank's rows of the sum or average. The first ranks get any left over."""
    scales = prescale_factor, postscale_factor
    return _scatter(array, checked_name(name), op, scales, process_set, True).wait()


def grouped_allreduce(
    arrays: Iterable[ArrayLike],
    name: str | None = None,
    op: Op = Average,
    *,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> list[Array]:
    """`push_pull` for several arrays, which travel together."""
    scales = prescale_factor, postscale_factor
    return _grouped(
        arrays,
        name,
        process_set,
        lambda each, key: _reduce(each, key, op, None, scales, process_set, False),
    )


def grouped_allgather(
    arrays: Iterable[ArrayLike],
    name: str | None = None,
    *,
    process_set: ProcessSet = global_process_set,
) -> list[Array]:
    """`allgather` for several arrays, which travel together."""
    return _grouped(
        arrays, name, process_set, lambda each, key: _gather(each, key, process_set, False)
    )


def grouped_reducescatter(
    arrays: Iterable[ArrayLike],
    name: str | None = None,
    op: Op = Average,
    *,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> list[Array]:
    """`reducescatter` for several arrays, which travel together."""
    scales = prescale_factor, postscale_factor
    return _grouped(
        arrays,
        name,
        process_set,
        lambda each, key: _scatter(each, key, op, scales, process_set, False),
    )


def barrier(*, process_set: ProcessSet = global_process_set) -> None:
    """Returns once every rank has called it, or has called `join`."""
    begin(Call(Collective.ALLREDUCE, process_set=id_of(process_set)), "barrier", _NOTHING).wait()


def join() -> int:
    """Waits until every rank has called it, and returns the last that did.

    Meanwhile this rank gives nothing to the others' reductions. An average still counts it.
    """
    job = _job.current()
    engine, trained_model = job.member.engine, job.trained_model
    if trained_model is not None and not trained_model.can_catch_up():
        trained_model = job.trained_model = None
    uneven_joins = 0 if trained_model is None else engine.uneven_joins()
    rows = Rows(Call(Collective.JOIN, can_catch_up=trained_model is not None), "", _NOTHING)
    rows.wait()
    if (
        trained_model is not None
        and engine.uneven_joins() > uneven_joins
        and engine.all_can_catch_up()
    ):
        trained_model.catch_up(rows.counts[0])
    return rows.counts[0]


def mean_of_named(values: dict[str, ArrayLike], name: str) -> dict[str, Array]:
    """Averages those of several small values that every rank has, with the same shape."""
    with declining(name, global_process_set):
        arrays = {key: np.asarray(values[key], np.float64) for key in sorted(values)}
    own = [f"{key!r} {array.shape}" for key, array in arrays.items()]
    checksum = int.from_bytes(hashlib.blake2b(repr(own).encode(), digest_size=7).digest())
    least, most = push_pull([checksum, -checksum], name, Min)
    if least != -most:
        common = set(own).intersection(*allgather_object(own, name))
        arrays = {key: arrays[key] for key, each in zip(arrays, own, strict=True) if each in common}
    flat = np.concatenate([np.empty(0), *(array.ravel() for array in arrays.values())])
    means = push_pull(flat, name)
    parts = np.split(means, np.cumsum([array.size for array in arrays.values()], dtype=int))
    return {key: parts[i].reshape(array.shape) for i, (key, array) in enumerate(arrays.items())}


def _reduce(
    array: ArrayLike,
    name: str,
    op: Op,
    out: Array | None,
    scales: tuple[float, float],
    process_set: ProcessSet,
    blocking: bool,
) -> Handle:
    try:  # as `declining` does, without its cost on the path of small exchanges
        code, call = _reduction(Collective.ALLREDUCE, op, scales, id_of(process_set))
        source = _reducible(array, code)
        if code == ADASUM:
            check_adasum(id_of(process_set), _job.size())
        if out is not None:
            source = checked_for_output(source, out)
        return begin(call, name, source, out, blocking)
    except Exception as error:
        decline(name, process_set, error)
        raise


def _scatter(
    array: ArrayLike,
    name: str,
    op: Op,
    scales: tuple[float, float],
    process_set: ProcessSet,
    blocking: bool,
) -> Rows:
    with declining(name, process_set):
        code, call = _reduction(Collective.REDUCESCATTER, op, scales, id_of(process_set))
        return Rows(call, name, _reducible(array, code), blocking)


@functools.lru_cache(typed=True)
def _reduction(
    collective: Collective, op: Op, scales: tuple[float, float], process_set: int
) -> tuple[int, Call]:
    code = code_of(op)
    return code, Call(collective, code, float(scales[0]), float(scales[1]), 0, process_set)


def _reducible(array: ArrayLike, code: int) -> Array:
    source = as_array(array)
    return source.astype(np.float64) if code == AVERAGE and source.dtype.kind in "iub" else source


def _gather(array: ArrayLike, name: str, process_set: ProcessSet, blocking: bool) -> Rows:
    with declining(name, process_set):
        call = Call(Collective.ALLGATHER, process_set=id_of(process_set))
        return Rows(call, name, as_array(array), blocking)


def _broadcast(
    array: ArrayLike, name: str, root_rank: int, process_set: ProcessSet, in_place: bool
) -> Handle:
    with declining(name, process_set):
        number, root = id_of(process_set), engine_root(root_rank, process_set)
        call, source = Call(Collective.BROADCAST, root=root, process_set=number), as_array(array)
        if not in_place:
            return begin(call, name, source)
        if not isinstance(array, np.ndarray):
            raise TypeError(f"broadcast_ overwrites NumPy arrays, not a {type(array).__name__}")
        return begin(call, name, checked_for_output(source, array), array, False)


def _grouped(
    arrays: Iterable[ArrayLike],
    name: str | None,
    process_set: ProcessSet,
    start: Callable[[ArrayLike, str], Handle | Rows],
) -> list[Array]:
    """Every member uses up its round on every rank, whichever of them fail."""
    name = checked_name(name)
    with declining(name, process_set):
        members = list(arrays)
        length = f"a list of {len(members)} arrays"
        call = Call(Collective.ALLREDUCE, process_set=id_of(process_set), detail=length)
    begin(call, name, _NOTHING).wait()

    pending, results, errors = [], [], list[Exception]()
    for position, member in enumerate(members):
        try:
            pending.append(start(member, f"{name}/{position}"))
        except (TypeError, ValueError, NotImplementedError) as error:
            errors.append(error)
    for each in pending:
        try:
            results.append(each.wait())
        except (JobError, UsageError) as error:
            errors.append(error)
    if errors:
        raise errors[0]
    return results
