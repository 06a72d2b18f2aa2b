"""The same as `byteps_like.tensorflow.keras`, but it loads models with the package `keras`."""

from byteps_like.tensorflow.keras import *

# isort: split
import keras as _keras

from byteps_like.tensorflow._fit.keras_functions import ModelLoader

load_model = ModelLoader(_keras).as_byteps
