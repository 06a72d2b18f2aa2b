"""The methods in which each rank steps on its own gradients, and the ranks exchange weights."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from byteps_like._core.operations import ADASUM
from byteps_like._training.backend import State
from byteps_like._training.local_sgd import Periods
from byteps_like._training.server_weights import ServerWeights, refuse_compression
from byteps_like.errors import UsageError
from byteps_like.torch._ops.tensors import Tensor
from byteps_like.torch._train import weight_check
from byteps_like.torch._train.backend import BACKEND, reduced
from byteps_like.torch._train.methods import Closure, Method, Update
from byteps_like.torch._train.reducer import Options
from byteps_like.torch._train.trackers import disown

_wrapped = itertools.count(1)


class _OfWeights(Method):
    keeps_ranks_equal = False

    def __init__(self, optimizer: Any, options: Options) -> None:
        super().__init__(optimizer, options)
        self.on_new_parameters()

    def on_new_parameters(self) -> None:
        named = self.optimizer.named_parameters()
        weight_check.watch(named, self.options.process_set if self.keeps_ranks_equal else None)
        for parameter in named.values():
            disown(parameter)

    def skip_synchronize(self, skips: bool) -> None:
        if skips:
            raise AssertionError(
                "skip_synchronize() is not supported here: the step is the exchange"
            )


class Asynchronous(_OfWeights):
    def __init__(self, optimizer: Any, options: Options, name: str) -> None:
        refuse_compression(options.compression)
        super().__init__(optimizer, options)
        self._identity = name, next(_wrapped)

    def step(self, update: Update, closure: Closure | None) -> Any:
        with self.options.dialect.errors():
            return self._weights().update(lambda: update(closure))

    def finish(self) -> None:
        with self.options.dialect.errors():
            self._weights().settle()

    def pull(self) -> None:
        with self.options.dialect.errors():
            self._weights().pull(lambda value: value.new_zeros(value.shape))

    def _weights(self) -> ServerWeights:
        return ServerWeights(BACKEND, self.trained(), self.options.process_set, *self._identity)


class Adasum(_OfWeights):
    """Merges the changes that the ranks' own steps have made."""

    keeps_ranks_equal = True

    def step(self, update: Update, closure: Closure | None) -> Any:
        if not self.options.communicates():
            return update(closure)
        options, parameters = self.options, self.trained()
        starts = list(map(BACKEND.copy, parameters))
        result = update(closure)
        changes = [each.detach() - start for each, start in zip(parameters, starts, strict=True)]
        with options.dialect.errors():
            merged = reduced(
                changes, "changes", options.process_set, ADASUM, compression=options.compression
            )
        for parameter, start, change in zip(parameters, starts, merged, strict=True):
            BACKEND.assign(parameter, start + change)
        return result


class _Cell:
    def __init__(self, value: Any) -> None:
        self.value = value

    def read(self) -> Any:
        return self.value

    def write(self, value: Any) -> None:
        self.value = np.bool_(value) if isinstance(value, bool) else value


class Periodic(_OfWeights):
    def __init__(self, optimizer: Any, options: Options, period: int, outer: Any) -> None:
        super().__init__(optimizer, options)
        self._outer, self._count = outer, 0
        self._periods = Periods(BACKEND, period, self._mean, None if outer is None else self)
        self._starts: list[_Cell] = []
        self._has_begun = _Cell(np.False_)
        if outer is not None:
            held = {each for group in outer.param_groups for each in group["params"]}
            if not held.issuperset(self.trained()):
                raise UsageError("outer_optimizer must have all the parameters of the optimizer")

    def step(self, update: Update, closure: Closure | None) -> Any:
        result = self._periods.update(self._count, self._shared(), [], lambda: update(closure))
        self._count += 1
        return result

    def finish(self) -> None:
        self._periods.finish(self._count, self._shared())

    def state_dict(self) -> dict[str, Any]:
        outer = None if self._outer is None else self._outer.state_dict()
        starts = [each.value for each in self._starts]
        return {"count": self._count, "starts": starts, "outer": outer}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._count = state["count"]
        pairs = zip(state["starts"], self._shared(), strict=False)
        self._starts = [_Cell(start.to(each.device, copy=True)) for start, each in pairs]
        self._has_begun.write(bool(self._starts))
        if self._outer is not None and state["outer"] is not None:
            self._outer.load_state_dict(state["outer"])

    def starts(self, variables: Sequence[Tensor]) -> tuple[list[State], State]:
        self._starts += [_Cell(BACKEND.copy(each)) for each in variables[len(self._starts) :]]
        return list(self._starts), self._has_begun

    def apply(self, gradients: Sequence[Tensor], variables: Sequence[Tensor]) -> list[Any]:
        kept = [each.grad for each in variables]
        try:
            for parameter, gradient in zip(variables, gradients, strict=True):
                parameter.grad = gradient if parameter.requires_grad else None
            self._outer.step()
        finally:
            for parameter, gradient in zip(variables, kept, strict=True):
                parameter.grad = gradient
        return []

    def _shared(self) -> list[Tensor]:
        """Frozen ones too, since a parameter may be frozen in the middle of a period."""
        listed = self.optimizer.named_parameters().values()
        return [each for each in listed if each.is_floating_point() or each.is_complex()]

    def _mean(self, values: Sequence[Tensor], _: Sequence[Tensor]) -> list[Tensor]:
        return reduced(values, "weights", self.options.process_set)
