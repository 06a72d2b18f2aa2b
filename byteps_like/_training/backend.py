"""What the shared training code needs of a framework."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from byteps_like._core.process_sets import ProcessSet
from byteps_like._native import Collective
from byteps_like._training.notes import Notes

Variable = Any
Tensor = Any


class Backend(Protocol):
    """Code that is written against this either runs at once, or builds a graph.

    So it branches with `when`, orders its effects with `after`, and returns what each effect gives.
    """

    def notes_of(self, variable: Variable) -> Notes: ...

    def read(self, variable: Variable) -> Tensor:
        """The value, for use before the variable next changes."""

    def copy(self, variable: Variable) -> Tensor:
        """The value, to keep."""

    def assign(self, variable: Variable, value: Tensor) -> Any: ...

    def constrained(self, variable: Variable, value: Tensor) -> Tensor:
        """The nearest value that the variable may take."""

    def broadcast(self, variables: Sequence[Variable]) -> list[Any]:
        """Gives every rank the values of rank 0."""

    def exchange(
        self,
        collective: Collective,
        process_set: ProcessSet,
        detail: str,
        values: dict[str, tuple[Variable, Tensor]],
    ) -> list[Tensor]:
        """Makes an exchange under each name, and returns new tensors."""

    def after(self, effects: Any) -> AbstractContextManager[Any]:
        """A scope whose work follows these effects."""

    def when(self, condition: Tensor, action: Callable[[], Sequence[Any]]) -> Any:
        """The effects of `action`, if the condition holds."""

    def followed_by(self, result: Any, effects: Sequence[Any]) -> Any:
        """An optimizer's result, which is not done until these effects are."""


class State(Protocol):
    """A value that a wrapper keeps from one update to the next."""

    def read(self) -> Tensor: ...

    def write(self, value: Tensor) -> Any: ...
