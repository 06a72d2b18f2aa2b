"""The same as `byteps_like.torch.elastic.sampler`."""

from byteps_like.torch.elastic.sampler import *
