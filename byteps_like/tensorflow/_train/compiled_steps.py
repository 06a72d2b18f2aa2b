"""Keeps a Keras model's steps compiled where XLA cannot compile an exchange, as on a GPU."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import tensorflow as tf

from byteps_like._core import job as _job
from byteps_like._keras import internals, keras3, model_internals, optimizer_internals
from byteps_like._keras.backend import backend
from byteps_like._keras.train.subclassing import unzipped, updates_of
from byteps_like._keras.variables import backing
from byteps_like._keras.versions import with_each_keras
from byteps_like._log import logger
from byteps_like.tensorflow._ops import xla
from byteps_like.tensorflow._ops.graphs import passing_on
from byteps_like.tensorflow._train import xla_scope
from byteps_like.tensorflow.distribute import MirroredStrategy

_Step = Callable[[Any], Any]
_Call = Callable[[], Any]


def install() -> None:
    xla_scope.install()
    with_each_keras(_follow_step_functions)


def _follow_step_functions(package: Any) -> None:
    for kind in ("train", "test", "predict"):
        make = functools.partial(_make_function, kind)
        internals.replaces(package.Model, f"make_{kind}_function")(make)


def _make_function(kind: str, stock: Any, model: Any, force: bool = False) -> Any:
    """Has Keras make an uncompiled function, around a step that compiles its own parts."""
    is_new = force or getattr(model, f"{kind}_function", None) is None
    if is_new and _may_need_parts(model, kind):
        replace = functools.cache(functools.partial(_in_parts, model, kind))
        return stock(model_internals.with_other_step(model, f"{kind}_step", replace), force)
    return stock(model, force)


def _may_need_parts(model: Any, kind: str) -> bool:
    """Only a trace can show that a step makes no exchange, since any layer or metric may."""
    if not getattr(model, "jit_compile", False) or model.run_eagerly:
        return False
    strategy = model.distribute_strategy
    has_none = not tf.distribute.has_strategy() and strategy is tf.distribute.get_strategy()
    may_exchange = _job.is_initialized() and (has_none or isinstance(strategy, MirroredStrategy))
    if not may_exchange and _updates_in(model, kind) is None:
        return False
    return _setting() != "auto" or bool(xla.obstacle())


def _in_parts(model: Any, kind: str, step: _Step) -> Any:
    in_parts = functools.partial(_run, model, kind, step)
    if kind == "predict" and isinstance(model, keras3.Model):
        # Keras would trace, and XLA compile, this step once for each of `steps_per_execution`.
        return tf.function(in_parts, autograph=False, reduce_retracing=True)
    return in_parts


@passing_on
def _run(model: Any, convert: Any, kind: str, step: _Step, data: Any) -> Any:
    """The exchanges stay in the caller's graph, and so have the names of an uncompiled step's."""

    def run() -> Any:
        return convert(step)(data)

    if tf.executing_eagerly():
        return run()
    if (compiled := _compiled(model, kind, step, run)) is not None:
        return compiled()
    logger.info("XLA cannot compile the %s step of %r whole, or split it", kind, model.name)
    with _scope():
        return run()


def _compiled(model: Any, kind: str, step: _Step, run: _Call) -> _Call | None:
    """The step whole or split; None if it can be neither."""
    if kind == "train" and tf.distribute.has_strategy():
        return None  # its update cannot be in a nested function
    updates = _updates_in(model, kind)
    if updates is not None and updates.pipeline.communicates():
        return _split(model, step, run) if _setting() in ("auto", "split") else None
    # A step that is a tf.function keeps this trace, and may need it under the scope.
    with _scope() if isinstance(step, backend.traced_functions) else contextlib.nullcontext():
        return cast(_Call | None, xla.compiled_unless_it_exchanges(run))


def _scope() -> contextlib.AbstractContextManager[None]:
    is_off = _setting() == "off"
    return contextlib.nullcontext() if is_off else xla_scope.compiling_between_exchanges()


def _split(model: Any, step: _Step, run: _Call) -> _Call | None:
    """Keras 3's own `train_step` as compiled gradients, and then the optimizer's part.

    Returns None for another step, and for one that this would change.
    """
    if not isinstance(model, keras3.Model):
        return None
    if getattr(step, "__func__", None) is not keras3.Model.train_step:
        return None
    optimizer, variables, metrics_begin = model.optimizer, list[Any](), 0

    def gradients_and_logs() -> Any:
        gradients: list[Any] = []

        def take(pairs: Any) -> None:
            nonlocal metrics_begin
            gradients[:], variables[:] = unzipped(pairs)
            metrics_begin = len(tf.compat.v1.get_default_graph().get_operations())

        with optimizer_internals.diverting_gradients(optimizer, take):
            return gradients, run()

    compiled = xla.compiled_unless_it_exchanges(gradients_and_logs)
    # Keras computes the metrics after the update, and here they come before it.
    if compiled is None or _uses(compiled.graph, metrics_begin, variables + optimizer.variables):
        return None
    logger.info("XLA compiles the gradients and the update of %r apart", model.name)

    def split() -> Any:
        gradients, logs = compiled()
        if variables:
            with xla_scope.compiling_between_exchanges(is_update=True):
                optimizer.apply_gradients(zip(gradients, variables, strict=True))
        return logs

    return split


def _uses(graph: Any, first: int, variables: Sequence[Any]) -> bool:
    """Whether the graph's ops from the `first` on use any of the variables."""
    handles = {id(backing(each).handle) for each in variables}
    inner = {id(inside) for outside, inside in graph.captures if id(outside) in handles}
    return any(id(each) in inner for op in graph.get_operations()[first:] for each in op.inputs)


def _updates_in(model: Any, kind: str) -> Any:
    optimizer = getattr(model, "optimizer", None) if kind == "train" else None
    return None if optimizer is None else updates_of(optimizer)


def _setting() -> str:
    return "auto" if _job.running is None else _job.running.settings.xla_step
