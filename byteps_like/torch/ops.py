"""BytePS's operations on PyTorch's tensors, and the collectives that only Horovod has."""

from typing import Any

from byteps_like._core import exports as _exports
from byteps_like._core.compression import Compression
from byteps_like._core.exports import *
from byteps_like._core.job import (
    get_pushpull_speed as get_pushpull_speed,
    is_homogeneous as is_homogeneous,
)
from byteps_like._core.lifecycle import resume as resume, suspend as suspend
from byteps_like._core.operations import (
    AVERAGE,
    SUM,
    Adasum as Adasum,
    Max as Max,
    Min as Min,
    Product as Product,
)
from byteps_like._core.process_sets import ProcessSet, global_process_set
from byteps_like._exporting import export as _export
from byteps_like._native import Collective
from byteps_like.torch._ops import calls, derivatives
from byteps_like.torch._ops.calls import Call
from byteps_like.torch._ops.collectives import Collectives
from byteps_like.torch._ops.dialect import BYTEPS
from byteps_like.torch._ops.tensors import Tensor
from byteps_like.torch._ops.tickets import poll as poll, synchronize as synchronize
from byteps_like.torch._ops.torch_internals import untraced


@untraced
def push_pull(
    tensor: Tensor,
    average: bool = True,
    name: str | None = None,
    version: int = 0,
    priority: int = 0,
    compression: Any = Compression.none,
    *,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """The ranks' mean or sum, with a gradient. A higher `priority` goes first.

    `version` does nothing.
    """
    call, op = _call(average, name, priority, process_set), AVERAGE if average else SUM
    return derivatives.allreduce(call, [tensor], op, (1, 1), compression, priority)[0]


@untraced
def push_pull_async(
    tensor: Tensor,
    average: bool = True,
    name: str | None = None,
    version: int = 0,
    priority: int = 0,
    *,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Begins `push_pull`, and returns an integer for `poll` and `synchronize`."""
    return _call(average, name, priority, process_set).start(tensor)


@untraced
def push_pull_inplace(
    tensor: Tensor,
    average: bool = True,
    name: str | None = None,
    version: int = 0,
    priority: int = 0,
    *,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """`push_pull`, whose result overwrites the tensor."""
    return _call(average, name, priority, process_set, in_place=True).run(tensor)


@untraced
def push_pull_async_inplace(
    tensor: Tensor,
    average: bool = True,
    name: str | None = None,
    version: int = 0,
    priority: int = 0,
    *,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Begins `push_pull_inplace`."""
    return _call(average, name, priority, process_set, in_place=True).start(tensor)


byteps_push_pull = push_pull_async_inplace


def declare(name: str) -> int:
    """Does nothing, since calls are paired by name in any order."""
    return 0


def _call(
    average: bool, name: str | None, priority: int, process_set: ProcessSet, in_place: bool = False
) -> Call:
    op = AVERAGE if average else SUM
    planner = calls.reducing(Collective.ALLREDUCE, op, in_place=in_place, priority=priority)
    return Call(BYTEPS, "allreduce", name, process_set, planner)


_collectives = Collectives(BYTEPS)
allreduce = _collectives.allreduce
allreduce_async = _collectives.allreduce_async
allreduce_ = _collectives.allreduce_
allreduce_async_ = _collectives.allreduce_async_
grouped_allreduce = _collectives.grouped_allreduce
grouped_allreduce_async = _collectives.grouped_allreduce_async
grouped_allreduce_ = _collectives.grouped_allreduce_
grouped_allreduce_async_ = _collectives.grouped_allreduce_async_
sparse_allreduce_async = _collectives.sparse_allreduce_async
allgather = _collectives.allgather
allgather_async = _collectives.allgather_async
grouped_allgather = _collectives.grouped_allgather
grouped_allgather_async = _collectives.grouped_allgather_async
broadcast = _collectives.broadcast
broadcast_async = _collectives.broadcast_async
broadcast_ = _collectives.broadcast_
broadcast_async_ = _collectives.broadcast_async_
alltoall = _collectives.alltoall
alltoall_async = _collectives.alltoall_async
reducescatter = _collectives.reducescatter
reducescatter_async = _collectives.reducescatter_async
grouped_reducescatter = _collectives.grouped_reducescatter
grouped_reducescatter_async = _collectives.grouped_reducescatter_async
join = _collectives.join
barrier = _collectives.barrier
broadcast_object = _collectives.broadcast_object
allgather_object = _collectives.allgather_object

_export(
    __name__,
    _exports,
    *("Adasum", "Max", "Min", "Product", "poll", "synchronize"),
    *("get_pushpull_speed", "is_homogeneous", "resume", "suspend"),
)
