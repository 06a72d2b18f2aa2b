"""The collectives on NumPy arrays, each in a blocking and an asynchronous form."""

import functools
import hashlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ParamSpec, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike

from byteps_like._core import job as _job, multipart, reductions
from byteps_like._core.arrays import (
    Array,
    as_array,
    begin,
    begin_empty,
    checked_for_output,
    checked_name,
    declining,
    new_request,
    show_as_call,
)
from byteps_like._core.compression import Codec, Compression
from byteps_like._core.handles import Handle, counts_of, then
from byteps_like._core.objects import allgather_object
from byteps_like._core.operations import Average, Min, Op
from byteps_like._core.process_sets import ProcessSet, engine_root, global_process_set, id_of
from byteps_like._core.rank_lists import whole_numbers
from byteps_like._exporting import export as _export
from byteps_like._native import Collective, Request
from byteps_like.errors import UsageError

_P = ParamSpec("_P")
_T = TypeVar("_T")


class _Form:
    """The blocking instance's methods return their results, and the other's a handle at once."""

    def __init__(self, blocking: bool) -> None:
        self._blocking = blocking

    def push_pull(
        self,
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
    ) -> Handle[Array]:
        """Gives the reduction of `array` over the ranks: the same bits on each.

        Ranks are paired by `name`, and by the order of the calls that share a name. The average of
        integers is float64. `out` receives the result, and may be `array` itself. Of the calls that
        wait to be sent, those of higher `priority` go first. `compression` applies to floats only.
        """
        how = op, prescale_factor, postscale_factor, priority, compression
        plain: Handle[Array] | None = reductions.plain_allreduce(
            array, name, how, out, process_set, self._blocking
        )
        if plain is not None:
            return plain
        name = checked_name(name)
        return self._end(reductions.allreduce(array, name, how, out, process_set, self._blocking))

    def reducescatter(
        self,
        array: ArrayLike,
        name: str | None = None,
        op: Op = Average,
        *,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
        priority: int = 0,
        compression: Any = Compression.none,
    ) -> Handle[Array]:
        """Gives this rank's rows of the sum or average. The first ranks get any left over."""
        name = checked_name(name)
        how = op, prescale_factor, postscale_factor, priority, compression
        handle = reductions.reducescatter(array, name, how, None, process_set, self._blocking)
        return self._end(handle)

    def broadcast(
        self,
        array: ArrayLike,
        root_rank: int,
        name: str | None = None,
        *,
        process_set: ProcessSet = global_process_set,
        priority: int = 0,
    ) -> Handle[Array]:
        """Gives the exact bits of the root's `array`. Every rank gives the same shape and dtype."""
        with declining(name := checked_name(name), process_set):
            request = _broadcast_request(root_rank, process_set, priority)
            handle = begin(request, name, as_array(array), None, self._blocking)
        return self._end(handle)

    def allgather(
        self,
        array: ArrayLike,
        name: str | None = None,
        *,
        process_set: ProcessSet = global_process_set,
        priority: int = 0,
    ) -> Handle[Array]:
        """Joins the ranks' arrays along their first axis, whose length may differ between them."""
        with declining(name := checked_name(name), process_set):
            request = new_request(Collective.ALLGATHER, id_of(process_set), priority)
            handle = begin(request, name, as_array(array), None, self._blocking)
        return self._end(handle)

    def alltoall(
        self,
        array: ArrayLike,
        splits: Sequence[int] | None = None,
        name: str | None = None,
        *,
        process_set: ProcessSet = global_process_set,
        priority: int = 0,
    ) -> Handle[Array | tuple[Array, Array]]:
        """Sends each rank a block of rows, and joins those that arrive.

        With `splits`, the rows for each rank, it also gives how many came from each.
        """
        with declining(name := checked_name(name), process_set):
            blocks = [] if splits is None else whole_numbers(splits, "splits")
            if splits is not None and not blocks:
                raise UsageError("splits is empty; give the number of rows for each rank")
            request = new_request(Collective.ALLTOALL, id_of(process_set), priority, splits=blocks)
            rows = begin(request, name, as_array(array), None, self._blocking)
        return self._end(
            then(rows, lambda got: (got, np.array(counts_of(rows))) if blocks else got)
        )

    def barrier(self, *, process_set: ProcessSet = global_process_set) -> Handle[None]:
        """Ends once every rank has called it, or has called `join`."""
        exchange = begin_empty(_barrier_request(id_of(process_set)), "barrier", self._blocking)
        return self._end(Handle(exchange, None))

    def join(self) -> Handle[int]:
        """Ends once every rank has called it, and gives the last that did.

        Meanwhile this rank gives nothing to the others' reductions. An average still counts it.
        """
        job = _job.current()
        if job.trained_model is not None and not job.trained_model.can_catch_up():
            job.trained_model = None
        # A model is never overwritten in the background, where the program may be using it.
        engine, model = job.member.engine, job.trained_model if self._blocking else None
        multipart.send_all(0)  # the engine would hold later parts back until the join has ended
        uneven_joins = engine.uneven_joins()
        joining = begin_empty(_join_request(model is not None), "", self._blocking)

        def finish() -> int:
            (last,) = joining.counts
            is_uneven = engine.uneven_joins() > uneven_joins
            if model is not None and is_uneven and engine.all_can_catch_up():
                model.catch_up(last)
            return last

        if not self._blocking:
            return Handle(joining, None, finish)
        joining.wait()
        return finish()  # type: ignore[return-value]

    def broadcast_(
        self,
        arrays: Iterable[Array],
        root_rank: int,
        name: str | None = None,
        *,
        process_set: ProcessSet = global_process_set,
        priority: int = 0,
    ) -> Handle[list[Array]]:
        """Overwrites each array with the root's, and gives them."""

        def start(array: Array, name: str, process_set: ProcessSet) -> Handle[Array]:
            with declining(name, process_set):
                request = _broadcast_request(root_rank, process_set, priority)
                source, kind = as_array(array), type(array).__name__
                if not isinstance(array, np.ndarray):
                    raise TypeError(f"broadcast_ overwrites NumPy arrays, not a {kind}")
                return begin(request, name, checked_for_output(source, array), array, False)

        return self._grouped(arrays, name, process_set, start)

    def grouped_allreduce(
        self,
        arrays: Iterable[ArrayLike],
        name: str | None = None,
        op: Op = Average,
        *,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
        priority: int = 0,
        compression: Any = Compression.none,
    ) -> Handle[list[Array]]:
        """`push_pull` for several arrays, which travel together."""
        if isinstance(compression, Codec):
            # The members always have names, so only here is it known that the list has none.
            with declining(name := checked_name(name), process_set):
                compression = compression.for_call(name)
        how = op, prescale_factor, postscale_factor, priority, compression
        start = functools.partial(reductions.allreduce, how=how, out=None, blocking=False)
        return self._grouped(arrays, name, process_set, start)

    def grouped_allgather(
        self,
        arrays: Iterable[ArrayLike],
        name: str | None = None,
        *,
        process_set: ProcessSet = global_process_set,
        priority: int = 0,
    ) -> Handle[list[Array]]:
        """`allgather` for several arrays, which travel together."""
        start = functools.partial(_later.allgather, priority=priority)
        return self._grouped(arrays, name, process_set, start)

    def grouped_reducescatter(
        self,
        arrays: Iterable[ArrayLike],
        name: str | None = None,
        op: Op = Average,
        *,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
        priority: int = 0,
        compression: Any = Compression.none,
    ) -> Handle[list[Array]]:
        """`reducescatter` for several arrays, which travel together."""
        how = op, prescale_factor, postscale_factor, priority, compression
        start = functools.partial(reductions.reducescatter, how=how, out=None, blocking=False)
        return self._grouped(arrays, name, process_set, start)

    def _grouped(
        self,
        arrays: Iterable[ArrayLike],
        name: str | None,
        process_set: ProcessSet,
        start: Callable[..., Handle[Array]],
    ) -> Handle[list[Array]]:
        """`start` begins one array's exchange. One that fails still uses its round."""
        with declining(name := checked_name(name), process_set):
            start = functools.partial(start, process_set=process_set)
            parts = [
                multipart.Part(functools.partial(start, member, f"{name}/{position}"))
                for position, member in enumerate(arrays)
            ]
            length = f"a list of {len(parts)} arrays"
            header = Request(Collective.ALLREDUCE, process_set=id_of(process_set), detail=length)
        show_as_call(name)
        call = multipart.Call(name, header, parts, self._blocking)
        return self._end(Handle(call, None, lambda: [part.result() for part in parts]))

    def _end(self, handle: Handle[_T]) -> Handle[_T]:
        return handle.wait() if self._blocking else handle  # type: ignore[return-value]


def _both(
    blocking: Callable[_P, Handle[_T]], other: Callable[_P, Handle[_T]]
) -> tuple[Callable[_P, _T], Callable[_P, Handle[_T]]]:
    """Tells type checkers that the blocking form returns the result itself."""
    return cast(Callable[_P, _T], blocking), other


_now, _later = _Form(blocking=True), _Form(blocking=False)
push_pull, push_pull_async = _both(_now.push_pull, _later.push_pull)
reducescatter, reducescatter_async = _both(_now.reducescatter, _later.reducescatter)
broadcast, broadcast_async = _both(_now.broadcast, _later.broadcast)
allgather, allgather_async = _both(_now.allgather, _later.allgather)
alltoall, alltoall_async = _both(_now.alltoall, _later.alltoall)
barrier, barrier_async = _both(_now.barrier, _later.barrier)
join, join_async = _both(_now.join, _later.join)
broadcast_, broadcast_async_ = _both(_now.broadcast_, _later.broadcast_)
grouped_allreduce, grouped_allreduce_async = _both(_now.grouped_allreduce, _later.grouped_allreduce)
grouped_allgather, grouped_allgather_async = _both(_now.grouped_allgather, _later.grouped_allgather)
grouped_reducescatter, grouped_reducescatter_async = _both(
    _now.grouped_reducescatter, _later.grouped_reducescatter
)
allreduce, allreduce_async = push_pull, push_pull_async


_export(__name__)  # the rest is for this package alone


def same_everywhere(numbers: Sequence[int], name: str) -> list[bool]:
    """For each number, such as a checksum, whether all ranks have given the same."""
    own = np.array([number % 2**62 for number in numbers], np.int64)
    least, most = push_pull(np.stack([own, -own]), name, Min)
    return list((least == -most).tolist())


def mean_of_named(values: dict[str, ArrayLike], name: str) -> dict[str, Array]:
    """Averages those of several small values that every rank has, with the same shape."""
    with declining(name, global_process_set):
        arrays = {key: np.asarray(values[key], np.float64) for key in sorted(values)}
    own = [f"{key!r} {array.shape}" for key, array in arrays.items()]
    checksum = int.from_bytes(hashlib.blake2b(repr(own).encode(), digest_size=7).digest(), "big")
    if not all(same_everywhere([checksum], name)):
        common = set(own).intersection(*allgather_object(own, name))
        arrays = {key: arrays[key] for key, each in zip(arrays, own, strict=True) if each in common}
    flat = np.concatenate([np.empty(0), *(array.ravel() for array in arrays.values())])
    means = push_pull(flat, name)
    parts = np.split(means, np.cumsum([array.size for array in arrays.values()], dtype=int))
    return {key: parts[i].reshape(array.shape) for i, (key, array) in enumerate(arrays.items())}


@functools.cache
def _barrier_request(process_set: int) -> Request:
    return Request(Collective.ALLREDUCE, process_set=process_set)


@functools.cache
def _join_request(can_catch_up: bool) -> Request:
    return Request(Collective.JOIN, can_catch_up=can_catch_up)


def _broadcast_request(root_rank: int, process_set: ProcessSet, priority: int) -> Request:
    root = engine_root(root_rank, process_set)
    return new_request(Collective.BROADCAST, id_of(process_set), priority, root=root)
