"""The names, the argument order and the behaviour of `horovod.torch`."""

from byteps_like._exporting import export as _export
from byteps_like.horovod.torch import compression as compression, elastic as elastic
from byteps_like.horovod.torch.compression import Compression as Compression
from byteps_like.horovod.torch.functions import *
from byteps_like.horovod.torch.mpi_ops import *
from byteps_like.horovod.torch.optimizer import *
from byteps_like.horovod.torch.sync_batch_norm import *

_export(__name__, "elastic", with_imports=True)
