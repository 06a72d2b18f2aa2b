"""The collectives on NumPy arrays."""

import contextlib
import functools
import hashlib
import math
import operator
from collections.abc import Iterator
from typing import Any, Final

import numpy as np
from numpy.typing import ArrayLike, NDArray

from byteps_like import _job, _native
from byteps_like._native import Handle
from byteps_like.errors import JobError, UsageError

Average: Final = "Average"
Sum: Final = "Sum"

_Array = NDArray[Any]
_SUM, _AVERAGE, _BROADCAST = _native.Collective


def push_pull(
    array: ArrayLike, name: str | None = None, op: str = Average, out: _Array | None = None
) -> _Array:
    """Returns the average, or the sum, of `array` over all ranks: the same bits on each.

    Ranks are paired by `name`, and by the order of the calls that share a name. The average of
    integers is float64. `out` receives the result, and may be `array` itself.
    """
    return _reduce(array, name, op, out, True).wait()


def push_pull_async(
    array: ArrayLike, name: str | None = None, op: str = Average, out: _Array | None = None
) -> Handle:
    """Begins `push_pull`, and returns at once. Ranks may begin different names in any order."""
    return _reduce(array, name, op, out, False)


def broadcast(array: ArrayLike, root_rank: int, name: str | None = None) -> _Array:
    """Returns the exact bits of the root's `array`. Every rank gives the same shape and dtype."""
    name = _checked_name(name)
    with declining(name):
        handle = _begin(_as_array(array), None, _BROADCAST, name, True, checked_root(root_rank))
    return handle.wait()


def allgather(array: ArrayLike, name: str | None = None) -> _Array:
    """Joins the ranks' arrays along their first axis, whose length may differ between them."""
    prefix = _checked_name(name) or "allgather"
    with declining(prefix):
        own = _as_array(array)
        if own.ndim == 0:
            raise UsageError("allgather joins arrays along their first axis; give a scalar as [x]")
    rank = _job.rank()
    counts = np.zeros(_job.size(), np.int64)
    counts[rank] = len(own)
    rows = f"the sizes for an allgather of {own.dtype.name} rows of shape {list(own.shape[1:])}"
    counts = _begin(counts, None, _SUM, prefix, True, detail=rows).wait()

    gathered = _allocate((int(counts.sum()), *own.shape[1:]), own.dtype)
    handles = [
        _begin(own if root == rank else part, part, _BROADCAST, f"{prefix}/{root}", False, root)
        for root, part in enumerate(np.split(gathered, counts.cumsum()[:-1]))
        if part.size > 0
    ]
    for handle in handles:
        handle.wait()
    return gathered


def barrier() -> None:
    """Returns once every rank has called it."""
    _begin(np.empty(0, np.uint8), None, _SUM, "barrier", True).wait()


def mean_of_named(values: dict[str, ArrayLike], name: str) -> dict[str, _Array]:
    """Averages several small values in one exchange. The ranks must have the same keys."""
    arrays = {key: np.asarray(values[key], np.float64) for key in sorted(values)}
    flat = np.concatenate([np.empty(0), *(array.ravel() for array in arrays.values())])
    means = _begin(flat, None, _AVERAGE, name, True, detail=summary(list(arrays))).wait()
    parts = np.split(means, np.cumsum([array.size for array in arrays.values()], dtype=int))
    return {key: parts[i].reshape(array.shape) for i, (key, array) in enumerate(arrays.items())}


def summary(items: list[Any]) -> str:
    """A short text that differs between ranks whenever their lists do."""
    text = repr(items)
    if len(text) <= 120:
        return text
    return f"{text[:100]}... #{hashlib.blake2b(text.encode(), digest_size=8).hexdigest()}"


@contextlib.contextmanager
def declining(name: str) -> Iterator[None]:
    """A call that fails on this rank alone still uses up its round, and so fails on the others.

    Otherwise their call would be paired with this rank's next one.
    """
    try:
        yield
    except Exception as error:
        _decline(name, error)
        raise


def checked_root(root_rank: int) -> int:
    root = operator.index(root_rank)
    if not 0 <= root < _job.size():
        raise UsageError(f"root_rank must be from 0 to {_job.size() - 1}, not {root}")
    return root


def _reduce(
    array: ArrayLike, name: str | None, op: str, out: _Array | None, blocking: bool
) -> Handle:
    name = _checked_name(name)
    try:  # as `declining` does, without its cost on the path of small exchanges
        source = _as_array(array)
        if op != Sum and op != Average:
            raise UsageError(f"op must be Average or Sum, not {op!r}")
        if op == Average and source.dtype.kind in "iub":
            source = source.astype(np.float64)
        if out is not None:
            source = _checked_for_output(source, out)
        return _begin(source, out, _SUM if op == Sum else _AVERAGE, name, blocking)
    except Exception as error:
        _decline(name, error)
        raise


def _decline(name: str, error: Exception) -> None:
    with contextlib.suppress(JobError, UsageError, TypeError):
        _job.worker().decline(name, str(error)[:500])


def _begin(
    source: _Array,
    out: _Array | None,
    collective: _native.Collective,
    name: str,
    blocking: bool,
    root: int = 0,
    detail: str = "",
) -> Handle:
    worker = _job.worker()
    dtype = source.dtype
    if out is None:
        out = np.ndarray(source.shape, dtype, worker.allocate(source.nbytes))
    return Handle(worker, source, out, _dtype_code(dtype), collective, root, name, detail, blocking)


def _allocate(shape: tuple[int, ...], dtype: np.dtype[Any]) -> _Array:
    return np.ndarray(shape, dtype, _job.worker().allocate(math.prod(shape) * dtype.itemsize))


def _as_array(value: ArrayLike) -> _Array:
    array = np.asarray(value, order="C")
    _dtype_code(array.dtype)  # refuses an unsupported type before anything is allocated or sent
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())


@functools.cache  # a dtype's name is slow to ask for
def _dtype_code(dtype: np.dtype[Any]) -> int:
    if dtype.name not in _native.DTYPES:
        raise TypeError(f"cannot exchange {dtype}; use one of {', '.join(_native.DTYPES)}")
    return _native.DTYPES.index(dtype.name)


def _checked_name(name: str | None) -> str:
    if name is None:
        return ""
    if not isinstance(name, str):
        raise TypeError(f"name must be a string or None, not {type(name).__name__}")
    return name


def _checked_for_output(source: _Array, out: _Array) -> _Array:
    """Returns `source`, or a copy if writing the result to `out` would spoil it."""
    if not isinstance(out, np.ndarray):
        raise TypeError(f"out must be a NumPy array, not {type(out).__name__}")
    if out.shape != source.shape or out.dtype != source.dtype:
        raise UsageError(
            f"out is {out.dtype} {list(out.shape)}, but the result is "
            f"{source.dtype} {list(source.shape)}"
        )
    if not (out.flags.c_contiguous and out.flags.writeable):
        raise UsageError("out must be writable and C-contiguous")
    overlaps = out is not source and np.may_share_memory(source, out)
    return source.copy() if overlaps and out.ctypes.data != source.ctypes.data else source
