"""Predictions for all ranks' samples, put back in the input's order."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from byteps_like._arguments import whole_number
from byteps_like._core import job as _job, objects
from byteps_like._keras.backend import backend
from byteps_like._keras.data.kinds import ENDLESS, Evened, Sharded, is_batches, samplers_in
from byteps_like._keras.dialect import BYTEPS
from byteps_like._keras.fit.exact_pass import ExactPass, as_one_process
from byteps_like._keras.model_internals import outputs_of
from byteps_like._training.data.sharding import exactly
from byteps_like.errors import UsageError

_ONLY_SO = "map, batch, padded_batch, prefetch and with_options"


def predict(model: Any, data: Any, options: dict[str, Any]) -> Any:
    if options.pop("steps", None) is not None:
        raise UsageError("predict goes through all of the data; drop steps, and give it less data")
    with BYTEPS.errors():
        data = _sharded(data, options.pop("batch_size", None))
    with as_one_process(model, data, BYTEPS), _counting_rows(model) as rows:
        exact = ExactPass("predict", iter(data), BYTEPS)
        batches = backend.data.from_iterator(exact.batches, data)
        outputs = model.predict(batches, **{"verbose": 0, **options})
        exact.finish()
    flat = backend.nest.flatten(outputs)
    own = np.array(rows[: exact.own_steps], np.int64).reshape(-1, len(flat)).T
    joined = []
    for output, lengths in zip(flat, own, strict=True):
        with BYTEPS.errors():
            gathered = objects.allgather_object((output[: lengths.sum()], lengths), "predict")
        parts, all_lengths = zip(*gathered, strict=True)
        joined.append(_in_order(parts, all_lengths, data))
    return backend.nest.pack_sequence_as(outputs, joined)


def _sharded(data: Any, batch_size: int | None) -> Any:
    if not backend.data.is_dataset(data):
        if batch_size is not None:
            batch_size = whole_number("batch_size", batch_size, 1)
        terms = {"seed": 0, "remainder": "pad", "shuffle": False}
        # The arrays are all inputs, whereas a PyDataset's items may have targets too.
        shard: Any = backend.data.make_shard(
            data if is_batches(data) else (data,), None, batch_size, 1, **terms
        )
        with exactly([shard.sampler]):
            shard.sampler.check(is_strict=not is_batches(data))
        return shard
    is_in_runs = isinstance(data, Evened) and not samplers_in(data)
    if not (is_in_runs or isinstance(data, Sharded)):
        raise UsageError(
            f"predict takes arrays, or what shard_data gave, after no more than {_ONLY_SO}. Give "
            "this data set to shard_data, and do any other transformation before that"
        )
    if batch_size is not None:
        raise UsageError("this data set makes its own batches; drop batch_size")
    if int(data.cardinality()) == ENDLESS:
        raise UsageError("predict cannot go through an endless data set; drop repeat()")
    return data


@contextlib.contextmanager
def _counting_rows(model: Any) -> Iterator[list[list[int]]]:
    """Records the rows of each step's outputs, whose shapes Keras's callbacks do not see."""
    model.make_predict_function()
    rows, step = list[list[int]](), model.predict_function

    def counting(*given: Any) -> Any:
        result = step(*given)
        rows.append(list(map(backend.data.rows_in, backend.nest.flatten(outputs_of(result)))))
        return result

    model.predict_function = counting
    try:
        yield rows
    finally:
        model.predict_function = step


def _in_order(parts: tuple[Any, ...], lengths: tuple[Any, ...], data: Any) -> Any:
    """Puts one output in the input's order, from each rank's rows and its rows per step."""
    outputs = [part for part in parts if backend.data.rows_in(part)] or list(parts)
    if isinstance(data, Evened):  # the ranks have taken runs, in order
        return backend.data.joined(outputs)
    # They have taken turns: with the samples of a batch, or else with whole elements.
    turns = lengths if data.step == 1 else [np.ones(each.sum(), np.int64) for each in lengths]
    if (found := sum(map(len, turns))) != data.sampler.samples:
        raise UsageError(
            f"predict got {found} rows for {data.sampler.samples} samples, and cannot put them in "
            "order. Batch without drop_remainder, and have the model give one row for each sample"
        )
    places = [np.repeat(r + _job.size() * np.arange(len(own)), own) for r, own in enumerate(turns)]
    return backend.data.joined(outputs, np.argsort(np.concatenate(places), kind="stable"))
