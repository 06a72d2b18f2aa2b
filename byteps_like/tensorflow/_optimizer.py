"""`DistributedOptimizer` with the arguments of BytePS's TensorFlow module."""

from typing import Any

from byteps_like._collectives import Average
from byteps_like.errors import UsageError
from byteps_like.tensorflow._keras_optimizer import distribute
from byteps_like.tensorflow._reduction import Reduction
from byteps_like.tensorflow.compression import Compression


def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    use_locking: bool = False,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    backward_passes_per_step: int = 1,
    op: str = Average,
) -> Any:
    """Returns a copy of a Keras 3 optimizer, state included, that applies the ranks' average.

    It reduces before it clips, and does not reduce again what a distributed tape has reduced.
    """
    if backward_passes_per_step != 1:
        raise UsageError(
            "backward_passes_per_step must be 1; give the optimizer gradient_accumulation_steps"
        )
    return distribute(optimizer, Reduction(op, compression, device_dense), name)
