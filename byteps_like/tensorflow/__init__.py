"""Push-pull for TensorFlow, with the names and the argument order of `byteps.tensorflow`."""

# First, so that a missing or unsupported TensorFlow is explained.
from byteps_like.tensorflow import _library  # noqa: F401

# isort: split
from byteps_like._collectives import Average, Sum
from byteps_like._job import get_pushpull_speed, init, local_rank, local_size, rank, shutdown, size
from byteps_like.tensorflow._optimizer import DistributedOptimizer
from byteps_like.tensorflow._tape import DistributedGradientTape
from byteps_like.tensorflow.compression import Compression
from byteps_like.tensorflow.keras.callbacks import (
    BroadcastGlobalVariablesCallback,
    MetricAverageCallback,
)
from byteps_like.tensorflow.ops import broadcast, broadcast_variables, push_pull

__all__ = [
    "Average",
    "BroadcastGlobalVariablesCallback",
    "Compression",
    "DistributedGradientTape",
    "DistributedOptimizer",
    "MetricAverageCallback",
    "Sum",
    "broadcast",
    "broadcast_variables",
    "get_pushpull_speed",
    "init",
    "local_rank",
    "local_size",
    "push_pull",
    "rank",
    "shutdown",
    "size",
]
