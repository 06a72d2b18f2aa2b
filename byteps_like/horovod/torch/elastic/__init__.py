"""The same as `byteps_like.torch.elastic`."""

from byteps_like.horovod.torch.elastic import sampler as sampler, state as state
from byteps_like.torch.elastic import *
