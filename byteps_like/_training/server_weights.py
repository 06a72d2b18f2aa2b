"""Asynchronous training: the servers hold the weights, and each rank adds its changes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from byteps_like._core.compression import Compression
from byteps_like._core.process_sets import ProcessSet, serial_of
from byteps_like._native import Collective
from byteps_like._training.backend import Backend, Tensor, Variable
from byteps_like._training.notes import Notes
from byteps_like.errors import UsageError


def refuse_compression(compression: Any) -> None:
    if compression is not Compression.none:
        raise UsageError(
            "in asynchronous mode the weights themselves travel, which compression would spoil; "
            "drop the argument, or unset BYTEPS_ENABLE_ASYNC"
        )


def is_held(notes: Notes, process_set: ProcessSet) -> bool:
    return serial_of(process_set) in notes.places_on_servers


@dataclass(frozen=True)
class _Family:
    """Variables that were first trained together. Ranks pair families by name."""

    name: str
    detail: str  # which the servers compare


class ServerWeights:
    """An optimizer's own name identifies its variables. Without one only the order of first use
    does, since a count of wrappers would include whatever models a rank builds on the side."""

    _owners: ClassVar[dict[tuple[int, str], list[int]]] = {}  # by set and name, in that order

    def __init__(
        self,
        backend: Backend,
        variables: Sequence[Variable],
        process_set: ProcessSet,
        name: str = "",
        wrapped_as: int | None = None,
    ) -> None:
        """Makes a new family of the variables that have no place on the servers yet."""
        self._backend, self._variables, self._process_set = backend, variables, process_set
        scope, listed = serial_of(process_set), list(map(backend.notes_of, variables))
        if new := [notes for notes in listed if not is_held(notes, process_set)]:
            owners = self._owners.setdefault((scope, name), [])
            overtaken = 0 if wrapped_as is None else sum(each > wrapped_as for each in owners)
            owners.append(wrapped_as or 0)
            detail = (
                f"one of {len(new)} weights, first trained after those of {overtaken} later "
                "optimizers; if the ranks' orders differ, give each DistributedOptimizer a name"
            )
            family = _Family(f"{name or 'weights'} {len(owners)}", detail)
            for place, notes in enumerate(new):
                notes.places_on_servers[scope] = family, place
        self._places = [notes.places_on_servers[scope] for notes in listed]

    def update(self, apply: Callable[[], Any]) -> Any:
        """Returns `apply()`, whose changes go to the servers. The variables take their answer."""
        backend = self._backend
        before = self._exchange(Collective.SEED, self._values())
        with backend.after(before):
            result = apply()
        with backend.after(result):
            changes = [
                backend.constrained(variable, backend.read(variable)) - old
                for variable, old in zip(self._variables, before, strict=True)
            ]
        return backend.followed_by(result, self._take(Collective.UPDATE, changes))

    def settle(self) -> list[Any]:
        """Gives the variables the servers' final values, once every rank has asked for them."""
        return self._take(Collective.SETTLE, self._values())

    def pull(self, zeros_like: Callable[[Tensor], Tensor]) -> list[Any]:
        """As `settle`, but for the values of the moment, and without waiting for anybody."""
        seeded = self._exchange(Collective.SEED, self._values())
        with self._backend.after(seeded):
            return self._take(Collective.UPDATE, list(map(zeros_like, seeded)))

    def _values(self) -> list[Tensor]:
        return list(map(self._backend.read, self._variables))

    def _exchange(self, collective: Collective, values: Sequence[Tensor]) -> list[Tensor]:
        results = list(values)
        families: dict[_Family, dict[int, str]] = {}  # the names of their variables, by index
        for index, (family, place) in enumerate(self._places):
            families.setdefault(family, {})[index] = f"{family.name}/{place}"
        for family, names in families.items():
            named = {name: (self._variables[i], values[i]) for i, name in names.items()}
            received = self._backend.exchange(collective, self._process_set, family.detail, named)
            for index, result in zip(names, received, strict=True):
                results[index] = result
        return results

    def _take(self, collective: Collective, values: Sequence[Tensor]) -> list[Any]:
        backend = self._backend
        pairs = zip(self._variables, self._exchange(collective, values), strict=True)
        return [backend.assign(each, backend.constrained(each, value)) for each, value in pairs]
