"""Metrics over all ranks' samples, from the sums of their state."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from byteps_like import _collectives, _job
from byteps_like._operations import Max, Min, Sum
from byteps_like._process_sets import global_process_set
from byteps_like._sharding import exactly
from byteps_like.errors import UsageError
from byteps_like.tensorflow._dialect import Dialect
from byteps_like.tensorflow._graphs import exchange_name
from byteps_like.tensorflow._overwriting import overwrite
from byteps_like.tensorflow._sharding import samplers_in
from byteps_like.tensorflow._variables import assign, is_local, is_variable, value_of


def evaluate(model: Any, data: Any, dialect: Dialect, options: dict[str, Any]) -> Any:
    options = {"verbose": 0, **options}
    as_dict = options.pop("return_dict", False)
    with as_one_process(model, data, dialect):
        if _is_empty(data):
            logs = {}
            model.reset_metrics()
        elif isinstance(data, tuple):
            arguments = dict(zip(("x", "y", "sample_weight"), data, strict=False))
            logs = model.evaluate(**arguments, return_dict=True, **options)
        else:
            logs = model.evaluate(data, return_dict=True, **options)
    results = combined_metrics(model, dialect)
    results |= {key: each for key, each in logs.items() if key not in results}
    if as_dict:
        return results
    return next(iter(results.values())) if len(results) == 1 else list(results.values())


@contextlib.contextmanager
def as_one_process(model: Any, data: Any, dialect: Dialect) -> Iterator[None]:
    """Without padding, and with rank 0's batch statistics, which are those that get saved."""
    differing = [
        each for each in model.non_trainable_weights if is_variable(each) and not is_local(each)
    ]
    with _keeping(differing):
        name = exchange_name("statistics", global_process_set)
        overwrite(dialect, differing, 0, name, global_process_set)
        with exactly(samplers_in(data)):
            yield


def combined_metrics(model: Any, dialect: Dialect) -> dict[str, Any]:
    """The results from the sum of the ranks' state. Each rank's own state stays."""
    variables = list({id(v): v for metric in model.metrics for v in _state_of(metric)}.values())
    parts = [np.asarray(value_of(each), np.float64) for each in variables]
    own = np.concatenate([np.empty(0), *map(np.ravel, parts)])
    with dialect.as_tensorflow_errors():
        length = int(_collectives.push_pull(len(own), "metrics' state", Max))
        # Keras builds metrics at their first batch, so a rank that had none lacks some.
        lacks = len(own) < length and not own.any()
        total = _collectives.push_pull(np.zeros(length) if lacks else own, "metrics' state", Sum)
        results = {} if lacks else _results_from(model, variables, total)
        rank = _job.current().index
        able = _job.size() if lacks else rank
        first, unable = _collectives.push_pull([able, -lacks], "metrics' state", Min)
        if not unable:
            return results
        plain = {key: np.asarray(each).tolist() for key, each in results.items()}
        text = json.dumps(plain).encode() if rank == first else b""
        shared = _collectives.allgather(np.frombuffer(text, np.uint8), "metrics' state")
    return dict(json.loads(shared.tobytes()))


def _state_of(metric: Any) -> list[Any]:
    variables = list(metric.variables)
    for each in variables:
        how = getattr(each.aggregation, "name", each.aggregation).lower()
        if how not in ("sum", "none"):
            raise UsageError(
                f"the state of the metric {metric.name!r} is aggregated by {how!r}, and cannot be "
                "added up; keep sums and counts in it"
            )
    return variables


def _results_from(model: Any, variables: list[Any], total: Any) -> dict[str, Any]:
    edges = np.cumsum([np.prod(each.shape, dtype=int) for each in variables], dtype=int)
    with _keeping(variables):
        for variable, part in zip(variables, np.split(total, edges), strict=False):
            assign(variable, part.reshape(variable.shape))
        results = {key: np.asarray(each) for key, each in _results_of(model).items()}
    return {key: float(each) if each.ndim == 0 else each for key, each in results.items()}


def _results_of(model: Any) -> dict[str, Any]:
    has_run = all(getattr(metric, "built", True) for metric in model.metrics)
    return dict(model.get_metrics_result()) if has_run else {}


@contextlib.contextmanager
def _keeping(variables: list[Any]) -> Iterator[None]:
    values, job = list(map(value_of, variables)), _job.running
    try:
        yield
    finally:
        # In a later membership, they have been restored already.
        for variable, value in zip(variables, values, strict=True) if _job.running is job else ():
            assign(variable, value)


def _is_empty(data: Any) -> bool:
    if isinstance(data, tf.data.Dataset):
        return next(iter(data), None) is None
    first = tf.nest.flatten(data)[:1]
    return not first or (hasattr(first[0], "shape") and first[0].shape[0] == 0)
