"""Finds the state of a Keras optimizer, of any generation."""

from collections.abc import Sequence
from typing import Any

from byteps_like._keras import keras3, optimizer_internals
from byteps_like._keras.attributes import layers_of
from byteps_like._keras.variables import backing, is_variable
from byteps_like._keras.versions import is_legacy_keras_optimizer, is_session_optimizer


def is_built(optimizer: Any) -> bool:
    is_current = isinstance(optimizer, keras3.Optimizer)
    return optimizer_internals.has_slots(optimizer if is_current else _innermost(optimizer))


def build(optimizer: Any, variables: Sequence[Any]) -> None:
    """Makes the slots that the first update would."""
    optimizer_internals.make_slots(optimizer, variables, is_built(optimizer))


def variables_of(optimizer: Any) -> list[Any]:
    """The optimizer's variables, with the rates and the loss scale that tf_keras leaves out."""
    with optimizer_internals.without_wrappers_state():
        listed = optimizer.variables
    variables = list(listed() if callable(listed) else listed)
    if not is_legacy_keras_optimizer(optimizer):
        return variables
    settings = optimizer_internals.hyperparameters_of(_innermost(optimizer))
    variables += optimizer_internals.scale_state(optimizer)
    return variables + list(filter(is_variable, settings))


def state_of(optimizer: Any, variables: Sequence[Any]) -> list[Any]:
    """As `variables_of`, also for a v1 optimizer, whose own order depends on the weights' names."""
    if not is_session_optimizer(optimizer):
        return variables_of(optimizer)
    slots = slots_of(optimizer, list(map(backing, variables)))
    known = set(map(id, slots))
    return slots + [each for each in optimizer.variables() if id(each) not in known]


def slots_of(optimizer: Any, variables: Sequence[Any]) -> list[Any]:
    found = (
        optimizer_internals.slots_for(each, own)
        for each in layers_of(optimizer)
        for own in variables
    )
    return [slot for slots in found for slot in slots if is_variable(slot)]


def _innermost(optimizer: Any) -> Any:
    """What a loss scaler wraps."""
    return getattr(optimizer, "inner_optimizer", optimizer)
