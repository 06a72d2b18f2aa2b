"""Picks the wrapper for an optimizer."""

from collections.abc import Callable
from typing import Any

from byteps_like._core.operations import SUM
from byteps_like._keras import keras3, optimizer_internals
from byteps_like._keras.backend import backend
from byteps_like._keras.train import keras_optimizer
from byteps_like._keras.train.copying import copy_of
from byteps_like._keras.train.methods import Method
from byteps_like._keras.train.pipeline import Pipeline
from byteps_like._keras.train.updates import Updates
from byteps_like._keras.variables import weights_of_layers
from byteps_like._keras.versions import check_backend, is_optimizer, is_session_optimizer
from byteps_like.errors import UsageError


def distribute_optimizer(
    optimizer: Any,
    pipeline: Pipeline,
    name: str | None,
    passes: int = 1,
    average_passes: bool = False,
    *,
    local_layers: Any = None,
    use_locking: bool = False,
    make_method: Callable[[Pipeline], Method] | None = None,
) -> Any:
    """Returns a new optimizer, and leaves the given one as it is."""
    updates = Updates(pipeline, passes, average_passes, make_method, name or "")
    for weight in weights_of_layers(local_layers):
        pipeline.register_local(weight)
    if is_session_optimizer(optimizer):
        return backend.older_optimizers.around_session_optimizer(
            optimizer, updates, name, use_locking
        )

    check_optimizer(optimizer, UsageError)
    if pipeline.reduction.operation > SUM:
        raise UsageError("a Keras optimizer takes only op=Average or op=Sum")
    result = copy_of(optimizer)
    optimizer_internals.forget_scaler(result)
    if name is not None:
        optimizer_internals.rename(result, name)
    distribute_in_place(result, updates)
    return result


def distribute_in_place(optimizer: Any, updates: Updates) -> None:
    check_optimizer(optimizer, UsageError)
    is_current = isinstance(optimizer, keras3.Optimizer)
    family = keras_optimizer if is_current else backend.older_optimizers
    family.distribute_in_place(optimizer, updates)


def check_optimizer(optimizer: Any, error: type[Exception], argument: str = "optimizer") -> None:
    check_backend(optimizer)
    if not backend.session_optimizers and not is_optimizer(optimizer):
        raise error(f"{argument} must be a Keras optimizer, not {optimizer!r}")
    if not is_optimizer(optimizer):
        raise error(
            f"{argument} must be a Keras optimizer or a tf.compat.v1.train.Optimizer, not "
            f"{optimizer!r}; with any other kind, use DistributedGradientTape"
        )
