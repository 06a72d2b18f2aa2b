"""The private parts of Keras's layers and losses.

Checked on the same versions as `internals.py`.
"""

import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

from byteps_like._keras import keras3
from byteps_like._keras.internals import private_module, replaces

# The methods of batch normalisation that this package replaces.
MOMENTS, LEGACY_MOMENTS = "_moments", "_sync_calculate_mean_and_var"


def on_own_divisor(package: Any, note: Callable[[], None]) -> None:
    """Calls `note` when that Keras makes a loss whose divisor depends on the batch's values."""

    def in_keras_3(stock: Any, sample_weight: Any, mask: Any, dtype: Any, reduction: Any) -> Any:
        by_weights = reduction == "mean_with_sample_weight"
        is_mean = by_weights or reduction in ("mean", "sum_over_batch_size")
        if (is_mean and mask is not None) or (by_weights and sample_weight is not None):
            note()
        return stock(sample_weight, mask, dtype, reduction)

    def in_keras_2(stock: Any, losses: Any, sw: Any, mask: Any, reduction: Any) -> Any:
        if mask is not None and reduction in ("auto", "sum_over_batch_size"):
            note()
        return stock(losses, sw, mask, reduction)

    if package.__name__ == "tf_keras" or not keras3.IS_INSTALLED:
        module = importlib.import_module(f"{package.__name__}.src.utils.losses_utils")
        replaces(module, "apply_valid_mask")(in_keras_2)
    else:
        replaces(private_module("losses.loss"), "apply_mask")(in_keras_3)


def all_layers(model: Any) -> list[Any]:
    return list(model._flatten_layers())


def so_far(model: Any, listing: str = "weights") -> list[Any]:
    """That list of the model's variables. Keras 2 refuses it until a `Sequential` is built."""
    try:
        return list(getattr(model, listing))
    except ValueError as error:
        if "have not yet been created" not in str(error):
            raise
        return []


def own_weights(layer: Any) -> list[Any]:
    """The layer's weights, without those of the layers inside it."""
    state = vars(layer)
    names = "_trainable_variables", "_non_trainable_variables"
    if not isinstance(layer, keras3.Layer):
        names = "_trainable_weights", "_non_trainable_weights"
    return [weight for name in names for weight in state.get(name, ())]


def is_table(weight: Any) -> bool:
    """Whether it is a vocabulary or hash table, which tf_keras lists among the weights."""
    return hasattr(weight, "get_tensors")


def forget_vocabulary_size(layer: Any) -> None:
    """Lets the layer take a vocabulary of another size than its last."""
    if "_frozen_vocab_size" in vars(layer):
        layer._frozen_vocab_size = None


def tokens_of(lookup: Any) -> Any:
    """A lookup's tokens by index, without the special ones. They need not be UTF-8."""
    keys, values = (each.numpy() for each in lookup.lookup_table.export())
    tokens, indices = (values, keys) if lookup.invert else (keys, values)
    return tokens[np.argsort(indices)]


def set_tokens(lookup: Any, tokens: Any) -> None:
    forget_vocabulary_size(lookup)
    lookup.lookup_table = lookup._lookup_table_from_tokens(tokens)
    lookup._record_vocabulary_size()


def reduced_axes_of(batch_norm: Any) -> list[int]:
    return list(batch_norm._reduction_axes)
