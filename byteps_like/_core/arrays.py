"""Hands NumPy arrays to the engine."""

import contextlib
import functools
import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from byteps_like import _native
from byteps_like._core import job as _job
from byteps_like._native import Call, Handle
from byteps_like._observe.stacks import name_in_timeline
from byteps_like.errors import JobError, UsageError

Array = NDArray[Any]


def begin(
    call: Call, name: str, source: Array, out: Array | None = None, blocking: bool = True
) -> Handle:
    """For a result of the source's shape."""
    worker = _job.worker()
    dtype = source.dtype
    if out is None:
        out = np.ndarray(source.shape, dtype, worker.allocate(source.nbytes))
    if worker.is_tracing():
        name_in_timeline(worker, [name])
    return Handle(worker, call, name, source, out, _dtype_code(dtype), blocking)


class Rows:
    """An exchange whose result has another number of rows."""

    def __init__(self, call: Call, name: str, source: Array, blocking: bool = True) -> None:
        self.counts: list[int] = []  # once it has ended
        self._dtype = source.dtype
        code = _dtype_code(source.dtype)
        worker = _job.worker()
        if worker.is_tracing():
            name_in_timeline(worker, [name])
        self._handle = Handle(worker, call, name, source, None, code, blocking)

    def wait(self) -> Array:
        memory = self._handle.wait()
        shape, self.counts = self._handle._shape_and_counts()
        return np.ndarray(shape, self._dtype, memory)


@contextlib.contextmanager
def declining(name: str, process_set: Any = None) -> Iterator[None]:
    """A call that fails on this rank alone still uses up its round, and so fails on the others.

    Otherwise their call would be paired with this rank's next one.
    """
    try:
        yield
    except Exception as error:
        decline(name, process_set, error)
        raise


def decline(name: str, process_set: Any, error: Exception, waits: bool = False) -> None:
    number = 0 if process_set is None else getattr(process_set, "process_set_id", None)
    if number is not None:
        with contextlib.suppress(JobError, UsageError, TypeError):
            _job.worker().decline(name, number, str(error)[:500], waits)


def summary(items: list[Any]) -> str:
    """A short text that differs between ranks whenever their lists do."""
    text = repr(items)
    if len(text) <= 120:
        return text
    return f"{text[:100]}... #{hashlib.blake2b(text.encode(), digest_size=8).hexdigest()}"


def as_array(value: ArrayLike) -> Array:
    array = np.asarray(value, order="C")
    _dtype_code(array.dtype)  # refuses an unsupported type before anything is allocated or sent
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())


def checked_name(name: str | None) -> str:
    if name is None:
        return ""
    if not isinstance(name, str):
        raise TypeError(f"name must be a string or None, not {type(name).__name__}")
    return name


def checked_for_output(source: Array, out: Array) -> Array:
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


@functools.cache  # a dtype's name is slow to ask for
def _dtype_code(dtype: np.dtype[Any]) -> int:
    if dtype.name not in _native.DTYPES:
        raise TypeError(f"cannot exchange {dtype}; use one of {', '.join(_native.DTYPES)}")
    return _native.DTYPES.index(dtype.name)
