"""Push-pull for NumPy arrays. For TensorFlow and Keras, see `byteps_like.tensorflow`."""

from byteps_like import elastic as elastic
from byteps_like._alias import alias as alias
from byteps_like._core.collectives import (
    allgather as allgather,
    alltoall as alltoall,
    barrier as barrier,
    broadcast as broadcast,
    broadcast_ as broadcast_,
    grouped_allgather as grouped_allgather,
    grouped_allreduce as grouped_allreduce,
    grouped_reducescatter as grouped_reducescatter,
    join as join,
    push_pull as push_pull,
    reducescatter as reducescatter,
)
from byteps_like._core.compression import Compression as Compression
from byteps_like._core.exports import *
from byteps_like._core.handles import Handle as Handle
from byteps_like._core.job import (
    get_pushpull_speed as get_pushpull_speed,
    is_homogeneous as is_homogeneous,
)
from byteps_like._core.lifecycle import resume as resume, suspend as suspend
from byteps_like._core.nonblocking import (
    allgather_async as allgather_async,
    alltoall_async as alltoall_async,
    barrier_async as barrier_async,
    broadcast_async as broadcast_async,
    push_pull_async as push_pull_async,
    reducescatter_async as reducescatter_async,
)
from byteps_like._core.objects import (
    allgather_object as allgather_object,
    allgather_object_async as allgather_object_async,
    broadcast_object as broadcast_object,
    broadcast_object_async as broadcast_object_async,
)
from byteps_like._core.operations import (
    Adasum as Adasum,
    Max as Max,
    Min as Min,
    Product as Product,
)
from byteps_like._exporting import export as _export
from byteps_like._run import run as run
from byteps_like._training.data.batches import even_out as even_out, shard_data as shard_data
from byteps_like._version import __version__ as __version__
from byteps_like.errors import *

allreduce, allreduce_async = push_pull, push_pull_async

_export(__name__, "__version__", "elastic", with_imports=True)
