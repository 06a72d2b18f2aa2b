"""The names, the argument order and the behaviour of `horovod.keras`."""

from typing import Any

from byteps_like._core.job import stop_timeline
from byteps_like.horovod._basics import start_timeline
from byteps_like.horovod.tensorflow import keras as _shared

# isort: split
import keras as _keras

from byteps_like._core.operations import Op
from byteps_like._core.process_sets import ProcessSet
from byteps_like._keras.variables import weights_of_layers
from byteps_like.horovod._basics import Adasum
from byteps_like.horovod.keras import callbacks, elastic
from byteps_like.horovod.tensorflow.keras import (
    Average,
    Compression,
    Sum,
    allgather,
    broadcast,
    broadcast_global_variables,
    ccl_built,
    cross_rank,
    cross_size,
    cuda_built,
    ddl_built,
    global_process_set,
    gloo_built,
    gloo_enabled,
    init,
    is_initialized,
    local_rank,
    local_size,
    mpi_built,
    mpi_enabled,
    mpi_threads_supported,
    nccl_built,
    rank,
    reducescatter,
    rocm_built,
    shutdown,
    size,
)
from byteps_like.tensorflow._fit.keras_functions import load_distributed
from byteps_like.tensorflow._ops.dialect import HOROVOD

__all__ = [
    "Adasum",
    "Average",
    "Compression",
    "DistributedOptimizer",
    "PartialDistributedOptimizer",
    "Sum",
    "allgather",
    "allreduce",
    "broadcast",
    "broadcast_global_variables",
    "callbacks",
    "ccl_built",
    "cross_rank",
    "cross_size",
    "cuda_built",
    "ddl_built",
    "elastic",
    "global_process_set",
    "gloo_built",
    "gloo_enabled",
    "init",
    "is_initialized",
    "load_model",
    "local_rank",
    "local_size",
    "mpi_built",
    "mpi_enabled",
    "mpi_threads_supported",
    "nccl_built",
    "rank",
    "reducescatter",
    "rocm_built",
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
    gradient_predivide_factor: float = 1.0,
    op: Op = Average,
    num_groups: int = 0,
    groups: Any = None,
) -> Any:
    """Returns a copy of a Keras optimizer, state included, that applies the ranks' average."""
    options = device_dense, device_sparse, compression, sparse_as_dense, gradient_predivide_factor
    return _shared.DistributedOptimizer(
        optimizer, name, *options, op, num_groups=num_groups, groups=groups
    )


def PartialDistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: Op = Average,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    local_layers: Any = None,
    scale_local_gradients: bool = True,
) -> Any:
    """`DistributedOptimizer`, with the gradients of `local_layers` staying on this rank."""
    local = weights_of_layers(local_layers)
    options = device_dense, device_sparse, compression, sparse_as_dense, gradient_predivide_factor
    passes = backward_passes_per_step, average_aggregated_gradients
    wrapped = _shared.DistributedOptimizer(
        optimizer, name, *options, op, *passes, 0, groups, process_set, scale_local_gradients
    )
    for weight in local:
        wrapped.register_local_var(weight)
    return wrapped


def allreduce(
    value: Any,
    name: str | None = None,
    average: bool | None = True,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    op: Op | None = None,
    compression: Any = Compression.none,
) -> Any:
    """Returns the reduction of a number, list or array over the ranks; by default the mean."""
    older = None if average else average  # the default gives way to `op`
    return _shared.allreduce(value, name, older, prescale_factor, postscale_factor, op, compression)


def load_model(
    filepath: Any,
    custom_optimizers: Any = None,
    custom_objects: Any = None,
    compression: Any = Compression.none,
    legacy_opts: bool = False,
) -> Any:
    """Loads a model with its optimizer wrapped, and that optimizer's saved state."""
    return load_distributed(
        _keras, HOROVOD, filepath, custom_optimizers, custom_objects, compression
    )
