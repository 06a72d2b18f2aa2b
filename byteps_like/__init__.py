"""Push-pull for NumPy arrays. For TensorFlow and Keras, see `byteps_like.tensorflow`."""

from byteps_like import elastic
from byteps_like._alias import alias
from byteps_like._core.collectives import (
    allgather,
    alltoall,
    barrier,
    broadcast,
    broadcast_,
    grouped_allgather,
    grouped_allreduce,
    grouped_reducescatter,
    join,
    push_pull,
    reducescatter,
)
from byteps_like._core.compression import Compression
from byteps_like._core.handles import Handle
from byteps_like._core.job import (
    cross_rank,
    cross_size,
    get_pushpull_speed,
    is_homogeneous,
    is_initialized,
    local_rank,
    local_size,
    rank,
    size,
    start_timeline,
    stop_timeline,
)
from byteps_like._core.lifecycle import init, resume, shutdown, suspend
from byteps_like._core.nonblocking import (
    allgather_async,
    alltoall_async,
    barrier_async,
    broadcast_async,
    push_pull_async,
    reducescatter_async,
)
from byteps_like._core.objects import (
    allgather_object,
    allgather_object_async,
    broadcast_object,
    broadcast_object_async,
)
from byteps_like._core.operations import Adasum, Average, Max, Min, Product, Sum
from byteps_like._core.process_sets import (
    ProcessSet,
    add_process_set,
    global_process_set,
    remove_process_set,
)
from byteps_like._core.stopping import should_stop
from byteps_like._run import run
from byteps_like._training.data.batches import even_out, shard_data
from byteps_like._version import __version__
from byteps_like.errors import (
    DeadlineError,
    DeadlockError,
    DivergenceError,
    JobError,
    MismatchError,
    PeerLostError,
    SettingsError,
    UsageError,
)

allreduce = push_pull
allreduce_async = push_pull_async

__all__ = [
    "Adasum",
    "Average",
    "Compression",
    "DeadlineError",
    "DeadlockError",
    "DivergenceError",
    "Handle",
    "JobError",
    "Max",
    "Min",
    "MismatchError",
    "PeerLostError",
    "ProcessSet",
    "Product",
    "SettingsError",
    "Sum",
    "UsageError",
    "__version__",
    "add_process_set",
    "alias",
    "allgather",
    "allgather_async",
    "allgather_object",
    "allgather_object_async",
    "allreduce",
    "allreduce_async",
    "alltoall",
    "alltoall_async",
    "barrier",
    "barrier_async",
    "broadcast",
    "broadcast_",
    "broadcast_async",
    "broadcast_object",
    "broadcast_object_async",
    "cross_rank",
    "cross_size",
    "elastic",
    "even_out",
    "get_pushpull_speed",
    "global_process_set",
    "grouped_allgather",
    "grouped_allreduce",
    "grouped_reducescatter",
    "init",
    "is_homogeneous",
    "is_initialized",
    "join",
    "local_rank",
    "local_size",
    "push_pull",
    "push_pull_async",
    "rank",
    "reducescatter",
    "reducescatter_async",
    "remove_process_set",
    "resume",
    "run",
    "shard_data",
    "should_stop",
    "shutdown",
    "size",
    "start_timeline",
    "stop_timeline",
    "suspend",
]
