"""The same as `byteps_like.tensorflow.keras.callbacks`."""

from byteps_like.tensorflow.keras.callbacks import *
