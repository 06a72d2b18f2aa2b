"""The tape and optimizer wrappers, with the arguments of `byteps.tensorflow`."""

from typing import Any

import tensorflow as tf

from byteps_like._core.operations import ADASUM, Average, Op, code_of
from byteps_like._core.process_sets import ProcessSet, global_process_set
from byteps_like.errors import UsageError
from byteps_like.tensorflow._ops.dialect import BYTEPS
from byteps_like.tensorflow._ops.graphs import no_autograph
from byteps_like.tensorflow._train.optimizers import distribute_optimizer
from byteps_like.tensorflow._train.pipeline import Pipeline
from byteps_like.tensorflow._train.tape import distribute_tape
from byteps_like.tensorflow.compression import Compression


@no_autograph
def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    use_locking: bool = False,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    backward_passes_per_step: int = 1,
    op: Op = Average,
    *,
    gradient_predivide_factor: float = 1.0,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    local_layers: Any = None,
    scale_local_gradients: bool = True,
) -> Any:
    """Returns a copy of an optimizer, state included, that applies the ranks' average.

    A Keras optimizer reduces before it clips, and does not reduce again what a distributed tape or
    its own `compute_gradients` has. A `tf.compat.v1` optimizer reduces in `compute_gradients`.
    """
    if code_of(op) == ADASUM:
        raise UsageError(
            "BytePS's optimizer has no Adasum; use that of byteps_like.horovod.tensorflow"
        )
    is_v1 = isinstance(optimizer, tf.compat.v1.train.Optimizer)
    pipeline = Pipeline.of_wrapper(BYTEPS, locals(), widens=is_v1)
    passes = backward_passes_per_step, average_aggregated_gradients
    return distribute_optimizer(
        optimizer, pipeline, name, *passes, local_layers=local_layers, use_locking=use_locking
    )


@no_autograph
def DistributedGradientTape(
    gradtape: Any,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    op: Op = Average,
    *,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    local_layers: Any = None,
    scale_local_gradients: bool = True,
) -> Any:
    """Wraps a tape, before or after it records, so that `gradient` returns the ranks' average.

    `None` stays in its place, sparse gradients come back dense, and Jacobians stay local.
    """
    pipeline = Pipeline.of_wrapper(BYTEPS, locals(), widens=True)
    return distribute_tape(gradtape, pipeline, local_layers)


# Here `local_layers` is a keyword of the ordinary wrappers.
PartialDistributedOptimizer = DistributedOptimizer
PartialDistributedGradientTape = DistributedGradientTape
