"""Sharding, evaluation and prediction, for the TensorFlow and Keras modules."""

import warnings
from collections.abc import Callable
from typing import Any

from byteps_like._arguments import whole_number
from byteps_like._keras.backend import backend
from byteps_like._keras.fit import evaluation, prediction


def shard_data(
    data: Any,
    seed: int = 0,
    remainder: str = "pad",
    *,
    batch_size: int | None = None,
    shuffle: bool = True,
    buffer_size: int = 10_000,
    read: Callable[[str], Any] | None = None,
) -> Any:
    """Gives this rank its share of arrays, a `tf.data.Dataset` or a `PyDataset`, as a data set that
    has a new order in each epoch. Every rank gives the same arguments, and gets as many steps.

    Samples that do not divide among the ranks are evened out with repeats, or dropped. Arrays come
    in batches, by default of 32. A `tf.data.Dataset` is shuffled through a buffer of `buffer_size`.

    With `read`, `data` names files, and `read(path)` gives the records of one: a data set, arrays,
    or any iterable. A rank reads only its own files, and shuffles their records through the buffer.
    """
    # `fit` would say this of every data set, and this one is shuffled.
    warnings.filterwarnings(
        "ignore", "`shuffle=True` was passed, but will be ignored since the data"
    )
    if batch_size is not None:
        batch_size = whole_number("batch_size", batch_size, 1)
    buffer_size = whole_number("buffer_size", buffer_size, 1)
    terms = {"seed": seed, "remainder": remainder, "shuffle": shuffle}
    return backend.data.make_shard(data, read, batch_size, buffer_size, **terms)


def even_out(data: Any, remainder: str = "pad") -> Any:
    """Gives all ranks the same number of steps on `data`, which is this rank's own, as a data set.

    Ranks that run out first repeat batches, or with "drop" all end with the first that does.
    `data` is a `tf.data.Dataset`, any iterable, or a function that returns one for each epoch. It
    is read a few batches ahead, and never counted. Every rank calls this, and iterates in step.
    """
    return backend.data.make_even(data, remainder)


def evaluate(model: Any, data: Any, **options: Any) -> Any:
    """Returns what `model.evaluate` would in one process that had all the ranks' `data`.

    That is this rank's own: from `shard_data`, any other data set, or a tuple of arrays.
    """
    return evaluation.evaluate(model, data, options)


def predict(model: Any, data: Any, **options: Any) -> Any:
    """Returns on every rank what `model.predict` would in one process: in order, and unpadded.

    `data` is arrays that are the same on every rank, or what `shard_data` or `even_out` gave.
    """
    return prediction.predict(model, data, options)
