"""One parameter's gradient, on its way from autograd through the exchange and back."""

import weakref
from typing import Any, Protocol, cast

import torch
from torch.utils.hooks import unserializable_hook
from torch.utils.weak import WeakTensorKeyDictionary

from byteps_like._core.handles import Handle
from byteps_like.torch._ops.tensors import Tensor
from byteps_like.torch._ops.torch_internals import is_last_hook, untraced, version_of
from byteps_like.torch._ops.waiting import wait

# Attributes of a gradient.
_PLACEHOLDER = "_byteps_like_placeholder"
_SUM = "_byteps_like_sum"  # its version when it was a sum, and the number of ranks in that

_trackers = WeakTensorKeyDictionary()  # weakly: a parameter's hooks own its tracker


class Owner(Protocol):
    def before_gradient(self, tracker: "Tracker") -> None: ...

    def after_gradient(self, tracker: "Tracker") -> None: ...


class Tracker:
    """Several wrappers may have the parameter. The one that used it last is the tracker's `owner`.

    It refers to the parameter weakly, since Python cannot collect a cycle through autograd's hooks.
    """

    def __init__(self, parameter: Tensor, owner: Owner) -> None:
        self.parameter = cast(Any, weakref.ref(parameter))
        self.owner: Owner | None = owner
        self.names: dict[int | None, str] = {}  # of its exchanges, by process set
        self.failures = 0  # of votes in this job, after which its name has unmatched exchanges
        self.passes = 0  # that have added to the gradient since it was last used or cleared
        self.is_counted = False  # in the pass that is under way
        self.is_reduced = False
        self.handles: list[Handle[Tensor]] = []  # a nested pass may add a second one
        self.sent_as = 0  # the latest one's place among the step's exchanges
        self.sparse_dims = 0  # of what was sent; 0 if that was dense
        self._sent: Tensor | None = None  # the gradient, while the engine may write to it
        self._version = -1  # of the gradient, as the last pass or exchange left it
        self._corrected: tuple[Tensor, Tensor] | None = None
        was_trainable = parameter.requires_grad
        parameter.requires_grad_(True)  # only then does it take hooks, which then stay
        parameter.register_hook(unserializable_hook(untraced(self._before)))
        self._add_last_hook()
        parameter.requires_grad_(was_trainable)

    def own_gradient(self) -> Tensor | None:
        """What this rank has to give. A sum that it kept from earlier counts with its share."""
        parameter = self.parameter()
        _drop_placeholder(parameter)
        if (members := _members_summed(parameter.grad)) > 1:
            parameter.grad = parameter.grad / members
        return parameter.grad

    def note_sent(self, handle: Handle[Tensor], gradient: Tensor, number: int) -> None:
        self.handles.append(handle)
        self.sent_as = number
        self._sent = gradient if gradient is self.parameter().grad else None

    def is_untouched(self) -> bool:
        """Whether the gradient is as the last pass or exchange left it."""
        gradient = self.parameter().grad
        return gradient is not None and version_of(gradient) == self._version

    def is_cleared(self) -> bool:
        gradient = self.parameter().grad
        return (
            gradient is None or not (gradient.to_dense() if gradient.is_sparse else gradient).any()
        )

    def take(self) -> tuple[list[Handle[Tensor]], int]:
        """Hands the exchanges over, for `result_of`."""
        taken = self.handles, self.sparse_dims
        self.handles, self._sent, self.sparse_dims = [], None, 0
        return taken

    def receive(self, summed_over: int) -> None:
        """Leaves the result in `.grad`, and in the same tensor if there is one."""
        parameter, result = self.parameter(), result_of(*self.take())
        own = parameter.grad
        if own is not None and own is not result and not (own.is_sparse or result.is_sparse):
            result = own.detach().copy_(result) if own.requires_grad else own.copy_(result)
        parameter.grad = laid_out_like(parameter, result)
        self.is_reduced = True
        self.note_version(summed_over)

    def note_version(self, summed_over: int = 1) -> None:
        if (gradient := self.parameter().grad) is not None:
            self._version = version_of(gradient)
            if summed_over > 1:
                setattr(gradient, _SUM, (self._version, summed_over))

    def _add_last_hook(self) -> None:
        self._hook = self.parameter().register_post_accumulate_grad_hook(untraced(self._after))

    def _before(self, incoming: Tensor | None) -> None:
        """`autograd.grad` calls this too, and adds nothing. So it must leave no trace."""
        if self.owner is not None:
            self.owner.before_gradient(self)
        parameter = self.parameter()
        if not is_last_hook(parameter, self._hook):  # the program's hooks may change the gradient
            self._hook.remove()
            self._add_last_hook()
        if self._sent is not None:
            if parameter.grad is not self._sent:
                raise AssertionError(
                    "a gradient was cleared while it was being exchanged, probably after "
                    "backward() had failed; call the optimizer's synchronize() on every rank first"
                )
            parameter.grad = self._sent = None
        _drop_placeholder(parameter)
        self._corrected = None
        if incoming is not None and (members := _members_summed(parameter.grad)) > 1:
            self._corrected = parameter.grad / members, incoming

    def _after(self, parameter: Tensor) -> None:
        if self._corrected is not None:
            (share, incoming), self._corrected = self._corrected, None
            parameter.grad = incoming + share if share.is_sparse else share + incoming
        self.is_reduced = False
        if self.owner is not None and parameter.grad is not None:
            self.owner.after_gradient(self)


def tracker_of(parameter: Tensor, owner: Owner) -> Tracker | None:
    """None for a parameter that cannot have a gradient, or cannot yet."""
    if (known := _trackers.get(parameter)) is not None:
        return cast(Tracker, known())
    is_inexact = parameter.is_floating_point() or parameter.is_complex()
    if not is_inexact or torch.nn.parameter.is_lazy(parameter) or parameter.is_inference():
        return None
    _trackers[parameter] = weakref.ref(tracker := Tracker(parameter, owner))
    return tracker


def disown(parameter: Tensor) -> None:
    """Keeps the parameter's gradients on this rank, whichever wrapper has had it before."""
    if (known := _trackers.get(parameter)) is not None:
        known().owner = None


def result_of(handles: list[Handle[Tensor]], sparse_dims: int) -> Tensor:
    first, *more = map(wait, handles)
    total = sum(more, first)
    return total.to_sparse(sparse_dims) if sparse_dims and not total.is_sparse else total


def laid_out_like(parameter: Tensor, gradient: Tensor) -> Tensor:
    """Fused optimizers need a gradient to have its parameter's strides, as in channels_last."""
    if gradient.is_sparse or gradient.stride() == parameter.stride():
        return gradient
    return torch.empty_like(parameter).copy_(gradient)


def give_placeholder(parameter: Tensor) -> None:
    """Scripts for BytePS and Horovod may count on a zero gradient. It never leads to an update."""
    if parameter.requires_grad and parameter.grad is None and parameter in _trackers:
        parameter.grad = torch.zeros_like(parameter)
        setattr(parameter.grad, _PLACEHOLDER, True)


def _drop_placeholder(parameter: Tensor) -> None:
    if hasattr(gradient := parameter.grad, _PLACEHOLDER):
        delattr(gradient, _PLACEHOLDER)
        if not gradient.any():
            parameter.grad = None


def _members_summed(gradient: Tensor | None) -> int:
    version, members = getattr(gradient, _SUM, (0, 1))
    return int(members) if members > 1 and version == version_of(gradient) else 1
