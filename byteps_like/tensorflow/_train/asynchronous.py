"""Asynchronous training: the servers hold the weights, and each rank adds its changes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import tensorflow as tf

from byteps_like._core import job as _job
from byteps_like._core.process_sets import ProcessSet, serial_of
from byteps_like._keras.variables import assign, is_local, label_of, notes_of, value_of
from byteps_like._native import Collective
from byteps_like.errors import UsageError
from byteps_like.tensorflow._ops.dialect import Dialect
from byteps_like.tensorflow._ops.exchange import exchange, exchange_list
from byteps_like.tensorflow._ops.graphs import Name, Tensor
from byteps_like.tensorflow._train.methods import Method, Step, after, followed_by
from byteps_like.tensorflow._train.pipeline import Pipeline
from byteps_like.tensorflow.compression import Compression


class Asynchronous(Method):
    keeps_gradients, keeps_pace, shares_overwrites = True, False, False

    def __init__(self, pipeline: Pipeline, name: str, wrapped_as: int) -> None:
        super().__init__(pipeline)
        self._identity = name, wrapped_as

    def any_rank(self, condition: Tensor) -> Tensor:
        return condition

    def update(self, step: Step) -> Any:
        reduction = self.pipeline.reduction
        refuse_compression(reduction.compression)
        weights = _Weights(step.known, reduction.dialect, reduction.process_set, *self._identity)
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
        return settle(variables, reduction.dialect, reduction.process_set, self._identity[0])


def is_held(variable: Any, process_set: ProcessSet) -> bool:
    return serial_of(process_set) in _places(variable)


def settle(
    variables: Sequence[Any], dialect: Dialect, process_set: ProcessSet, name: str = ""
) -> list[Any]:
    """Returns the updates that give the variables the servers' final values."""
    held = _held_among(variables, process_set)
    weights = _Weights(held, dialect, process_set, name)
    return weights.take(Collective.SETTLE, list(map(value_of, held)))


def pull(variables: Sequence[Any], dialect: Dialect, process_set: ProcessSet) -> list[Any]:
    """As `settle`, but for the values of the moment, and without waiting for anybody's."""
    held = _held_among(variables, process_set)
    weights = _Weights(held, dialect, process_set)
    seeded = weights.exchange(Collective.SEED, list(map(value_of, held)))
    with after(seeded):
        return weights.take(Collective.UPDATE, [tf.identity(tf.zeros_like(x)) for x in seeded])


def _held_among(variables: Sequence[Any], process_set: ProcessSet) -> list[Any]:
    """The variables that the servers hold. Before any step, all shared trainable ones."""
    held = [each for each in variables if is_held(each, process_set)]
    return held or [v for v in variables if v.trainable and not is_local(v)]


def add_to_servers(
    change: Tensor, initial_value: Tensor, name: Name, dialect: Dialect, process_set: ProcessSet
) -> Tensor:
    if not _job.is_asynchronous():
        raise UsageError("enable_async needs a job that was started with BYTEPS_ENABLE_ASYNC=1")
    if not name.text:
        raise UsageError("the servers keep an asynchronous tensor by its name; give it one")
    if initial_value is None and _job.is_elastic():
        raise UsageError(
            "in an elastic job the servers may lose a tensor; keep its last total in your state, "
            "and give that as initial_value"
        )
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


@dataclass(frozen=True)
class _Family:
    """Variables that were first trained together. Ranks pair families by name."""

    name: str
    detail: str  # which the servers compare


class _Weights:
    """An optimizer's own name identifies its variables. Without one only the order of first use
    does, since a count of wrappers would include whatever models a rank builds on the side."""

    _owners: ClassVar[dict[tuple[int, str], list[int]]] = {}  # by set and name, in that order

    def __init__(
        self,
        variables: Sequence[Any],
        dialect: Dialect,
        process_set: ProcessSet,
        name: str = "",
        wrapped_as: int | None = None,
    ) -> None:
        """Makes a new family of the variables that have no place on the servers yet."""
        self._variables, self._dialect, self._process_set = variables, dialect, process_set
        self._scope = serial_of(process_set)
        if new := [each for each in variables if not is_held(each, process_set)]:
            owners = self._owners.setdefault((self._scope, name), [])
            overtaken = 0 if wrapped_as is None else sum(each > wrapped_as for each in owners)
            owners.append(wrapped_as or 0)
            detail = (
                f"one of {len(new)} weights, first trained after those of {overtaken} later "
                "optimizers; if the ranks' orders differ, give each DistributedOptimizer a name"
            )
            family = _Family(f"{name or 'weights'} {len(owners)}", detail)
            for place, variable in enumerate(new):
                _places(variable)[self._scope] = family, place

    def exchange(self, collective: Collective, values: Sequence[Tensor]) -> list[Tensor]:
        results = list(values)
        families: dict[_Family, dict[int, str]] = {}  # the names of their variables, by index
        for index, variable in enumerate(self._variables):
            family, place = _places(variable)[self._scope]
            families.setdefault(family, {})[index] = f"{family.name}/{place}"
        for family, own in families.items():
            received = exchange_list(
                self._dialect.spec(collective, self._process_set, detail=family.detail),
                Name("", members=tuple(own.values())),
                [values[index] for index in own],
                [label_of(self._variables[index]) for index in own],
            )
            for index, result in zip(own, received, strict=True):
                results[index] = result
        return results

    def take(self, collective: Collective, values: Sequence[Tensor]) -> list[Any]:
        pairs = zip(self._variables, self.exchange(collective, values), strict=True)
        return [assign(variable, _constrained(variable, value)) for variable, value in pairs]


def _places(variable: Any) -> dict[int, tuple[_Family, int]]:
    """The variable's family and place on the servers, by process set."""
    return notes_of(variable).places_on_servers


def _constrained(variable: Any, value: Tensor) -> Tensor:
    """Applies the constraint now. Keras 3 would do so only after the servers have the value."""
    constraint = getattr(variable, "constraint", None)
    return value if constraint is None else constraint(value)
