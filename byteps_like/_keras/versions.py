"""The two Kerases. A program may import tf_keras, which is Keras 2, at any time or never."""

import sys
from collections.abc import Callable
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any, cast

import keras
import tensorflow as tf


def legacy_keras() -> Any:
    """tf_keras, if the program uses it."""
    return sys.modules.get("tf_keras")


def packages() -> list[Any]:
    return [each for each in (keras, legacy_keras()) if each is not None]


def with_legacy_keras(extend: Callable[[Any], None]) -> None:
    """Gives it the package now, or when that is imported."""
    if (package := legacy_keras()) is not None:
        extend(package)
        return
    if not _finder.waiting:
        sys.meta_path.insert(0, _finder)
    _finder.waiting.append(extend)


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


class _AwaitsLegacyKeras(MetaPathFinder):
    def __init__(self) -> None:
        self.waiting: list[Callable[[Any], None]] = []

    def find_spec(self, fullname: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(fullname, path) if fullname == "tf_keras" else None
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_extend(module: Any) -> None:
            execute(module)
            while self.waiting:
                self.waiting.pop(0)(module)

        spec.loader.exec_module = execute_and_extend
        return cast(ModuleSpec, spec)


_finder = _AwaitsLegacyKeras()
