"""The two Kerases. A program may import tf_keras, which is Keras 2, at any time or never."""

import sys
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
import wrapt


def legacy_keras() -> Any:
    """tf_keras, if the program uses it."""
    return sys.modules.get("tf_keras")


def packages() -> list[Any]:
    return [each for each in (keras, legacy_keras()) if each is not None]


def with_legacy_keras(extend: Callable[[Any], None]) -> None:
    """Calls `extend` with tf_keras: now, or when the program imports that."""
    wrapt.register_post_import_hook(extend, "tf_keras")


def with_each_keras(extend: Callable[[Any], None]) -> None:
    extend(keras)
    with_legacy_keras(extend)


def is_legacy_keras_optimizer(value: Any) -> bool:
    package = legacy_keras()
    return package is not None and isinstance(
        value, package.optimizers.Optimizer | package.optimizers.legacy.Optimizer
    )


def is_optimizer(value: Any) -> bool:
    known = keras.optimizers.Optimizer | tf.compat.v1.train.Optimizer
    return isinstance(value, known) or is_legacy_keras_optimizer(value)


def is_layer(value: Any) -> bool:
    return any(isinstance(value, package.layers.Layer) for package in packages())


def is_schedule(value: Any) -> bool:
    kinds = (package.optimizers.schedules.LearningRateSchedule for package in packages())
    return isinstance(value, tuple(kinds))


def is_stock(method: Any) -> bool:
    """Whether Keras defines it, and not a subclass of the user's."""
    return str(getattr(method, "__module__", "")).startswith(("keras.", "tf_keras."))
