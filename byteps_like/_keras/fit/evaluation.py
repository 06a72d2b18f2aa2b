"""Metrics over all ranks' samples, from the sums of their state."""

import contextlib
import inspect
import itertools
import json
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from byteps_like._core import collectives, job as _job
from byteps_like._core.operations import Max, Min, Sum
from byteps_like._keras import keras3
from byteps_like._keras.backend import backend
from byteps_like._keras.data.kinds import sources_in
from byteps_like._keras.dialect import BYTEPS, Dialect
from byteps_like._keras.feed_internals import feed_of
from byteps_like._keras.fit.exact_pass import ExactPass, as_one_process, keeping
from byteps_like._keras.internals import locals_of
from byteps_like._keras.model_internals import attach_state, in_listed_order, without_ddp
from byteps_like._keras.variables import array_of, assign
from byteps_like._keras.versions import legacy_keras
from byteps_like.errors import UsageError


def evaluate(model: Any, data: Any, options: dict[str, Any]) -> Any:
    as_dict = options.pop("return_dict", False)
    if inspect.isgenerator(data):  # Keras would refuse an empty one, on this rank alone
        first = list(itertools.islice(data, 1))
        data = (each for each in itertools.chain(first, data)) if first else ()
    with as_one_process(model, data, BYTEPS), contextlib.ExitStack() as running:
        finishers: list[Callable[[], None]] = []

        def begin(*_: Any) -> None:
            finishers.append(running.enter_context(in_step(model, BYTEPS)))

        package = keras if isinstance(model, keras3.Model) else legacy_keras()
        given = backend.nest.flatten(options.get("callbacks") or [])
        own = package.callbacks.LambdaCallback(on_test_begin=begin)
        options = {"verbose": 0, **options, "return_dict": True, "callbacks": [*given, own]}
        if not backend.nest.flatten(data):  # not even the types are known, so it cannot stand in
            logs = {}
            model.reset_metrics()
            finishers += [ExactPass("evaluate", iter(()), BYTEPS).finish] * _job.has_peers()
        elif (nothing := backend.data.stand_in_if_empty(data)) is not None:
            logs = model.evaluate(nothing, **options | {"batch_size": None})
        elif isinstance(data, tuple):
            arguments = dict(zip(("x", "y", "sample_weight"), data, strict=False))
            logs = model.evaluate(**arguments, **options)
        else:
            logs = model.evaluate(data, **options)
        for finish in finishers:
            finish()
    results = combined_metrics(model, BYTEPS)
    results |= {key: each for key, each in logs.items() if key not in results}
    if as_dict:
        return results
    return next(iter(results.values())) if len(results) == 1 else list(results.values())


@contextlib.contextmanager
def in_step(model: Any, dialect: Dialect) -> Iterator[Callable[[], None]]:
    """From `on_test_begin`: makes Keras's loop an `ExactPass`, and gives what finishes that."""
    known = locals_of("evaluate", model)
    feed = feed_of(known)
    if feed.dataset is None or not _job.has_peers():
        feed.forget_length()
        yield lambda: None
        return
    # Keras has counted a shard's steps with the padding, and some of its own data sets are endless.
    steps = known.get("steps") if sources_in(feed.dataset) else feed.steps()
    batches = itertools.islice(feed.batches(), steps if steps and steps > 0 else None)
    exact = ExactPass("evaluate", batches, dialect, lambda: _keeping_metrics(model))
    with feed.replaced(backend.data.from_python(lambda: exact.batches, feed.dataset)):
        yield exact.finish


def combined_metrics(model: Any, dialect: Dialect) -> dict[str, Any]:
    """The results from the sum of the ranks' state. Each rank's own state stays."""
    variables = list({id(v): v for metric in model.metrics for v in _state_of(metric)}.values())
    parts = [array_of(each).astype(np.float64) for each in variables]
    own = np.concatenate([np.empty(0), *map(np.ravel, parts)])
    with dialect.errors():
        length = int(collectives.push_pull(len(own), "metrics' state", Max))
        # Keras builds metrics at their first batch, so a rank that had none lacks some.
        lacks = len(own) < length and not own.any()
        total = collectives.push_pull(np.zeros(length) if lacks else own, "metrics' state", Sum)
        results = {} if lacks else _results_from(model, variables, total)
        rank = _job.current().index
        able = _job.size() if lacks else rank
        first, unable = collectives.push_pull([able, -lacks], "metrics' state", Min)
        if not unable:
            return results
        plain = {key: np.asarray(each).tolist() for key, each in results.items()}
        text = json.dumps(plain).encode() if rank == first else b""
        shared = collectives.allgather(np.frombuffer(text, np.uint8), "metrics' state")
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
    with keeping(model, variables), without_ddp(model):
        for variable, part in zip(variables, np.split(total, edges), strict=False):
            assign(variable, part.reshape(variable.shape))
        results = {key: backend.as_array(each) for key, each in _results_of(model).items()}
    return {key: float(each) if each.ndim == 0 else each for key, each in results.items()}


def _results_of(model: Any) -> dict[str, Any]:
    has_run = all(getattr(metric, "built", True) for metric in model.metrics)
    return in_listed_order(model, dict(model.get_metrics_result())) if has_run else {}


@contextlib.contextmanager
def _keeping_metrics(model: Any) -> Iterator[None]:
    with keeping(model, [variable for metric in model.metrics for variable in metric.variables]):
        yield
        attach_state(model)
        model.reset_metrics()  # for those that have been built meanwhile
