"""Push-pull for `tf.keras`, with the names and the argument order of `byteps.tensorflow.keras`."""

from typing import Any

import tensorflow as tf

from byteps_like._core.job import (
    cross_rank,
    cross_size,
    is_initialized,
    local_rank,
    local_size,
    rank,
    size,
    start_timeline,
    stop_timeline,
)
from byteps_like._core.lifecycle import init, shutdown
from byteps_like._core.operations import Average, Op, Sum
from byteps_like._core.process_sets import (
    ProcessSet,
    add_process_set,
    global_process_set,
    remove_process_set,
)
from byteps_like._core.stopping import should_stop
from byteps_like.tensorflow import _wrappers, ops
from byteps_like.tensorflow._data_api import evaluate, even_out, predict, shard_data
from byteps_like.tensorflow._fit.keras_functions import load_distributed, of_value
from byteps_like.tensorflow._ops.dialect import BYTEPS
from byteps_like.tensorflow._v1.session import run_now
from byteps_like.tensorflow.compression import Compression
from byteps_like.tensorflow.keras import callbacks, elastic
from byteps_like.tensorflow.ops import settle_weights

__all__ = [
    "Average",
    "Compression",
    "DistributedOptimizer",
    "PartialDistributedOptimizer",
    "ProcessSet",
    "Sum",
    "add_process_set",
    "allgather",
    "allreduce",
    "broadcast",
    "broadcast_global_variables",
    "callbacks",
    "cross_rank",
    "cross_size",
    "elastic",
    "evaluate",
    "even_out",
    "global_process_set",
    "init",
    "is_initialized",
    "load_model",
    "local_rank",
    "local_size",
    "predict",
    "push_pull",
    "rank",
    "reducescatter",
    "remove_process_set",
    "settle_weights",
    "shard_data",
    "should_stop",
    "shutdown",
    "size",
    "start_timeline",
    "stop_timeline",
]


def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    **options: Any,
) -> Any:
    """Returns a copy of a Keras optimizer, state included, that applies the ranks' average.

    It also takes, as keywords, the further arguments of `byteps_like.tensorflow`'s.
    """
    return _wrappers.DistributedOptimizer(
        optimizer, name, False, device_dense, device_sparse, compression, sparse_as_dense, **options
    )


PartialDistributedOptimizer = DistributedOptimizer


def push_pull(value: Any, name: str | None = None, average: bool = True) -> Any:
    """Returns the average or the sum of a number, list or array over the ranks."""
    return of_value(value, lambda tensor: ops.push_pull(tensor, op=Average if average else Sum))


def broadcast(value: Any, root_rank: int, name: str | None = None) -> Any:
    """Returns the root's number, list or array."""
    return of_value(value, lambda tensor: ops.broadcast(tensor, root_rank))


def allreduce(value: Any, name: str | None = None, **options: Any) -> Any:
    """`byteps_like.tensorflow.allreduce`, with its keywords, for a number, list or array."""
    return of_value(value, lambda tensor: ops.allreduce(tensor, **options))


def allgather(value: Any, name: str | None = None) -> Any:
    """Joins the ranks' lists or arrays."""
    return of_value(value, ops.allgather)


def reducescatter(value: Any, name: str | None = None, op: Op = Average) -> Any:
    """Returns this rank's rows of the average or the sum of a list or array."""
    return of_value(value, lambda tensor: ops.reducescatter(tensor, op=op))


def broadcast_global_variables(root_rank: int) -> None:
    """Gives every rank the root's v1 global variables, in Keras's session."""
    run_now(ops.broadcast_global_variables(root_rank))


def load_model(
    filepath: Any,
    custom_optimizers: Any = None,
    custom_objects: Any = None,
    compression: Any = Compression.none,
) -> Any:
    """Loads a model with its optimizer wrapped, and that optimizer's saved state."""
    return load_distributed(
        tf.keras, BYTEPS, filepath, custom_optimizers, custom_objects, compression
    )
