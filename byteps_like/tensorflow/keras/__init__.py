"""Push-pull for Keras 3, with the names and the argument order of `byteps.tensorflow.keras`."""

from typing import Any

from byteps_like._collectives import Average, Sum
from byteps_like._job import init, local_rank, local_size, rank, shutdown, size
from byteps_like.tensorflow._keras_optimizer import distribute
from byteps_like.tensorflow._reduction import Reduction
from byteps_like.tensorflow.compression import Compression
from byteps_like.tensorflow.keras import callbacks

__all__ = [
    "Average",
    "Compression",
    "DistributedOptimizer",
    "Sum",
    "callbacks",
    "init",
    "local_rank",
    "local_size",
    "rank",
    "shutdown",
    "size",
]


def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    *,
    op: str = Average,
) -> Any:
    """Returns a copy of a Keras 3 optimizer, state included, that applies the ranks' average."""
    return distribute(optimizer, Reduction(op, compression, device_dense), name)
