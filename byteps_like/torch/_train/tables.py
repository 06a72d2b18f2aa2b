"""Look-ups in a table under autograd, and the pushes that go with an optimizer's steps."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from byteps_like._training import lookups as _lookups
from byteps_like._training.lookups import Lookups
from byteps_like.tables import Table
from byteps_like.torch._ops.tensors import Tensor
from byteps_like.torch._ops.torch_internals import backward_id, untraced
from byteps_like.torch._train.backend import notes_of

Closure = Callable[[], Any]

_REMEDY = (
    "Give the layer's parameter to a DistributedOptimizer, or to a plain optimizer that you pass "
    "to byteps_like.torch.push_tables_with"
)

_has_tables = False  # until then a step need not look through its parameters


def on_host(tensor: Tensor) -> NDArray[Any]:
    own = tensor.detach().cpu()
    return np.asarray(own.float() if own.is_floating_point() else own)


class LookUp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, ids: Tensor, lookups: Lookups, padding: Any) -> Tensor:
        ctx.given = on_host(ids).copy(), lookups, padding
        return torch.from_numpy(lookups.pull(ctx.given[0], padding)).to(anchor)

    @staticmethod
    @torch.autograd.function.once_differentiable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
        ids, lookups, padding = ctx.given
        mark = lookups.leave(ids, on_host(gradient).copy(), padding)
        return torch.from_numpy(mark).to(gradient), None, None, None


class ModuleLookups(Lookups):
    """Follows `.grad`: the rows' gradients add up, and are cleared, when the anchor's are."""

    def __init__(self, table: Table, anchor: Tensor) -> None:
        global _has_tables
        super().__init__(table, _REMEDY)
        self._anchor, self._hook = notes_of(anchor).variable, None
        self._pass, self._accumulated, _has_tables = -1, 0, True

    def leave(self, ids: Any, rows: Any, padding: int | None, weights: Any = None) -> Any:
        """Only a pass's first look-up marks the anchor, whose type may have few digits."""
        is_first = self._pass != (number := backward_id())
        if is_first:
            self._pass = number
            self.drop_unaccumulated()
        return super().leave(ids, rows, padding, (1, 0.5) if is_first else (0, 0))

    def drop_unaccumulated(self) -> None:
        """Such as those of `torch.autograd.grad`, and those before a `zero_grad`."""
        gradient = self._anchor().grad
        self.keep_only(0, 0 if gradient is None or not gradient.any() else self._accumulated)
        self._accumulated = len(self)

    def follow(self, anchor: Any) -> None:
        if self._hook is None and anchor.requires_grad:
            self._hook = anchor.register_post_accumulate_grad_hook(self._note_accumulation)

    def _note_accumulation(self, _: Tensor) -> None:
        self._accumulated = len(self)


def lookups_of(anchor: Tensor, table: Table) -> Lookups:
    notes = notes_of(anchor)
    if notes.lookups is None or notes.lookups.table is not table:
        notes.lookups = ModuleLookups(table, anchor)
    lookups: ModuleLookups = notes.lookups
    lookups.follow(anchor)
    return lookups


def anchors_of(optimizer: Any) -> dict[Tensor, ModuleLookups]:
    if not _has_tables:
        return {}
    held = (each for group in optimizer.param_groups for each in group["params"])
    anchors = (each for each in held if each.shape == _lookups.ANCHOR_SHAPE)
    return {each: own for each in anchors if (own := notes_of(each).lookups) is not None}


class Step:
    """The push that goes with one step of an optimizer."""

    def __init__(self, optimizer: Any, are_reduced: bool) -> None:
        self._optimizer, self._are_reduced = optimizer, are_reduced
        self._anchors = anchors_of(optimizer)
        self._gradients: list[NDArray[np.floating] | None] = []
        for each in self._anchors.values():
            each.is_claimed = True

    def before(self, closure: Closure | None) -> Closure | None:
        """Reads the anchors' gradients before the optimizer can change them."""
        if closure is None or not self._anchors:
            self._read()
            return closure

        def evaluate() -> Any:
            loss = closure()
            self._read()
            return loss

        return evaluate

    @untraced
    def after(self) -> None:
        layers = list(self._anchors.values())
        for anchor in self._anchors:
            anchor.data.zero_()  # so that a penalty on all parameters adds nothing to its gradient
        # A fused optimizer is called even in a step that it is to skip.
        if layers and bool(getattr(self._optimizer, "found_inf", None)):
            for each in layers:
                each.take()
        elif layers:
            _lookups.push(layers, self._gradients, self._are_reduced)

    @untraced
    def _read(self) -> None:
        scale = getattr(self._optimizer, "grad_scale", None) if self._anchors else None
        self._gradients = []
        for anchor, lookups in self._anchors.items():
            lookups.drop_unaccumulated()
            own = None if anchor.grad is None else on_host(anchor.grad)
            self._gradients.append(
                own if own is None else own / float(1 if scale is None else scale)
            )
