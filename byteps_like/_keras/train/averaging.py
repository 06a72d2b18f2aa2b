"""The methods in which ranks step on their own gradients, and exchange weights."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from byteps_like._core.arrays import summary
from byteps_like._core.process_sets import global_process_set as everyone
from byteps_like._keras import keras3, optimizer_state
from byteps_like._keras.backend import OwnState, backend
from byteps_like._keras.names import Name
from byteps_like._keras.train.methods import Method, Step
from byteps_like._keras.train.pipeline import Pipeline
from byteps_like._keras.variables import Serials, assign, backing, identity_of, label_of
from byteps_like._keras.versions import is_session_optimizer
from byteps_like._native import Collective, Request
from byteps_like._training.backend import Tensor
from byteps_like._training.local_sgd import Periods

_published = Serials("published")
_START = "starts/"  # in a backup, before a variable's key


class _Averaging(Method):
    keeps_gradients, reduces_early = True, False


class Mixing(_Averaging):
    def __init__(self, pipeline: Pipeline, alpha: float) -> None:
        super().__init__(pipeline)
        self._alpha = alpha

    def update(self, step: Step) -> Any:
        with backend.after(self._mix(step, step.trained)):
            return step.apply()

    def _mix(self, step: Step, variables: Sequence[Any]) -> list[Any]:
        chosen = set(map(identity_of, variables))
        own = [backend.read(each) if identity_of(each) in chosen else None for each in step.known]
        means = self.pipeline.reduce(own, step.known)
        with backend.after(step.gradients):  # they are of the weights as they were
            return [
                assign(variable, (1 - self._alpha) * value + self._alpha * mean)
                for variable, value, mean in zip(step.known, own, means, strict=True)
                if value is not None
            ]


class Switching(Mixing):
    def __init__(self, pipeline: Pipeline, alpha: float, change_step: int) -> None:
        super().__init__(pipeline, alpha)
        self._change_step = change_step

    def reduce(self, gradients: Sequence[Tensor], variables: Sequence[Any]) -> list[Tensor]:
        places = [place for place, gradient in enumerate(gradients) if gradient is not None]

        def keep() -> list[Tensor]:
            # Of the same kind as the other branch's, which XLA makes dense.
            own, is_sparse = (gradients[i] for i in places), self.pipeline.reduction.keeps_sparse
            return [each if is_sparse(each) else backend.as_tensor(each) for each in own]

        def share() -> list[Tensor]:
            means = self.pipeline.reduce(gradients, variables)
            return [means[place] for place in places]

        chosen = backend.cond(self.clock.read() < self._change_step, keep, share)
        by_place = dict(zip(places, backend.nest.flatten(chosen), strict=True))
        return [by_place.get(place) for place in range(len(gradients))]

    def update(self, step: Step) -> Any:
        count = self.clock.read()
        mixed = backend.when(count < self._change_step, lambda: self._mix(step, step.known))
        with backend.after(mixed):
            result = step.apply()
        state = [*step.known, *optimizer_state.state_of(step.optimizer, [])]
        with backend.after(result):
            is_last = backend.math.equal(count + 1, self._change_step)
            switch = backend.when(is_last, lambda: backend.broadcast(state))
        return backend.followed_by(result, [switch])


class Periodic(_Averaging):
    shares_overwrites = False

    def __init__(self, pipeline: Pipeline, period: int, outer: Any) -> None:
        super().__init__(pipeline)
        self._outer, self.has_memory = outer, outer is not None
        self._periods = Periods(backend, period, pipeline.reduce, None if outer is None else self)
        self._starts: dict[object, OwnState] = {}
        self._has_begun: OwnState | None = None

    def update(self, step: Step) -> Any:
        return self._periods.update(self.clock.read(), step.known, step.gradients, step.apply)

    def finish(self, variables: Sequence[Any]) -> list[Any]:
        return self._periods.finish(self.clock.read(), variables)

    def state(self, variables: Mapping[str, Any]) -> dict[str, Any]:
        """The starts, in the order for which the outer optimizer is built, and its variables."""
        keys = {identity_of(each): key for key, each in variables.items()}
        if self._has_begun is None or not keys.keys() >= self._starts.keys():
            return {}
        outer = optimizer_state.state_of(self._outer, [variables[keys[e]] for e in self._starts])
        return {
            "has_begun": self._has_begun.variable,
            **{_START + keys[each]: start.variable for each, start in self._starts.items()},
            **{f"outer/{place}": each for place, each in enumerate(outer)},
        }

    def make_state(self, dtypes: Mapping[str, str], variables: Mapping[str, Any]) -> None:
        keys = [name.removeprefix(_START) for name in dtypes if name.startswith(_START)]
        if self._outer is not None and keys and variables.keys() >= set(keys):
            self.starts(known := [variables[key] for key in keys])
            if is_session_optimizer(self._outer):
                backend.older_optimizers.make_slots(self._outer, list(map(backing, known)))

    def all_state(self, variables: Sequence[Any]) -> list[Any]:
        if self._outer is None:
            return []
        starts, has_begun = self.starts(variables)
        return [*(each.variable for each in [*starts, has_begun]), *self._outer.variables]

    def starts(self, variables: Sequence[Any]) -> tuple[list[Any], OwnState]:
        for each in variables:
            if identity_of(each) not in self._starts:
                self._starts[identity_of(each)] = backend.new_state(
                    each.shape, backend.dtype_of(each)
                )
        if not is_session_optimizer(self._outer):
            with backend.outside_graphs():
                optimizer_state.build(self._outer, variables)
        self._has_begun = self._has_begun or backend.new_state((), "bool")
        return [self._starts[identity_of(each)] for each in variables], self._has_begun

    def apply(self, gradients: Sequence[Tensor], variables: Sequence[Any]) -> list[Any]:
        if is_session_optimizer(self._outer):
            variables = list(map(backing, variables))
        result = self._outer.apply_gradients(list(zip(gradients, variables, strict=True)))
        return [] if isinstance(result, keras3.Variable | None) else [result]


class Pairing(_Averaging):
    keeps_pace = shares_overwrites = False

    def __init__(self, pipeline: Pipeline, fuses: bool, name: str | None) -> None:
        super().__init__(pipeline)
        self._fuses, self._name = fuses, name
        self._has_met = backend.new_state((), "bool")

    def all_state(self, variables: Sequence[Any]) -> list[Any]:
        return [self._has_met.variable]

    def any_rank(self, condition: Tensor) -> Tensor:
        """Asks the other ranks only in the first step, the one step that they take together."""
        return backend.cond(
            self._has_met.read(), lambda: condition, lambda: self.pipeline.any_rank(condition)
        )

    def update(self, step: Step) -> Any:
        if not step.known:
            return step.apply()
        is_first = backend.math.logical_not(self._has_met.read())
        with backend.after(backend.when(is_first, lambda: self._meet(step.known))):
            theirs = self._exchange(Collective.FETCH, step.known)
        trained = set(map(identity_of, step.trained))
        with backend.after(step.gradients):
            mixed = [
                assign(variable, (backend.read(variable) + value) / 2)
                for variable, value in zip(step.known, theirs, strict=True)
                if identity_of(variable) in trained
            ]
        with backend.after(mixed):
            result = step.apply()
        with backend.after(result):
            shown = self._exchange(Collective.PUBLISH, step.known)
        with backend.after(shown):
            return backend.followed_by(result, [self._has_met.write(backend.as_tensor(True))])

    def _meet(self, variables: Sequence[Any]) -> list[Tensor]:
        """Publishes the weights, and waits for all in a barrier that also compares the models."""
        names = [name for name, _ in self._buckets(variables)]
        shapes = [f"{backend.dtype_of(each)}{list(each.shape)}" for each in variables]
        detail = f"to average the weights {summary(shapes)}, as {summary(names)}"
        name = backend.exchange_name(None, everyone, eager="first step")
        with backend.after(self._exchange(Collective.PUBLISH, variables)):
            request = Request(Collective.ALLREDUCE, detail=detail)
            return backend.exchange_list(request, name, [backend.math.zeros([0])], [""])

    def _buckets(self, variables: Sequence[Any]) -> list[tuple[str, list[int]]]:
        """Names, and the places of the variables that travel under each."""
        groups: dict[object, list[int]] = {}
        for place, each in enumerate(variables):
            groups.setdefault(backend.dtype_of(each) if self._fuses else place, []).append(place)
        prefix = self._name or "model"
        return [(f"{prefix} {_published.of(variables[g[0]])}", g) for g in groups.values()]

    def _exchange(self, collective: Collective, variables: Sequence[Any]) -> list[Tensor]:
        names, groups = zip(*self._buckets(variables), strict=True)
        vectors = [_joined([variables[place] for place in group]) for group in groups]
        labels = [label_of(variables[group[0]]) for group in groups]
        vectors = backend.exchange_list(
            Request(collective), Name("", members=names), vectors, labels
        )
        if collective is Collective.PUBLISH:
            return vectors
        values: dict[int, Tensor] = {}
        for vector, group in zip(vectors, groups, strict=True):
            parts = _cut(vector, [variables[place] for place in group])
            values.update(zip(group, parts, strict=True))
        return [values[place] for place in range(len(variables))]


def _joined(variables: Sequence[Any]) -> Tensor:
    flat = [backend.math.reshape(backend.read(each), [-1]) for each in variables]
    return backend.math.concatenate(flat, 0)


def _cut(vector: Tensor, variables: Sequence[Any]) -> list[Tensor]:
    edges = itertools.accumulate((math.prod(each.shape) for each in variables), initial=0)
    pairs = zip(itertools.pairwise(edges), variables, strict=True)
    return [backend.math.reshape(vector[start:end], each.shape) for (start, end), each in pairs]
