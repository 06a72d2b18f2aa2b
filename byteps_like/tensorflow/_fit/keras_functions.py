"""What the Keras modules of both namespaces share: plain values, and `load_model`."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context

from byteps_like._keras import optimizer_state
from byteps_like.tensorflow._ops import xla
from byteps_like.tensorflow._ops.dialect import Dialect
from byteps_like.tensorflow._ops.graphs import Tensor
from byteps_like.tensorflow._train.optimizers import distribute_in_place
from byteps_like.tensorflow._train.pipeline import Pipeline
from byteps_like.tensorflow._train.subclassing import updates_of
from byteps_like.tensorflow._train.updates import Updates


def of_value(value: Any, collective: Callable[[Tensor], Tensor]) -> Any:
    """Returns a tensor; where a v1 session would have to run it, a NumPy value."""
    if tf.executing_eagerly() or tf.inside_function():
        return collective(tf.convert_to_tensor(value))
    with context.eager_mode():
        return collective(tf.convert_to_tensor(value)).numpy()


def load_distributed(
    package: Any,
    dialect: Dialect,
    filepath: Any,
    custom_optimizers: Any,
    custom_objects: Any,
    compression: Any,
) -> Any:
    """Keras restores the stock optimizer and its state, in any format; it is wrapped after."""
    objects = {each.__name__: each for each in custom_optimizers or []} | dict(custom_objects or {})
    model = package.models.load_model(filepath, custom_objects=objects)
    optimizer = getattr(model, "optimizer", None)
    if optimizer is not None and updates_of(optimizer) is None:
        checkpoint = f"{filepath}/variables/variables"
        if tf.io.gfile.exists(f"{checkpoint}.index"):
            # From a SavedModel tf_keras makes a new optimizer, though it has the old one's state.
            optimizer_state.build(optimizer, model.trainable_variables)
            model.load_weights(checkpoint).expect_partial()
        distribute_in_place(optimizer, Updates(Pipeline(dialect, compression=compression)))
        if model.jit_compile and not xla.fall_back(True):
            model.jit_compile = False
    return model
