"""The same as `byteps_like.tensorflow.keras.elastic`."""

from byteps_like.tensorflow.keras.elastic import *
