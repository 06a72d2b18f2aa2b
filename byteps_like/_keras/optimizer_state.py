"""Finds the state of a Keras optimizer, of any generation."""

import contextlib
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from byteps_like._keras.attributes import layers_of
from byteps_like._keras.internals import scale_state
from byteps_like._keras.variables import backing, is_variable
from byteps_like._keras.versions import is_legacy_keras_optimizer

_NO_SLOTS = ("_variables", "_trackables", "_dependencies")


def is_built(optimizer: Any) -> bool:
    state = vars(
        optimizer if isinstance(optimizer, keras.optimizers.Optimizer) else _innermost(optimizer)
    )
    return any(state.get(name) for name in ("built", "_built", "_hypers_created"))


def build(optimizer: Any, variables: Sequence[Any]) -> None:
    """Makes the slots that the first update would."""
    if hasattr(optimizer, "_create_all_weights"):  # a legacy one, which makes them one by one
        optimizer._create_all_weights(variables)
    elif not is_built(optimizer):
        optimizer.build(variables)


def variables_of(optimizer: Any) -> list[Any]:
    """All that must be equal on every rank: tf_keras lists neither its rates nor its loss scale."""
    listed = optimizer.variables
    variables = list(listed() if callable(listed) else listed)
    if not is_legacy_keras_optimizer(optimizer):
        return variables
    inner = vars(_innermost(optimizer))
    settings = [
        inner.get("_learning_rate"),
        *(v for _, v in sorted(inner.get("_hyper", {}).items())),
    ]
    return variables + scale_state(optimizer) + [v for v in settings if isinstance(v, tf.Variable)]


def state_of(optimizer: Any, variables: Sequence[Any]) -> list[Any]:
    """As `variables_of`, also for a v1 optimizer, whose own order depends on the weights' names."""
    if not isinstance(optimizer, tf.compat.v1.train.Optimizer):
        return variables_of(optimizer)
    slots = slots_of(optimizer, list(map(backing, variables)))
    known = set(map(id, slots))
    return slots + [each for each in optimizer.variables() if id(each) not in known]


def slots_of(optimizer: Any, variables: Sequence[Any]) -> list[Any]:
    slots = [
        slot for each in layers_of(optimizer) for own in variables for slot in _slots(each, own)
    ]
    return list(filter(is_variable, slots))


def _innermost(optimizer: Any) -> Any:
    """What a loss scaler wraps."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def _slots(optimizer: Any, variable: Any) -> list[Any]:
    state = vars(optimizer)
    if "_slots" in state:  # a legacy or a v1 optimizer
        found = []
        for name in optimizer.get_slot_names():
            with contextlib.suppress(KeyError):
                found.append(optimizer.get_slot(variable, name))
        return found
    # The others keep a list for each kind of slot, with an entry for each variable.
    places = state.get("_trainable_variables_indices") or state.get("_index_dict") or {}
    if not places or (place := places.get(optimizer._var_key(variable))) is None:
        return []
    lists = [each for name, each in state.items() if not name.endswith(_NO_SLOTS)]
    return [each[place] for each in lists if isinstance(each, list) and len(each) == len(places)]
