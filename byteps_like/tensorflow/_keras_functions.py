"""What the Keras modules of both namespaces share: plain values, sessions and `load_model`."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context

from byteps_like.tensorflow import _optimizer_state, _xla
from byteps_like.tensorflow._dialect import Dialect
from byteps_like.tensorflow._grafting import updates_of
from byteps_like.tensorflow._graphs import Tensor
from byteps_like.tensorflow._kerases import legacy_keras
from byteps_like.tensorflow._optimizers import distribute_in_place
from byteps_like.tensorflow._pipeline import Pipeline
from byteps_like.tensorflow._updates import Updates


def of_value(value: Any, collective: Callable[[Tensor], Tensor]) -> Any:
    """Returns a tensor; where a v1 session would have to run it, a NumPy value."""
    if tf.executing_eagerly() or tf.inside_function():
        return collective(tf.convert_to_tensor(value))
    with context.eager_mode():
        return collective(tf.convert_to_tensor(value)).numpy()


def current_session() -> Any:
    if legacy_keras() is not None:
        return tf.compat.v1.keras.backend.get_session()
    return tf.compat.v1.get_default_session()


def run_now(ops: Any) -> None:
    if tf.executing_eagerly():
        return
    if (session := current_session()) is None:
        raise RuntimeError("there is no session to run the broadcast in; make one the default")
    session.run(tf.group(ops))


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
            _optimizer_state.build(optimizer, model.trainable_variables)
            model.load_weights(checkpoint).expect_partial()
        distribute_in_place(optimizer, Updates(Pipeline(dialect, compression=compression)))
        if model.jit_compile and not _xla.fall_back(True):
            model.jit_compile = False
    return model
