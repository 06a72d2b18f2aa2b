"""Checks a collective's arguments and submits its request, for the blocking and the other forms."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from byteps_like._core import job as _job
from byteps_like._core.arrays import Array, as_array, begin, checked_for_output, decline, declining
from byteps_like._core.compression import Codec, NoneCompressor
from byteps_like._core.handles import Handle, counts_of, then
from byteps_like._core.operations import ADASUM, AVERAGE, Op, check_adasum, code_of
from byteps_like._core.process_sets import ProcessSet, engine_root, id_of
from byteps_like._core.rank_lists import whole_numbers
from byteps_like._native import Collective, Request
from byteps_like.errors import UsageError

NOTHING = np.empty(0, np.uint8)

# The op, the factors before and after it, the priority and the compression. It is a plain tuple,
# since making an object would add much to the time of a small exchange.
Reduction = tuple[Op, float, float, int, Any]


def broadcast(
    array: ArrayLike,
    name: str,
    root_rank: int,
    process_set: ProcessSet,
    priority: int,
    blocking: bool,
    in_place: bool = False,
) -> Handle[Array]:
    with declining(name, process_set):
        root = engine_root(root_rank, process_set)
        request = _request(Collective.BROADCAST, id_of(process_set), priority, root=root)
        source = as_array(array)
        if not in_place:
            return begin(request, name, source, None, blocking)
        if not isinstance(array, np.ndarray):
            raise TypeError(f"broadcast_ overwrites NumPy arrays, not a {type(array).__name__}")
        return begin(request, name, checked_for_output(source, array), array, blocking)


def allgather(
    array: ArrayLike, name: str, process_set: ProcessSet, priority: int, blocking: bool
) -> Handle[Array]:
    with declining(name, process_set):
        request = _request(Collective.ALLGATHER, id_of(process_set), priority)
        return begin(request, name, as_array(array), None, blocking)


def alltoall(
    array: ArrayLike,
    name: str,
    splits: Sequence[int] | None,
    process_set: ProcessSet,
    priority: int,
    blocking: bool,
) -> Handle[Array | tuple[Array, Array]]:
    with declining(name, process_set):
        blocks = [] if splits is None else whole_numbers(splits, "splits")
        if splits is not None and not blocks:
            raise UsageError("splits is empty; give the number of rows for each rank")
        request = _request(Collective.ALLTOALL, id_of(process_set), priority, splits=blocks)
        handle = begin(request, name, as_array(array), None, blocking)
    return then(handle, lambda rows: (rows, np.array(counts_of(handle))) if blocks else rows)


def barrier(process_set: ProcessSet, blocking: bool) -> Handle[None]:
    request = Request(Collective.ALLREDUCE, process_set=id_of(process_set))
    return then(begin(request, "barrier", NOTHING, None, blocking), lambda _: None)


def _request(collective: Collective, process_set: int, priority: int, **fields: Any) -> Request:
    """As in BytePS, a higher priority goes first. In the engine a lower one does."""
    if not hasattr(priority, "__index__") or abs(operator.index(priority)) >= 2**31:
        raise UsageError(
            f"priority must be a whole number of under 2**31 in size, not {priority!r}"
        )
    return Request(collective, process_set=process_set, priority=-int(priority), **fields)


def _reduction(
    collective: Collective, process_set: int, op: Op, before: float, after: float, priority: int
) -> tuple[int, Request]:
    code = code_of(op)
    return code, _request(
        collective,
        process_set,
        priority,
        operation=code,
        prescale=float(before),
        postscale=float(after),
    )


def _reduce(
    request_for: Callable[..., tuple[int, Request]],
    array: ArrayLike,
    name: str,
    how: Reduction,
    out: Array | None,
    process_set: ProcessSet,
    blocking: bool,
) -> Handle[Array]:
    try:  # as `declining` does, without its cost on the path of small exchanges
        op, before, after, priority, compression = how
        code, request = request_for(id_of(process_set), op, before, after, priority)
        source = as_array(array)
        is_whole = source.dtype.kind in "iub"
        if is_whole and code == AVERAGE:
            source = source.astype(np.float64)
        if code == ADASUM and request.keeps_shape:
            check_adasum(request.process_set, _job.size())
        if out is not None:
            source = checked_for_output(source, out)
        if compression is NoneCompressor or is_whole:
            return begin(request, name, source, out, blocking)
        handle = _begin_compressed(request, name, source, out, blocking, compression)
    except Exception as error:
        decline(name, process_set, error)
        raise
    if out is not None and not blocking:
        handle.add_done_callback(Handle.done)  # fills `out` even if the caller drops the handle
    return handle


def _reducer(collective: Collective) -> Callable[..., Handle[Array]]:
    """Keeps many requests for reuse, since a model may give each tensor its own priority."""
    cached = functools.lru_cache(maxsize=4096, typed=True)
    return functools.partial(_reduce, cached(functools.partial(_reduction, collective)))


allreduce, reducescatter = _reducer(Collective.ALLREDUCE), _reducer(Collective.REDUCESCATTER)


def _begin_compressed(
    request: Request, name: str, source: Array, out: Array | None, blocking: bool, compression: Any
) -> Handle[Array]:
    if not hasattr(compression, "compress"):
        raise TypeError(f"compression must be one of Compression's choices, not {compression!r}")
    before, after, detail = 1.0, 1.0, f"compressed from {source.dtype}"
    if not isinstance(compression, Codec):
        # The factors apply outside a cast, since their purpose is to keep values within its range.
        before, after = request.prescale, request.postscale
        request = Request(
            request.collective,
            request.operation,
            process_set=request.process_set,
            priority=request.priority,
        )
        detail += f", scaled by {before} and {after}"
    request = request.replace(detail=detail)
    sent, context = compression.compress(_scaled(source, before))
    sent = as_array(sent)
    if isinstance(compression, Codec) and sent.dtype == np.float32:
        if not request.keeps_shape:
            raise UsageError("reducescatter takes only Compression.fp16 or Compression.bf16")
        request = request.replace(codec=compression.for_engine(name))
    elif request.operation == ADASUM and sent.itemsize == 2:
        sent = sent.astype(np.float32)  # as in TensorFlow: the engine's Adasum has no 16-bit form

    def decompress(received: Array) -> Array:
        result = _scaled(compression.decompress(received, context), after)
        if out is not None and result is not out:
            out[...] = result
        return result if out is None else out

    return then(begin(request, name, sent, out if sent is source else None, blocking), decompress)


def _scaled(array: Array, factor: float) -> Array:
    if factor == 1:
        return array
    return np.asarray(array * np.float64(factor)).astype(array.dtype, copy=False)
