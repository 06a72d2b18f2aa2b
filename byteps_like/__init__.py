"""Push-pull for NumPy arrays. For TensorFlow and Keras, see `byteps_like.tensorflow`."""

from byteps_like import elastic as elastic
from byteps_like._alias import alias as alias
from byteps_like._core.collectives import *
from byteps_like._core.compression import Compression as Compression
from byteps_like._core.exports import *
from byteps_like._core.handles import Handle as Handle
from byteps_like._core.job import (
    get_pushpull_speed as get_pushpull_speed,
    is_homogeneous as is_homogeneous,
)
from byteps_like._core.lifecycle import resume as resume, suspend as suspend
from byteps_like._core.objects import *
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

_export(__name__, "__version__", "elastic", with_imports=True)
