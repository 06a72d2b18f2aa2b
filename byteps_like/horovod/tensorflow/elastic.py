"""The same as `byteps_like.tensorflow.elastic`."""

from byteps_like.tensorflow.elastic import *
