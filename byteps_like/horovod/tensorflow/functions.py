"""The functions that Horovod builds on its collectives."""

from byteps_like.horovod.tensorflow import broadcast_variables
from byteps_like.horovod.tensorflow.mpi_ops import (
    allgather_object,
    broadcast_object,
    broadcast_object_fn,
)

__all__ = ["allgather_object", "broadcast_object", "broadcast_object_fn", "broadcast_variables"]
