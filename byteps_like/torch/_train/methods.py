"""How a wrapped optimizer's step is shared. The default is to reduce the gradients before it."""

import functools
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch

from byteps_like._core.operations import AVERAGE, SUM
from byteps_like.errors import UsageError
from byteps_like.torch._ops.tensors import Tensor
from byteps_like.torch._train import tables
from byteps_like.torch._train.backend import reduced
from byteps_like.torch._train.overlap import Overlap
from byteps_like.torch._train.reducer import Options, Reducer

Closure = Callable[[], Any]
Update = Callable[[Closure | None], Any]  # the plain optimizer's step


class Method:
    """`optimizer` is the wrapper, which has `named_parameters()`."""

    reduces_gradients = False

    def __init__(self, optimizer: Any, options: Options) -> None:
        self.options, self.optimizer = options, weakref.proxy(optimizer)

    def step(self, update: Update, closure: Closure | None) -> Any:
        return update(closure)

    def begin(self) -> None:
        """Called once the user has wrapped the optimizer. A copy gets no such call."""

    def synchronize(self) -> None:
        """Leaves the ranks' result in each `.grad`, if the method has one."""

    def skip_synchronize(self, skips: bool) -> None:
        pass

    def set_passes(self, passes: int) -> None:
        pass

    def before_zero_grad(self) -> None:
        pass

    def on_new_parameters(self) -> None:
        pass

    def pay(self) -> None:
        """Makes the updates that earlier steps have left for later."""

    def forget(self) -> None:
        """Drops whatever is in flight."""

    def finish(self) -> None:
        """Brings the ranks' weights together at the end of training."""
        self.pay()

    def pull(self) -> None:
        """In asynchronous mode, takes the servers' weights as they are."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass

    def trained(self) -> list[Tensor]:
        return [each for each in self.optimizer.named_parameters().values() if each.requires_grad]


class Synchronous(Method):
    reduces_gradients = True

    def __init__(
        self, optimizer: Any, options: Options, passes: int = 1, overlaps: bool | str = False
    ) -> None:
        super().__init__(optimizer, options)
        if tables.anchors_of(optimizer) and (overlaps or options.subset):
            raise UsageError(
                "a table is pushed by all ranks together, within the step; give its module's "
                "parameter to an optimizer without overlap_forward and without a process set"
            )
        self._reducer = Reducer(options, _weakly(self.reduced_parameters), passes)
        self._reducer.refresh(claims=True)
        self._is_synchronized = self._skips = False  # by the program
        self._overlap: Overlap | None = None
        if overlaps:
            self._overlap = Overlap(optimizer, self._reducer, overlaps == "trusted")
            self._reducer.defer = _weakly(self._overlap.defer)
            self._reducer.on_gradient = _weakly(self._overlap.on_gradient)

    def reduced_parameters(self) -> dict[str, Tensor]:
        return dict(self.optimizer.named_parameters())

    def begin(self) -> None:
        if self.options.communicates():
            self._reducer.take_names()

    def step(self, update: Update, closure: Closure | None) -> Any:
        if closure is not None:
            self.pay()
            result = update(functools.partial(self._evaluate, closure))
        elif self._overlap is not None and self._overlap.step():
            result = None
        else:
            self._prepare()
            result = update(None)
        self._reducer.end_step()
        self._is_synchronized = False
        return result

    def synchronize(self) -> None:
        self._reduce("the program calls synchronize()")
        self._is_synchronized = True

    def skip_synchronize(self, skips: bool) -> None:
        self._skips = skips

    def set_passes(self, passes: int) -> None:
        self._reducer.passes = passes
        self._reducer.restart_counts()

    def before_zero_grad(self) -> None:
        if self._overlap is not None:
            self._overlap.wait_for_gradients("the gradients are cleared before a step")
        if self.options.communicates():
            self._reducer.before_clearing()
        self._is_synchronized = False

    def on_new_parameters(self) -> None:
        self._reducer.refresh(claims=True)

    def pay(self) -> None:
        if self._overlap is not None:
            self._overlap.pay()

    def forget(self) -> None:
        if self._overlap is not None:
            self._overlap.forget()
        self._reducer.forget()
        self._is_synchronized = False

    def _reduce(self, reason: str) -> None:
        if self._overlap is not None:
            self._overlap.wait_for_gradients(reason)
            self._overlap.pay()
        self._reducer.synchronize()

    def _prepare(self) -> None:
        if self._skips:
            self.pay()
        elif not (self._is_synchronized and self.options.dialect.is_horovod):
            self._reduce("")
        else:
            warnings.warn(
                "optimizer.step() called without optimizer.skip_synchronize() after a call of "
                "optimizer.synchronize(), so the gradients are averaged a second time. Put the "
                "step inside `with optimizer.skip_synchronize():`.",
                stacklevel=5,
            )
            self._reduce("")
            self._reducer.average_again()

    def _evaluate(self, closure: Closure) -> Any:
        """An optimizer that looks at the loss, as a line search does, must see the ranks' one."""
        loss = closure()
        self._reduce("the step has a closure")
        plain = self.optimizer.plain_class
        is_blind = plain.__module__.startswith("torch.optim") and plain is not torch.optim.LBFGS
        if is_blind or loss is None or not self.options.communicates():
            return loss
        op = SUM if self.options.op == SUM else AVERAGE
        own = loss.detach() if isinstance(loss, Tensor) else torch.tensor(loss, dtype=torch.float64)
        with self.options.dialect.errors():
            (shared,) = reduced([own], "loss", self.options.process_set, op=op)
        return shared if isinstance(loss, Tensor) else shared.item()


class SelfClearing(Synchronous):
    """As BytePS's CrossBarrier, whose scripts need not call zero_grad."""

    def step(self, update: Update, closure: Closure | None) -> Any:
        result = super().step(update, closure)
        self.optimizer.zero_grad()
        return result


def _weakly(method: Callable[..., Any]) -> Callable[..., Any]:
    """A parameter's hooks keep its reducer alive, which must not keep the parameter alive."""
    reference = weakref.WeakMethod(method)
    return lambda *arguments: (alive := reference()) and alive(*arguments)
