"""The private parts of Keras that copying and finding state need.

Checked on Keras 3.16 and tf_keras 2.22.
"""

import contextlib
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras.src.utils import tracking

from byteps_like.tensorflow._variables import backing

IS_LOST_COPY = "_byteps_like_is_lost_copy"  # of a wrapped optimizer
HAS_SWAPPED = "_ema_weights_in_model"  # of SwapEMAWeights


def without_tracking() -> contextlib.AbstractContextManager[None]:
    """Or filling a copied list would register its variables with the optimizer a second time."""
    scope: contextlib.AbstractContextManager[None] = tracking.DotNotTrackScope()
    return scope


def mend_copy(optimizer: Any) -> None:
    state = vars(optimizer)
    state.pop(IS_LOST_COPY, None)
    if isinstance(optimizer, keras.optimizers.Optimizer):
        state["_tracker"].stored_ids["variables"] = set(map(id, state["_variables"]))
        state["_distribution_strategy"] = tf.distribute.get_strategy()


def set_path(variable: Any, path: str) -> None:
    variable._path = path


def rate_of(optimizer: Any) -> Any:
    """As it was given: a variable, a schedule, a function, a number or a tensor."""
    state = vars(optimizer)
    legacy = state.get("_hyper", {}).get("learning_rate")
    return state.get("_learning_rate", state.get("_lr", legacy))


def trained_by(optimizer: Any) -> list[Any]:
    """Only Keras 3 keeps the variables themselves."""
    return list(vars(optimizer).get("_trainable_variables", ()))


def places_built_for(optimizer: Any, variables: Mapping[str, Any]) -> list[str] | None:
    """Keys of the variables, in the optimizer's order. None if it is unbuilt, or for others."""
    state = vars(optimizer)
    names = "_trainable_variables_indices", "_index_dict", "_slots"
    keys = next((list(state[name]) for name in names if state.get(name)), [])
    places = {
        getattr(backing(v), "_unique_id", None): key for key, v in reversed([*variables.items()])
    }
    return [places[key] for key in keys] if keys and places.keys() >= set(keys) else None


def accumulators_of(optimizer: Any) -> list[Any]:
    """Of `gradient_accumulation_steps`."""
    return [each for each in vars(optimizer).get("_accumulated_gradients", ()) if each is not None]


def all_layers(model: Any) -> list[Any]:
    return list(model._flatten_layers())


def own_weights(layer: Any) -> list[Any]:
    """Without those of the layers inside it."""
    state = vars(layer)
    names = "_trainable_variables", "_non_trainable_variables"
    if not isinstance(layer, keras.Layer):
        names = "_trainable_weights", "_non_trainable_weights"
    return [weight for name in names for weight in state.get(name, ())]


def is_table(weight: Any) -> bool:
    """tf_keras lists a vocabulary or a hash table among the weights, though it is no variable."""
    return hasattr(weight, "get_tensors")


def forget_vocabulary_size(layer: Any) -> None:
    """Or the layer would refuse a vocabulary of another size than its last."""
    if "_frozen_vocab_size" in vars(layer):
        layer._frozen_vocab_size = None


def tokens_of(lookup: Any) -> Any:
    """In the order of their indices, and without the special ones. They need not be UTF-8."""
    keys, values = (each.numpy() for each in lookup.lookup_table.export())
    tokens, indices = (values, keys) if lookup.invert else (keys, values)
    return tokens[np.argsort(indices)]


def set_tokens(lookup: Any, tokens: Any) -> None:
    forget_vocabulary_size(lookup)
    lookup.lookup_table = lookup._lookup_table_from_tokens(tokens)
    lookup._record_vocabulary_size()
