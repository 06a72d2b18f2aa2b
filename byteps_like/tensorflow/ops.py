"""BytePS's collectives, and Horovod's further ones. They run eagerly and in any graph."""

import enum
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from byteps_like._core import job as _job
from byteps_like._core.job import (
    get_pushpull_speed as get_pushpull_speed,
    local_rank as local_rank,
    local_size as local_size,
    rank as rank,
    size as size,
)
from byteps_like._core.lifecycle import (
    init as init,
    resume as resume,
    shutdown as shutdown,
    suspend as suspend,
)
from byteps_like._core.operations import (
    SUM,
    Adasum as Adasum,
    Average as Average,
    Op,
    Sum as Sum,
    code_of,
    resolve_average,
)
from byteps_like._core.process_sets import (
    ProcessSet as ProcessSet,
    global_process_set as global_process_set,
)
from byteps_like._exporting import export as _export
from byteps_like._keras.api.wrappers import settle_weights as settle_weights
from byteps_like._keras.dialect import BYTEPS
from byteps_like._keras.variables import assign
from byteps_like._native import Collective
from byteps_like._training.server_weights import refuse_compression as _refuse_compression
from byteps_like.errors import UsageError
from byteps_like.tensorflow._collectives import Collectives
from byteps_like.tensorflow._ops.dialect import preparing
from byteps_like.tensorflow._ops.exchange import exchange, zeros_after
from byteps_like.tensorflow._ops.graphs import Name, Tensor, exchange_name, no_autograph
from byteps_like.tensorflow._ops.reductions import Reduction
from byteps_like.tensorflow._train.overwriting import broadcast_into
from byteps_like.tensorflow._train.server_sums import add_to_servers
from byteps_like.tensorflow._v1.broadcast import BroadcastHook, broadcast_globals
from byteps_like.tensorflow.compression import Compression

_collectives = Collectives(BYTEPS)
allreduce = _collectives.allreduce
grouped_allreduce = _collectives.grouped_allreduce
allgather = _collectives.allgather
grouped_allgather = _collectives.grouped_allgather
broadcast_ = _collectives.broadcast_
alltoall = _collectives.alltoall
reducescatter = _collectives.reducescatter
grouped_reducescatter = _collectives.grouped_reducescatter
join = _collectives.join
barrier = _collectives.barrier
rank_op = _collectives.rank_op
local_rank_op = _collectives.local_rank_op
local_size_op = _collectives.local_size_op
size_op = _collectives.size_op
process_set_included_op = _collectives.process_set_included_op
broadcast_object = _collectives.broadcast_object
broadcast_object_fn = _collectives.broadcast_object_fn
allgather_object = _collectives.allgather_object


class ReduceOps(enum.Enum):
    Average = "Average"
    Sum = "Sum"
    Adsum = "Adsum"  # as BytePS spells it


@no_autograph
def push_pull(
    tensor: Tensor,
    scope: str = "",
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    op: Op | None = None,
    enable_async: bool = False,
    *,
    name: str | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    initial_value: Tensor = None,
) -> Tensor:
    """Returns the reduction of `tensor` over the ranks; by default the average.

    Ranks are paired by `scope + name`, or without a name by the order of the calls in a function.
    The average of integers is float64, and `tf.IndexedSlices` come back dense. The gradient is the
    same reduction of the incoming gradient.

    With `enable_async` it adds `tensor` to what the servers hold under that name, and returns the
    total without waiting for any rank. That begins as rank 0's `initial_value`, or as zeros.
    """
    if enable_async:
        _refuse_compression(compression)
        operation = code_of(resolve_average(op, average, stacklevel=3))
        if operation > SUM or (prescale_factor, postscale_factor) != (1, 1):
            raise UsageError("the servers only add an asynchronous tensor; drop op and the factors")
        # Here all uses of a name are of one tensor, in whatever order they run.
        key = Name(scope + name) if name else exchange_name(None, process_set, scope)
        return add_to_servers(tensor, initial_value, key, process_set)
    key = exchange_name(name, process_set, scope)
    with preparing(key, process_set):
        if initial_value is not None:
            raise UsageError("initial_value is for the servers' tensor; it needs enable_async=True")
        operation = code_of(resolve_average(op, average, stacklevel=3))
    options = compression, device_dense, device_sparse, prescale_factor, postscale_factor
    return Reduction(BYTEPS, operation, *options, process_set, True).of_list([tensor], key)[0]


@no_autograph
def _push_pull(tensor: Tensor, scope: str = "", name: str | None = None) -> Tensor:
    """The bare sum."""
    return push_pull(tensor, scope, op=SUM, name=name)


@no_autograph
def broadcast(
    tensor: Tensor,
    root_rank: int,
    scope: str = "",
    name: str | None = None,
    is_variable: bool = True,
    *,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """Returns the exact bits of the root's `tensor`, without assigning them.

    As in BytePS, a variable is left zeroed on the other ranks unless `is_variable` is false. The
    gradient is the sum of the incoming gradients on the root, and zero elsewhere.
    """
    key = exchange_name(name, process_set, scope)
    with preparing(key, process_set):
        spec = BYTEPS.spec(Collective.BROADCAST, process_set, root=root_rank)
        value = tf.convert_to_tensor(tensor)
    (result,) = exchange(spec, key, [value])
    if not (is_variable and hasattr(tensor, "assign")) or _job.current().index == root_rank:
        return result
    with tf.control_dependencies([assign(tensor, zeros_after(result))]):
        return tf.identity(result)


@no_autograph
def broadcast_variables(
    variables: Iterable[Any],
    root_rank: int,
    scope: str = "",
    *,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Assigns the root's value to each variable. In a graph it returns the op that does so."""
    key = exchange_name(None, process_set, scope, eager="variables")
    with preparing(key, process_set):
        _job.current()
        listed = list(variables) if _job.has_peers() else []
    return tf.group(broadcast_into(BYTEPS, listed, root_rank, key, process_set)[1])


def broadcast_global_variables(root_rank: int) -> Any:
    """Returns the op that gives every rank the root's v1 global variables."""
    return broadcast_globals(BYTEPS, root_rank)


class BroadcastGlobalVariablesHook(BroadcastHook):
    """Gives every rank the root's global variables, once the session exists."""

    _dialect = BYTEPS


_export(
    __name__,
    "Adasum",
    "Average",
    "ProcessSet",
    "Sum",
    "_push_pull",
    "get_pushpull_speed",
    "global_process_set",
    "init",
    "local_rank",
    "local_size",
    "rank",
    "resume",
    "settle_weights",
    "shutdown",
    "size",
    "suspend",
)
