"""Push-pull for NumPy arrays. For TensorFlow and Keras, see `byteps_like.tensorflow`."""

from byteps_like._collectives import (
    Average,
    Sum,
    allgather,
    barrier,
    broadcast,
    push_pull,
    push_pull_async,
)
from byteps_like._job import get_pushpull_speed, init, local_rank, local_size, rank, shutdown, size
from byteps_like._native import Handle
from byteps_like._version import __version__
from byteps_like.errors import (
    DeadlineError,
    JobError,
    MismatchError,
    PeerLostError,
    SettingsError,
    UsageError,
)

__all__ = [
    "Average",
    "DeadlineError",
    "Handle",
    "JobError",
    "MismatchError",
    "PeerLostError",
    "SettingsError",
    "Sum",
    "UsageError",
    "__version__",
    "allgather",
    "barrier",
    "broadcast",
    "get_pushpull_speed",
    "init",
    "local_rank",
    "local_size",
    "push_pull",
    "push_pull_async",
    "rank",
    "shutdown",
    "size",
]
