"""The same as `byteps_like.torch.elastic.state`."""

from byteps_like.torch.elastic.state import *
