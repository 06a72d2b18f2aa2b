"""Sees each use of some parameters, by giving them a subclass for a while."""

import copy
import functools
import sys
from collections.abc import Iterable
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any, Protocol

import torch

from byteps_like.torch._ops.tensors import Tensor, map_tensors
from byteps_like.torch._ops.torch_internals import as_ordinary_parameters, without_subclasses

_PROPERTIES = "shape", "dtype", "device", "layout", "ndim", "requires_grad", "is_leaf", "is_sparse"
# What can be asked of a parameter without its value.
_HARMLESS = {
    *(getattr(Tensor, name).__get__ for name in (*_PROPERTIES, "is_cuda", "is_cpu", "grad_fn")),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point, Tensor.is_complex),
}
_OF_GRADIENT = Tensor.grad.__get__, Tensor.grad.__set__


class Observer(Protocol):
    def on_use(self, parameter: Tensor) -> None: ...

    def on_use_of_gradient(self, caller: FrameType, parameter: Tensor, *assigned: Any) -> None: ...

    def finish(self) -> None:
        """Releases every parameter."""


class _Watched(torch.nn.Parameter):
    _observer: Observer

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _OF_GRADIENT:
            if (observer := vars(args[0]).get("_observer")) is not None:
                observer.on_use_of_gradient(sys._getframe(1), *args)
        elif function not in _HARMLESS:
            for each in _watched_among(args, kwargs):
                # It may have been released with an earlier one, or by another thread.
                if (observer := vars(each).get("_observer")) is not None:
                    observer.on_use(each)
            if not _watched_among(args, kwargs):
                return function(*args, **(kwargs or {}))  # other subclasses get their turn
        with without_subclasses():
            return function(*args, **(kwargs or {}))

    def __deepcopy__(self, memo: Any) -> Any:
        self._observer.finish()
        return copy.deepcopy(self, memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        self._observer.finish()
        return self.__reduce_ex__(protocol)


class Watch:
    """The parameters whose uses one observer sees."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self.parameters: dict[Tensor, Tensor | None] = {}  # with the values of the hidden ones

    def add(self, parameters: Iterable[Tensor], hides: bool = False) -> None:
        """With `hides`, a use that is not seen reads NaN, which unlike an old value shows."""
        for each in parameters:
            self.parameters[each] = each.data if hides else None
            if hides:
                each.data = _nan(each.dtype, each.device).expand(each.shape)
            each._observer, each.__class__ = self._observer, _Watched

    def unseen(self) -> AbstractContextManager[None]:
        """A scope in which this thread's uses are not seen. Those of other threads still are."""
        return as_ordinary_parameters(_Watched)

    def reveal(self, parameters: Iterable[Tensor]) -> None:
        """Gives hidden parameters their values back."""
        with without_subclasses():
            for each in parameters:
                if (values := self.parameters.get(each)) is not None:
                    each.data, self.parameters[each] = values, None

    def release(self, parameters: Iterable[Tensor]) -> None:
        self.reveal(watched := [each for each in parameters if each in self.parameters])
        for each in watched:
            each.__class__ = torch.nn.Parameter
            vars(each).pop("_observer", None)
            self.parameters.pop(each, None)


@functools.cache
def _nan(dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.full((), torch.nan, dtype=dtype, device=device)


def _watched_among(*values: Any) -> list[Any]:
    found: list[Any] = []
    map_tensors(found.append, values, _Watched)
    return found
