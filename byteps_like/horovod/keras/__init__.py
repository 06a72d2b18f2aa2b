"""The names, the argument order and the behaviour of `horovod.keras`."""

from typing import Any

# First, since it chooses the back end.
from byteps_like import keras as _choosing  # noqa: F401

# isort: split
import keras as _keras

from byteps_like._core.operations import Op
from byteps_like._core.process_sets import ProcessSet, global_process_set
from byteps_like._exporting import export as _export
from byteps_like._keras.api.loading import ModelLoader
from byteps_like._keras.variables import weights_of_layers
from byteps_like.horovod import _exports, _keras_functions as _shared
from byteps_like.horovod._basics import Adasum as Adasum, Average
from byteps_like.horovod._exports import *
from byteps_like.horovod._keras_functions import (
    Compression as Compression,
    allgather as allgather,
    broadcast as broadcast,
    broadcast_global_variables as broadcast_global_variables,
    broadcast_variables as broadcast_variables,
    reducescatter as reducescatter,
)
from byteps_like.horovod.keras import callbacks as callbacks, elastic as elastic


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


load_model = ModelLoader(_keras).as_horovod

_export(__name__, _exports, _shared, "Adasum", "callbacks", "elastic")
