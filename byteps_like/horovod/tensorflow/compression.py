"""The same as `byteps_like.tensorflow.compression`."""

from byteps_like.tensorflow.compression import *
