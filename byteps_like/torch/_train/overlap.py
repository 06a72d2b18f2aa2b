"""Crosses the barrier: the exchange of gradients goes on during the next forward pass.

`step` only notes which updates are owed. Until a parameter has had its update, it belongs to a
subclass that sees every use of it. The first use waits for that parameter's gradient, and runs the
optimizer's own `step` on it. So nothing runs in the background, and no update rule is copied.
"""

import concurrent.futures
import contextlib
import copy
import sys
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch

from byteps_like._core import job as _job
from byteps_like._core.handles import Handle
from byteps_like._log import logger
from byteps_like.torch._ops import torch_internals, waiting
from byteps_like.torch._ops.devices import stager_of
from byteps_like.torch._ops.tensors import Tensor
from byteps_like.torch._ops.torch_internals import untraced
from byteps_like.torch._train.reducer import Reducer
from byteps_like.torch._train.trackers import Tracker, laid_out_like, result_of
from byteps_like.torch._train.watching import Watch

# They treat each parameter by itself. Any other might have a global norm, or a count for a group.
_KNOWN = (
    *("ASGD", "Adadelta", "Adafactor", "Adagrad", "Adam", "AdamW", "Adamax", "Muon", "NAdam"),
    *("RAdam", "RMSprop", "Rprop", "SGD", "SparseAdam"),
)
_TRIAL_STEPS = 2


@dataclass
class _Owed:
    tracker: Tracker
    options: dict[str, Any]  # of its group, as they were at the step
    handles: list[Handle[Tensor]]
    sparse_dims: int
    # What the program has done to the gradient since the step.
    is_dropped: bool = False
    is_zeroed: bool = False


class Overlap:
    def __init__(self, optimizer: Any, reducer: Reducer, is_trusted: bool) -> None:
        plain = optimizer.plain_class
        self._optimizer, self._reducer = optimizer, reducer
        self._update = torch_internals.without_step_hooks(plain)
        self._lock = threading.RLock()
        self._watch = Watch(self)
        self._in_steps_stream: Callable[[], Any] = contextlib.nullcontext
        self._owed: dict[Tensor, _Owed] = {}  # in the order in which their gradients should come
        self._is_exchanging = False  # between the backward pass and the step
        self._is_updating = self._has_noticed = False
        self._steps = 0
        self._obstacle = ""  # once there is one, the barrier stays
        if not (is_trusted or plain in (getattr(torch.optim, name, None) for name in _KNOWN)):
            self._obstacle = (
                f"{plain.__name__} is not known to treat each parameter by itself; if it does, "
                'give overlap_forward="trusted"'
            )

    def defer(self) -> bool:
        """At the end of a backward pass: whether its exchanges may go on."""
        self.finish()  # what the forward pass did not use
        parameters = [tracker.parameter() for tracker in self._reducer.in_flight()]
        if torch_internals.has_compiled():
            self._obstacle = "a graph of torch.compile needs all its weights at once"
        elif odd := [each for each in parameters if type(each) is not torch.nn.Parameter]:
            self._obstacle = f"a parameter is a {type(odd[0]).__name__}"
        if self._obstacle:
            self.notice(self._obstacle)
            return False
        torch_internals.before_compiling(_finish_all)
        _active.add(self)
        self._watch.add(parameters)
        self._is_exchanging = True
        return True

    def step(self) -> bool:
        """Notes the updates that are owed. False if the gradients have arrived already."""
        if not self._is_exchanging:
            return False
        torch_internals.with_step_hooks(self._step_within_hooks)(self._optimizer)
        return True

    def on_gradient(self, tracker: Tracker) -> None:
        """A parameter with a gradient has been used. If it is still watched, that was unseen."""
        if self._is_exchanging:
            return self.wait_for_gradients("a step has a second backward pass")
        if (parameter := tracker.parameter()) not in self._watch.parameters:
            return None
        name, was_stale = self._reducer.trackers[tracker], parameter in self._owed
        self._obstacle = f"{name!r} is used where Python does not see it, as in TorchScript"
        self.finish()
        if was_stale:
            raise RuntimeError(
                f"{self._obstacle}, and has been used before its update; turn overlap_forward off"
            )
        return None

    @untraced
    def on_use(self, parameter: Tensor) -> None:
        if not self._is_exchanging:
            self._settle(parameter)

    @untraced
    def on_use_of_gradient(self, caller: FrameType, parameter: Tensor, *assigned: Any) -> None:
        """Clearing a gradient need not wait for it. Until its update, it then reads as None."""
        if self._is_exchanging:
            reason = "the gradients are used before the step, as for clipping or loss scaling"
            self.wait_for_gradients(reason)
        elif (owed := self._owed.get(parameter)) is not None:
            is_clearing = caller.f_code.co_name == "zero_grad" and "set_to_none" in caller.f_locals
            if is_clearing and not caller.f_locals["set_to_none"]:
                owed.is_zeroed = True
            elif is_clearing or (assigned and assigned[0] is None):
                owed.is_dropped = True
            elif assigned or not owed.is_dropped:
                self._settle(parameter)

    def wait_for_gradients(self, reason: str) -> None:
        if self._is_exchanging:
            self.notice(reason)
            self._stop_exchanging()
            self._reducer.receive()

    def finish(self) -> None:
        """Makes every update that is owed."""
        if self._is_exchanging:
            self.wait_for_gradients("the program copies or compiles the model before the step")
        elif not self._is_updating_here():
            self._settle(*self._watch.parameters)

    def pay(self) -> None:
        """As `finish`, but gradients that are on their way to the next step stay so."""
        if not self._is_exchanging:
            self.finish()

    def forget(self) -> None:
        self._owed.clear()
        self._stop_exchanging()

    def notice(self, reason: str) -> None:
        if (
            not self._has_noticed
            and _job.current().index == self._reducer.options.process_set.ranks[0]
        ):
            logger.warning("overlap_forward falls back to the barrier, since %s.", reason)
        self._has_noticed = True

    def _is_updating_here(self) -> bool:
        with self._lock:
            return self._is_updating

    def _stop_exchanging(self) -> None:
        self._is_exchanging = False
        self._watch.release(self._watch.parameters)

    def _step_within_hooks(self, optimizer: Any) -> None:
        """A hook that ran before this may have asked for the gradients."""
        held = (each for group in optimizer.param_groups for each in group["params"])
        if any(each not in self._watch.parameters and each.grad is not None for each in held):
            self.wait_for_gradients("a gradient does not come from the step's last backward pass")
        if self._is_exchanging:
            self._stop_exchanging()
            self._note_owed()
        else:
            self._reducer.synchronize()
            self._update(optimizer)

    def _note_owed(self) -> None:
        trackers = {tracker.parameter(): tracker for tracker in self._reducer.in_flight()}
        for group in self._optimizer.param_groups:
            options = copy.deepcopy({key: group[key] for key in group if key != "params"})
            for parameter in filter(trackers.__contains__, group["params"]):
                tracker = trackers[parameter]
                self._owed[parameter] = _Owed(tracker, options, *tracker.take())
                parameter.grad = None  # out of the reach of zero_grad
        order = sorted(self._owed, key=lambda each: -self._owed[each].tracker.sent_as)
        self._owed = {each: self._owed[each] for each in order}
        parameters, self._steps = list(self._owed), self._steps + 1
        if is_aliased := any(map(self._can_be_read_unseen, parameters)):
            self.notice("the program holds on to a parameter's memory or state, as in a state_dict")
        if parameters and (stager := stager_of(parameters[0])) is not None:
            self._in_steps_stream = stager.callers_stream()
        if is_aliased or self._steps <= _TRIAL_STEPS:
            # At first the updates are made at once. An unseen use then shows, and does no harm.
            self._settle(*parameters)
            self._watch.add([] if is_aliased else parameters)
        else:
            self._watch.add(parameters, hides=True)

    def _can_be_read_unseen(self, parameter: Tensor) -> bool:
        """An optimizer's state_dict holds the very dicts of its state, which their count shows."""
        state, unshared = vars(self._optimizer)["state"], {parameter: dict[str, Any]()}
        is_held = parameter in state and sys.getrefcount(state[parameter]) > sys.getrefcount(
            unshared[parameter]
        )
        return is_held or torch_internals.has_aliases(parameter)

    def _settle(self, *needed: Tensor) -> None:
        """Updates these parameters, and also those next in line whose gradients have come."""
        if needed and torch_internals.is_transforming():
            # A new thread has none of that state, which the update must not become a part of.
            with concurrent.futures.ThreadPoolExecutor(1) as clean:
                return clean.submit(self._settle, *needed).result()
        with self._lock:
            due = {each: self._owed.pop(each) for each in needed if each in self._owed}
            try:
                if due:
                    with (
                        self._reducer.options.dialect.errors(),
                        self._in_steps_stream(),
                        self._watch.unseen(),
                    ):
                        self._apply(due)
            except BaseException:
                self.forget()
                raise
            self._watch.release([*needed, *due])  # only now, since other threads may use them
        return None

    def _apply(self, due: dict[Tensor, _Owed]) -> None:
        device = next(iter(due)).device.type
        # The use may be under autocast or in inference mode, which the state must not inherit.
        with torch.inference_mode(False), torch.autocast(device, enabled=False), torch.no_grad():
            for owed in due.values():
                waiting.wait(owed.handles[0])
            for parameter, owed in list(self._owed.items()):
                if not all(handle.done() for handle in owed.handles):
                    break
                due[parameter] = self._owed.pop(parameter)
            self._watch.reveal(due)
            groups: dict[int, dict[str, Any]] = {}
            for parameter, owed in due.items():
                parameter.grad = laid_out_like(parameter, result_of(owed.handles, owed.sparse_dims))
                group = groups.setdefault(id(owed.options), {**owed.options, "params": []})
                group["params"].append(parameter)
            self._run_update(list(groups.values()))
            for parameter, owed in due.items():
                if owed.is_dropped:
                    parameter.grad = None
                elif owed.is_zeroed:
                    parameter.grad.zero_()
                else:
                    owed.tracker.note_version(self._reducer.summed_over())

    def _run_update(self, groups: list[dict[str, Any]]) -> None:
        optimizer = self._optimizer
        everything, optimizer.param_groups, self._is_updating = optimizer.param_groups, groups, True
        try:
            self._update(optimizer)
        finally:
            optimizer.param_groups, self._is_updating = everything, False


_active = weakref.WeakSet[Overlap]()


def _finish_all(*_: object) -> None:
    for overlap in list(_active):
        overlap.finish()
