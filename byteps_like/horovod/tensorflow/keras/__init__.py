"""The names, the argument order and the behaviour of `horovod.tensorflow.keras`."""

import tensorflow as tf

from byteps_like._core.process_sets import ProcessSet as ProcessSet
from byteps_like._exporting import export as _export
from byteps_like._keras.api import loading as _loading
from byteps_like.horovod._basics import (
    add_process_set as add_process_set,
    remove_process_set as remove_process_set,
)
from byteps_like.horovod._exports import *
from byteps_like.horovod._keras_functions import *
from byteps_like.horovod.tensorflow.keras import callbacks as callbacks, elastic as elastic

load_model = _loading.ModelLoader(tf.keras).as_horovod

_export(__name__, "callbacks", "elastic", with_imports=True)
