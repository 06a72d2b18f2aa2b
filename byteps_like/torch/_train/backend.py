"""PyTorch, as the shared training code sees it. Everything runs at once, in the program's order."""

import contextlib
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from byteps_like._core.operations import AVERAGE
from byteps_like._core.process_sets import ProcessSet, id_of
from byteps_like._native import Collective, Request
from byteps_like._training.notes import Notes
from byteps_like.torch._ops import calls, exchange, plans
from byteps_like.torch._ops.calls import Call
from byteps_like.torch._ops.dialect import BYTEPS
from byteps_like.torch._ops.tensors import Tensor
from byteps_like.torch._ops.waiting import wait
from byteps_like.torch._train.broadcasts import overwrite

# Not on the parameters themselves, whose attributes are saved and copied with them.
_notes = WeakTensorKeyDictionary()


def notes_of(parameter: Tensor) -> Notes:
    notes: Notes | None = _notes.get(parameter)
    if notes is None:
        notes = _notes[parameter] = Notes(weakref.ref(parameter), "")
    return notes


def reduced(
    values: Sequence[Tensor], name: str, process_set: ProcessSet, op: int = AVERAGE, **how: Any
) -> list[Tensor]:
    """By default the ranks' means, in new tensors."""
    planner = calls.reducing(Collective.ALLREDUCE, op, **how)
    return list(Call(BYTEPS, "allreduce", name, process_set, planner, True).run(values))


class TorchBackend:
    notes_of = staticmethod(notes_of)

    def read(self, variable: Tensor) -> Tensor:
        return variable.detach()

    def copy(self, variable: Tensor) -> Tensor:
        return variable.detach().clone()

    def assign(self, variable: Tensor, value: Tensor) -> None:
        with torch.no_grad():
            variable.copy_(value)

    def constrained(self, variable: Tensor, value: Tensor) -> Tensor:
        return value

    def broadcast(self, variables: Sequence[Tensor]) -> list[Any]:
        overwrite(BYTEPS, "weights", dict(enumerate(variables)), 0)
        return []

    def exchange(
        self,
        collective: Collective,
        process_set: ProcessSet,
        detail: str,
        values: dict[str, tuple[Tensor, Tensor]],
    ) -> list[Tensor]:
        """Ranks may be at different steps, so a GPU's tensors are staged without a header."""
        request = Request(collective, process_set=id_of(process_set), detail=detail)
        handles = [
            exchange.begin_on_host(name, plans.copy(request, value.cpu()))
            for name, (_, value) in values.items()
        ]
        pairs = zip(handles, values.values(), strict=True)
        return [wait(handle).to(value.device) for handle, (_, value) in pairs]

    def after(self, effects: Any) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()

    def when(self, condition: Any, action: Callable[[], Sequence[Any]]) -> None:
        if condition:
            action()

    def followed_by(self, result: Any, effects: Sequence[Any]) -> Any:
        return result


BACKEND = TorchBackend()
