"""The collectives that return a handle at once. Ranks may begin different names in any order."""

from collections.abc import Sequence
from typing import Any

from numpy.typing import ArrayLike

from byteps_like._core import requests
from byteps_like._core.arrays import Array, checked_name
from byteps_like._core.compression import Compression
from byteps_like._core.handles import Handle
from byteps_like._core.operations import Average, Op
from byteps_like._core.process_sets import ProcessSet, global_process_set
from byteps_like._exporting import export as _export


def push_pull_async(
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
    """Begins `push_pull`, and returns at once."""
    how = op, prescale_factor, postscale_factor, priority, compression
    return requests.allreduce(array, checked_name(name), how, out, process_set, False)


def broadcast_async(
    array: ArrayLike,
    root_rank: int,
    name: str | None = None,
    *,
    process_set: ProcessSet = global_process_set,
    priority: int = 0,
) -> Handle[Array]:
    """Begins `broadcast`, and returns at once."""
    return requests.broadcast(array, checked_name(name), root_rank, process_set, priority, False)


def allgather_async(
    array: ArrayLike,
    name: str | None = None,
    *,
    process_set: ProcessSet = global_process_set,
    priority: int = 0,
) -> Handle[Array]:
    """Begins `allgather`, and returns at once."""
    return requests.allgather(array, checked_name(name), process_set, priority, False)


def alltoall_async(
    array: ArrayLike,
    splits: Sequence[int] | None = None,
    name: str | None = None,
    *,
    process_set: ProcessSet = global_process_set,
    priority: int = 0,
) -> Handle[Array | tuple[Array, Array]]:
    """Begins `alltoall`, and returns at once."""
    return requests.alltoall(array, checked_name(name), splits, process_set, priority, False)


def reducescatter_async(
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
    """Begins `reducescatter`, and returns at once."""
    how = op, prescale_factor, postscale_factor, priority, compression
    return requests.reducescatter(array, checked_name(name), how, None, process_set, False)


def barrier_async(*, process_set: ProcessSet = global_process_set) -> Handle[None]:
    """Begins `barrier`, and returns at once."""
    return requests.barrier(process_set, False)


_export(__name__)
