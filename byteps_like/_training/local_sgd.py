"""Local SGD and DiLoCo: ranks step alone, and merge their weights at the end of each period."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from byteps_like._training.backend import Backend, State, Tensor, Variable


class Outer(Protocol):
    """DiLoCo's outer optimizer, and the weights with which the period began."""

    def starts(self, variables: Sequence[Variable]) -> tuple[list[State], State]:
        """Each variable's start, and a boolean that says whether the first period has begun."""

    def apply(self, gradients: Sequence[Tensor], variables: Sequence[Variable]) -> list[Any]: ...


@dataclass(frozen=True)
class Periods:
    backend: Backend
    period: int
    mean: Callable[[Sequence[Tensor], Sequence[Variable]], list[Tensor]]  # over the ranks
    outer: Outer | None

    def update(
        self, count: Tensor, variables: Sequence[Variable], gradients: Any, apply: Callable[[], Any]
    ) -> Any:
        """Returns `apply()`, which is the update that follows `count` earlier ones."""
        backend, phase = self.backend, count % self.period
        with backend.after([phase, *self._begin(phase, variables, gradients)]):
            result = apply()
        with backend.after(result):
            merge = backend.when(phase >= self.period - 1, lambda: self._merge(variables))
        return backend.followed_by(result, [merge])

    def finish(self, count: Tensor, variables: Sequence[Variable]) -> list[Any]:
        """Ends an unfinished period with a plain mean, from which training could go on."""
        return [self.backend.when(count % self.period > 0, lambda: self._average(variables))]

    def _begin(self, phase: Tensor, variables: Sequence[Variable], gradients: Any) -> list[Any]:
        if self.outer is None:
            return []
        backend, (starts, has_begun) = self.backend, self.outer.starts(variables)
        is_first = ~has_begun.read()

        def remember() -> list[Any]:
            pairs = zip(starts, variables, strict=True)
            return [start.write(backend.copy(variable)) for start, variable in pairs]

        # Ranks that began from different weights would never come together.
        with backend.after(gradients):
            aligned = backend.when(is_first, lambda: backend.broadcast(variables))
        with backend.after(aligned):
            remembered = backend.when(is_first | (phase < 1), remember)
        with backend.after(remembered):
            return [has_begun.write(True)]

    def _average(self, variables: Sequence[Variable]) -> list[Any]:
        means = self.mean(list(map(self.backend.read, variables)), variables)
        return list(map(self.backend.assign, variables, means))

    def _merge(self, variables: Sequence[Variable]) -> list[Any]:
        if self.outer is None:
            return self._average(variables)
        backend = self.backend
        starts = [each.read() for each in self.outer.starts(variables)[0]]
        own = [start - backend.read(each) for start, each in zip(starts, variables, strict=True)]
        gradients = self.mean(own, variables)
        with backend.after(gradients):
            rewound = list(map(backend.assign, variables, starts))
        with backend.after(rewound):
            return self.outer.apply(gradients, variables)
