"""The collectives on NumPy arrays."""

import functools
import hashlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from byteps_like._core import job as _job, requests
from byteps_like._core.arrays import Array, begin, checked_name, declining
from byteps_like._core.compression import Compression
from byteps_like._core.handles import Handle, counts_of
from byteps_like._core.objects import allgather_object
from byteps_like._core.operations import Average, Min, Op
from byteps_like._core.process_sets import ProcessSet, global_process_set, id_of
from byteps_like._core.requests import NOTHING
from byteps_like._exporting import export as _export
from byteps_like._native import Collective, Request
from byteps_like.errors import JobError, UsageError


def push_pull(
    array: ArrayLike,
    name: str | None = None,
    op: Op = Average,
    out: Array | None = None,
    *,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    priority: int = 0,
    compression: Any = Compression.none,
) -> Array:
    """Returns the reduction of `array` over the ranks: the same bits on each.

    Ranks are paired by `name`, and by the order of the calls that share a name. The average of
    integers is float64. `out` receives the result, and may be `array` itself. Of the calls that
    wait to be sent, those with a higher `priority` go first. `compression` applies to floats only.
    """
    how = op, prescale_factor, postscale_factor, priority, compression
    return requests.allreduce(array, checked_name(name), how, out, process_set, True).wait()


def broadcast(
    array: ArrayLike,
    root_rank: int,
    name: str | None = None,
    *,
    process_set: ProcessSet = global_process_set,
    priority: int = 0,
) -> Array:
    """Returns the exact bits of the root's `array`. Every rank gives the same shape and dtype."""
    return requests.broadcast(
        array, checked_name(name), root_rank, process_set, priority, True
    ).wait()


def allgather(
    array: ArrayLike,
    name: str | None = None,
    *,
    process_set: ProcessSet = global_process_set,
    priority: int = 0,
) -> Array:
    """Joins the ranks' arrays along their first axis, whose length may differ between them."""
    return requests.allgather(array, checked_name(name), process_set, priority, True).wait()


def alltoall(
    array: ArrayLike,
    splits: Sequence[int] | None = None,
    name: str | None = None,
    *,
    process_set: ProcessSet = global_process_set,
    priority: int = 0,
) -> Array | tuple[Array, Array]:
    """Sends each rank a block of rows, and joins those that arrive.

    With `splits`, the rows for each rank, it also returns how many came from each.
    """
    return requests.alltoall(array, checked_name(name), splits, process_set, priority, True).wait()


def reducescatter(
    array: ArrayLike,
    name: str | None = None,
    op: Op = Average,
    *,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    priority: int = 0,
    compression: Any = Compression.none,
) -> Array:
    """Returns this rank's rows of the sum or average. The first ranks get any left over."""
    how = op, prescale_factor, postscale_factor, priority, compression
    return requests.reducescatter(array, checked_name(name), how, None, process_set, True).wait()


def barrier(*, process_set: ProcessSet = global_process_set) -> None:
    """Returns once every rank has called it, or has called `join`."""
    requests.barrier(process_set, True).wait()


def broadcast_(
    arrays: Iterable[Array],
    root_rank: int,
    name: str | None = None,
    *,
    process_set: ProcessSet = global_process_set,
    priority: int = 0,
) -> list[Array]:
    """Overwrites each array with the root's, and returns them."""
    start = functools.partial(
        requests.broadcast, root_rank=root_rank, priority=priority, in_place=True
    )
    return _grouped(arrays, name, process_set, start)


def grouped_allreduce(
    arrays: Iterable[ArrayLike],
    name: str | None = None,
    op: Op = Average,
    *,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    priority: int = 0,
    compression: Any = Compression.none,
) -> list[Array]:
    """`push_pull` for several arrays, which travel together."""
    how = op, prescale_factor, postscale_factor, priority, compression
    start = functools.partial(requests.allreduce, how=how, out=None)
    return _grouped(arrays, name, process_set, start)


def grouped_allgather(
    arrays: Iterable[ArrayLike],
    name: str | None = None,
    *,
    process_set: ProcessSet = global_process_set,
    priority: int = 0,
) -> list[Array]:
    """`allgather` for several arrays, which travel together."""
    start = functools.partial(requests.allgather, priority=priority)
    return _grouped(arrays, name, process_set, start)


def grouped_reducescatter(
    arrays: Iterable[ArrayLike],
    name: str | None = None,
    op: Op = Average,
    *,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    priority: int = 0,
    compression: Any = Compression.none,
) -> list[Array]:
    """`reducescatter` for several arrays, which travel together."""
    how = op, prescale_factor, postscale_factor, priority, compression
    start = functools.partial(requests.reducescatter, how=how, out=None)
    return _grouped(arrays, name, process_set, start)


def join() -> int:
    """Waits until every rank has called it, and returns the last that did.

    Meanwhile this rank gives nothing to the others' reductions. An average still counts it.
    """
    job = _job.current()
    engine, model = job.member.engine, job.trained_model
    if model is not None and not model.can_catch_up():
        model = job.trained_model = None
    uneven_joins = 0 if model is None else engine.uneven_joins()
    joining = begin(Request(Collective.JOIN, can_catch_up=model is not None), "", NOTHING)
    joining.wait()
    (last,) = counts_of(joining)
    if model is not None and engine.uneven_joins() > uneven_joins and engine.all_can_catch_up():
        model.catch_up(last)
    return last


_export(__name__)  # the rest is for this package alone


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


def _grouped(
    arrays: Iterable[ArrayLike],
    name: str | None,
    process_set: ProcessSet,
    start: Callable[..., Handle[Array]],
) -> list[Array]:
    """Begins a call for each array, and waits for all. One that fails still uses its round."""
    name = checked_name(name)
    with declining(name, process_set):
        members = list(arrays)
        length = f"a list of {len(members)} arrays"
        request = Request(Collective.ALLREDUCE, process_set=id_of(process_set), detail=length)
    begin(request, name, NOTHING).wait()

    pending, results, errors = [], [], list[Exception]()
    for position, member in enumerate(members):
        try:
            pending.append(
                start(member, f"{name}/{position}", process_set=process_set, blocking=False)
            )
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
