"""Trains float32 copies of a float16 model's parameters."""

from typing import Any

from byteps_like.torch._ops.tensors import Tensor
from byteps_like.torch._train.backend import BACKEND
from byteps_like.torch._train.methods import Closure, Synchronous, Update
from byteps_like.torch._train.reducer import Options


class HalfPrecision(Synchronous):
    def __init__(
        self,
        optimizer: Any,
        options: Options,
        passes: int,
        pairs: list[tuple[Tensor, Tensor]],
        loss_scale: float,
    ) -> None:
        """Each pair is a parameter of the model, and the optimizer's copy of it."""
        self._halves, self._loss_scale = {copy: own for own, copy in pairs}, loss_scale
        super().__init__(optimizer, options, passes)

    def reduced_parameters(self) -> dict[str, Tensor]:
        named = super().reduced_parameters()
        return {name: self._halves.get(each, each) for name, each in named.items()}

    def step(self, update: Update, closure: Closure | None) -> Any:
        loss = None if closure is None else closure()
        super().step(lambda _: self._update_copies(update), None)
        return loss

    def before_zero_grad(self) -> None:
        super().before_zero_grad()
        for own in self._halves.values():
            own.grad = None

    def _update_copies(self, update: Update) -> None:
        for copy, own in self._halves.items():
            copy.grad = None if own.grad is None else own.grad.to(copy.dtype) / self._loss_scale
        update(None)
        for copy, own in self._halves.items():
            BACKEND.assign(own, copy.detach())
            own.grad = None
