"""The same as `byteps_like.tensorflow.util`."""

from byteps_like.tensorflow.util import _executing_eagerly

__all__ = ["_executing_eagerly"]
