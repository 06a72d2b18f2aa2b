"""Finds a model's state, and makes it the same on all ranks: for broadcasts, restores and syncs."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from typing_extensions import Self

from byteps_like._core import collectives, job as _job, objects
from byteps_like._core.operations import Max, Min
from byteps_like._core.process_sets import global_process_set as everyone
from byteps_like._keras import (
    constants,
    keras3,
    layer_internals,
    model_internals,
    optimizer_internals,
    optimizer_state,
)
from byteps_like._keras.attributes import held_by, layers_of
from byteps_like._keras.backend import backend
from byteps_like._keras.dialect import Dialect
from byteps_like._keras.layer_internals import so_far
from byteps_like._keras.train import weight_check
from byteps_like._keras.variables import backing, identity_of, is_local, is_variable
from byteps_like._keras.versions import is_optimizer, is_session_optimizer, is_stock, packages
from byteps_like._training.data.order_check import hash_of

# By an optimizer's path, the keys in `ModelState.trainable` of what it is built for.
Builds = dict[str, list[str]]


class ModelState:
    """A model's state. Keras lists the weights and its optimizer, which all ranks must have alike.

    The rest is found in the layers' attributes, where one rank may well hold more than another.
    """

    def __init__(self, model: Any, optimizer: Any = None) -> None:
        model_internals.attach_state(model)
        self.model = model
        self.optimizer = optimizer or getattr(model, "optimizer", None)
        self.layers = layer_internals.all_layers(model)
        held = [("own", self.optimizer)] if self.optimizer is not None else []
        held += self._held(is_optimizer)
        inner = {f"{path}/{n}": e for path, outer in held for n, e in enumerate(layers_of(outer))}
        self.optimizers: dict[str, Any] = {}  # each under the first path that leads to it
        for path, each in inner.items():
            is_known = any(each is known for known in self.optimizers.values())
            if not (is_known or is_session_optimizer(each)):
                self.optimizers[path] = each
        self.v1_paths = [p for p, each in held if is_session_optimizer(each)]

    def listed(self) -> list[Any]:
        """The weights and the own optimizer's variables, in the order that backups have."""
        own = [] if self.optimizer is None else optimizer_state.variables_of(self.optimizer)
        return [*so_far(self.model), *own]

    def unlisted(self) -> dict[str, list[Any]]:
        """By path: the variables of other optimizers, and those that Keras 3 does not track."""
        known = [*self.listed(), *so_far(self.model, "variables"), *self._of_metrics()]
        seen = set(map(identity_of, known))

        def new(variables: Iterable[Any]) -> list[Any]:
            found = {key: each for each in variables if (key := identity_of(each)) not in seen}
            seen.update(found)
            return list(found.values())

        groups = {
            path: new([*optimizer_state.variables_of(each), *_variables_in(each)])
            for path, each in self.optimizers.items()
        }
        # The search stops at a generator, whose state is a rank's own.
        for path, value in self._held(lambda value: is_variable(value) or _is_generator(value)):
            groups[path] = new([value] if is_variable(value) else [])
        for place, layer in enumerate(self.layers):
            untracked = backend.untracked_state(layer).items()
            groups |= {f"{place}/{name}": new([each]) for name, each in untracked}
        return {path: variables for path, variables in groups.items() if variables}

    def generators(self) -> dict[str, list[Any]]:
        """By path, the states of the random generators that Keras does not list."""
        listed = set(map(identity_of, so_far(self.model, "variables")))
        states = ((path, each.state) for path, each in self._held(_is_generator))
        return {path: [state] for path, state in states if identity_of(state) not in listed}

    def local(self) -> set[object]:
        """The identities of the variables that were registered as local, and of their slots."""
        candidates = [*so_far(self.model), *(v for _, v in self._held(is_variable))]
        local = list(filter(is_local, candidates))
        slots = [s for e in self.optimizers.values() for s in optimizer_state.slots_of(e, local)]
        return set(map(identity_of, local + slots))

    def own(self) -> set[object]:
        """The identities of all that a rank keeps for itself."""
        sums = map(optimizer_internals.accumulators_of, self.optimizers.values())
        recurrent = (getattr(each, "states", None) for each in self.layers if _is_recurrent(each))
        others = backend.nest.flatten([*sums, *recurrent, self._of_metrics()])
        return self.local() | {identity_of(each) for each in others if is_variable(each)}

    def trainable(self) -> dict[str, Any]:
        """What an optimizer may be built for: weights by place, and other variables by path."""
        weights = {str(place): each for place, each in enumerate(so_far(self.model))}
        return weights | dict(self._held(lambda value: isinstance(value, backend.plain_variables)))

    def builds(self) -> Builds:
        variables = self.trainable()
        found = {
            path: optimizer_internals.places_built_for(each, variables)
            for path, each in self.optimizers.items()
        }
        return {path: places for path, places in found.items() if places}

    def build_like(self, builds: Builds) -> None:
        """Makes the slots that another rank, or a backup, has."""
        variables = self.trainable()
        for path, optimizer in self.optimizers.items():
            places = builds.get(path, [])
            if places and variables.keys() >= set(places):
                optimizer_state.build(optimizer, [variables[place] for place in places])

    def derive_constants(self, has_new_settings: bool = False) -> None:
        """Recomputes the constants after the weights were assigned. A v1 graph needs none of it."""
        if backend.is_eager() and (constants.derive(self.layers) or has_new_settings):
            constants.retrace(self.model)

    def agree_on_building(self) -> tuple[bool, bool]:
        """Whether every rank has built the model, and whether all have built the same part.

        A rank that loaded its model has it built, while the others may not.
        """
        shapes = _hash_of_shapes(_without(self.own(), self.listed()))
        is_built_here = all(each.built for each in self.layers)
        flags = [int(is_built_here), int(bool(so_far(self.model))), shapes, -shapes]
        is_built, has_some, least, most = collectives.push_pull(flags, "model built", Min)
        return bool(is_built), bool(has_some and least == -most)

    def broadcast(
        self,
        root_rank: int,
        dialect: Dialect,
        builds: bool = True,
        kept: Callable[[Self], set[object]] = own,
    ) -> None:
        """Gives all ranks the root's state. With `builds` it first builds the optimizer.

        All but what is `kept` is overwritten; by default that is whatever is a rank's own.
        """
        with dialect.errors():
            groups, has_settings = self._agree(root_rank, builds)
        variables = [*self.listed(), *(each for group in groups for each in group)]
        shared = _without(kept(self), variables)
        if not backend.is_eager():
            shared = list(filter(is_variable, shared))
        name = backend.exchange_name("initial state", everyone)
        updates = backend.overwrite(dialect, shared, root_rank, name, everyone)[1]
        weight_check.note_broadcast(shared, everyone, updates)
        backend.run_now(updates)
        is_changed = any(map(layer_internals.is_table, shared))
        if has_settings:
            with dialect.errors():
                own = self._settings() if _job.current().index == root_rank else None
                for place, settings in objects.broadcast_object(own, root_rank, "settings").items():
                    if place < len(self.layers):
                        is_changed |= constants.adopt(self.layers[place], settings)
        self.derive_constants(is_changed)

    def _agree(self, root_rank: int, builds: bool) -> tuple[list[list[Any]], bool]:
        """Returns the unlisted variables that all ranks have, and whether the root has settings."""
        optimizer, is_root = self.optimizer, _job.current().index == root_rank
        # A rank that restored a backup has its slots already; the others need theirs to match.
        # Otherwise a custom step may yet build it for other variables, on every rank alike.
        wants = optimizer is not None and (
            optimizer_state.is_built(optimizer) or is_stock(getattr(self.model, "train_step", None))
        )
        builds = bool(collectives.push_pull(int(wants and builds), "model built", Max))

        def build_own() -> None:
            if builds and optimizer is not None and not optimizer_state.is_built(optimizer):
                optimizer_state.build(optimizer, self.model.trainable_variables)

        plan: Any = None
        if is_root:
            build_own()
            plan = self.builds(), self._checksums(self.unlisted()), bool(self._settings())
        roots_builds, roots_groups, has_settings = objects.broadcast_json(
            plan, root_rank, "model's plan"
        )
        self.build_like(roots_builds)
        build_own()
        groups = self.unlisted()
        own = self._checksums(groups)
        flags = np.array([own.get(path) == each for path, each in roots_groups.items()], np.uint8)
        agreed = collectives.push_pull(flags, "model built", Min)
        return [groups[p] for p, ok in zip(roots_groups, agreed, strict=True) if ok], has_settings

    def _checksums(self, groups: dict[str, list[Any]]) -> dict[str, int]:
        own = self.own()
        return {path: _hash_of_shapes(_without(own, g)) for path, g in groups.items()}

    def _settings(self) -> dict[int, constants.Settings]:
        layers = self.layers if backend.is_eager() else []
        return {n: found for n, each in enumerate(layers) if (found := constants.settings_of(each))}

    def _held(self, is_wanted: Any) -> list[tuple[str, Any]]:
        return [
            (f"{place}/{path}", value)
            for place, layer in enumerate(self.layers)
            for path, value in held_by(layer, is_wanted)
        ]

    def _of_metrics(self) -> list[Any]:
        """The variables of metrics that layers hold, which tf_keras counts among the weights."""
        kinds = tuple(package.metrics.Metric for package in packages())
        metrics = self._held(lambda value: isinstance(value, kinds))
        return [variable for _, metric in metrics for variable in metric.variables]


def _without(identities: set[object], variables: Sequence[Any]) -> list[Any]:
    return [each for each in variables if identity_of(each) not in identities]


def _variables_in(optimizer: Any) -> list[Any]:
    """The variables in an optimizer's attributes, also unlisted ones such as a counter."""
    trained = set(map(identity_of, optimizer_internals.trained_by(optimizer)))
    found = (value for _, value in held_by(optimizer, lambda v: is_variable(v) or is_optimizer(v)))
    return [each for each in found if is_variable(each) and identity_of(each) not in trained]


def _is_generator(value: Any) -> bool:
    return isinstance(value, (keras3.SeedGenerator, *backend.generators))


def _is_recurrent(layer: Any) -> bool:
    return any(isinstance(layer, package.layers.RNN) for package in packages())


def _hash_of_shapes(variables: Sequence[Any]) -> int:
    listed = (backing(each) for each in variables if is_variable(each))
    return hash_of([f"{backend.dtype_of(each)}{each.shape}" for each in listed])
