"""The same as `byteps_like.tensorflow.keras`: `tf.keras` and `keras` are one package."""

from byteps_like.tensorflow.keras import *  # noqa: F403
