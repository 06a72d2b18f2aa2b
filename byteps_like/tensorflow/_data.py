"""Sharding and evaluation, for the TensorFlow and Keras modules."""

import warnings
from typing import Any

from byteps_like.tensorflow import _evaluation
from byteps_like.tensorflow._dialect import BYTEPS
from byteps_like.tensorflow._sharding import make_shard


def shard_data(
    data: Any,
    seed: int = 0,
    remainder: str = "pad",
    *,
    batch_size: int | None = None,
    shuffle: bool = True,
    buffer_size: int = 10_000,
) -> Any:
    """Gives this rank its share of arrays, a `tf.data.Dataset` or a `PyDataset`, as a data set that
    has a new order in each epoch. Every rank gives the same arguments, and gets as many steps.

    Samples that do not divide among the ranks are evened out with repeats, or dropped. Arrays come
    in batches, by default of 32. A `tf.data.Dataset` is shuffled through a buffer of `buffer_size`.
    """
    # `fit` would say this of every data set, and this one is shuffled.
    warnings.filterwarnings(
        "ignore", "`shuffle=True` was passed, but will be ignored since the data"
    )
    return make_shard(data, seed, remainder, batch_size, shuffle, buffer_size)


def evaluate(model: Any, data: Any, **options: Any) -> Any:
    """Returns what `model.evaluate` would in one process that had all the ranks' `data`.

    That is this rank's own: from `shard_data`, any other data set, or a tuple of arrays.
    """
    return _evaluation.evaluate(model, data, BYTEPS, options)
