"""Follows the updates of every optimizer, wrapped or not.

An update ends the note that a gradient is reduced, and counts toward comparing the weights.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

from byteps_like._core import job as _job
from byteps_like._keras import keras3
from byteps_like._keras.backend import backend
from byteps_like._keras.internals import replaces
from byteps_like._keras.optimizer_internals import IS_PLAIN_COPY, trained_by
from byteps_like._keras.train.reduced import take_notes
from byteps_like._keras.train.weight_check import counting_update
from byteps_like._keras.variables import is_variable
from byteps_like._keras.versions import with_keras_3, with_legacy_keras


def follow_updates() -> None:
    for kind in backend.session_optimizers:
        replaces(kind, "apply_gradients")(_apply_gradients)
    with_keras_3(_follow_keras)
    with_legacy_keras(_follow_legacy_keras)


def _follow_keras(_: Any) -> None:
    for kind in (keras3.Optimizer, keras3.LossScaleOptimizer):
        replaces(kind, "apply")(_apply)


def _follow_legacy_keras(package: Any) -> None:
    scalers = package.mixed_precision.LossScaleOptimizer.__subclasses__()
    for kind in (package.optimizers.Optimizer, package.optimizers.legacy.Optimizer, *scalers):
        replaces(kind, "apply_gradients")(_apply_gradients)


def _apply(stock: Any, optimizer: Any, grads: Any, trainable_variables: Any = None) -> Any:
    given = None if trainable_variables is None else list(trainable_variables)
    variables = trained_by(optimizer) if given is None else given
    return _updating(optimizer, variables, lambda: stock(optimizer, grads, given))


def _apply_gradients(
    stock: Any, optimizer: Any, grads_and_vars: Any, *args: Any, **kwargs: Any
) -> Any:
    pairs = list(grads_and_vars)
    variables = [variable for _, variable in pairs]
    return _updating(optimizer, variables, lambda: stock(optimizer, pairs, *args, **kwargs))


def _updating(optimizer: Any, given: Sequence[Any], apply: Callable[[], Any]) -> Any:
    if not _job.is_initialized():
        return apply()
    return _counted(optimizer, given, apply)


def _count(optimizer: Any, given: Sequence[Any], apply: Callable[[], Any]) -> Any:
    variables = list(filter(is_variable, given))
    result = counting_update(variables, apply)
    was_reduced = any(take_notes(variables))
    if vars(optimizer).pop(IS_PLAIN_COPY, False) and _job.has_peers() and not was_reduced:
        warnings.warn(
            "A copy of a wrapped optimizer is a plain one, so each rank trains on its own. Wrap "
            "the copy with DistributedOptimizer.",
            stacklevel=5,
        )
    return result


# Dynamo cannot follow the notes. AutoGraph has to go on into a subclass's methods.
_counted = backend.untraced(_count) if backend.name == "torch" else _count
