"""The same as `byteps_like.torch.compression`."""

from byteps_like.torch.compression import *
