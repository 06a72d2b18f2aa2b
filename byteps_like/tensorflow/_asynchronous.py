"""Asynchronous training: the servers hold the weights, and each rank adds its changes."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from byteps_like import _job
from byteps_like._native import Collective
from byteps_like._process_sets import ProcessSet
from byteps_like.errors import UsageError
from byteps_like.tensorflow._dialect import Dialect
from byteps_like.tensorflow._exchange import exchange, exchange_list
from byteps_like.tensorflow._graphs import Name, Tensor
from byteps_like.tensorflow._methods import Method, Step, after, followed_by
from byteps_like.tensorflow._notes import known_local
from byteps_like.tensorflow._variables import (
    Serials,
    assign,
    identity_of,
    label_of,
    value_of,
)
from byteps_like.tensorflow.compression import Compression

_serials = Serials("held")


class Asynchronous(Method):
    keeps_gradients, keeps_pace = True, False

    def update(self, step: Step) -> Any:
        reduction = self.pipeline.reduction
        refuse_compression(reduction.compression)
        weights = _Weights(step.known, reduction.dialect, reduction.process_set)
        before = weights.exchange(Collective.SEED, list(map(value_of, step.known)))
        with after(before):
            result = step.apply()
        with after(result):
            changes = [
                _constrained(variable, value_of(variable)) - old
                for variable, old in zip(step.known, before, strict=True)
            ]
        return followed_by(result, weights.take(Collective.UPDATE, changes))

    def finish(self, variables: Sequence[Any]) -> list[Any]:
        reduction = self.pipeline.reduction
        return settle(variables, reduction.dialect, reduction.process_set)


def is_held(variable: Any, process_set: ProcessSet) -> bool:
    return _serials.has(variable, process_set.process_set_id)


def settle(variables: Sequence[Any], dialect: Dialect, process_set: ProcessSet) -> list[Any]:
    """Returns the updates that give the variables the servers' final values."""
    held = [each for each in variables if is_held(each, process_set)]
    # A rank that took no step has yet to learn which they are.
    held = held or [v for v in variables if v.trainable and identity_of(v) not in known_local]
    return _Weights(held, dialect, process_set).take(Collective.SETTLE, list(map(value_of, held)))


def add_to_servers(
    change: Tensor, initial_value: Tensor, name: Name, dialect: Dialect, process_set: ProcessSet
) -> Tensor:
    if not _job.is_asynchronous():
        raise UsageError("enable_async needs a job that was started with BYTEPS_ENABLE_ASYNC=1")
    if not name.text:
        raise UsageError("the servers keep an asynchronous tensor by its name; give it one")
    change, seeded = tf.convert_to_tensor(change), []
    if initial_value is not None:
        seed = tf.convert_to_tensor(initial_value, change.dtype)
        seeded = exchange(dialect.spec(Collective.SEED, process_set), name, [seed])
    with after(seeded):
        (total,) = exchange(dialect.spec(Collective.UPDATE, process_set), name, [change])
    return tf.stop_gradient(total)


def refuse_compression(compression: Any) -> None:
    if compression is not Compression.none:
        raise UsageError(
            "in asynchronous mode the weights themselves travel, which compression would spoil; "
            "drop the argument, or unset BYTEPS_ENABLE_ASYNC"
        )


class _Weights:
    def __init__(self, variables: Sequence[Any], dialect: Dialect, process_set: ProcessSet) -> None:
        self._variables, self._dialect, self._process_set = variables, dialect, process_set
        numbers = [_serials.of(each, process_set.process_set_id) for each in variables]
        self._name = Name("", members=tuple(f"weight {number}" for number in numbers))

    def exchange(self, collective: Collective, values: Sequence[Tensor]) -> list[Tensor]:
        if not values:
            return []
        spec = self._dialect.spec(collective, self._process_set)
        return exchange_list(spec, self._name, values, list(map(label_of, self._variables)))

    def take(self, collective: Collective, values: Sequence[Tensor]) -> list[Any]:
        pairs = zip(self._variables, self.exchange(collective, values), strict=True)
        return [assign(variable, _constrained(variable, value)) for variable, value in pairs]


def _constrained(variable: Any, value: Tensor) -> Tensor:
    """Keras 3 would apply a constraint only later, and the servers would never see its effect."""
    constraint = getattr(variable, "constraint", None)
    return value if constraint is None else constraint(value)
