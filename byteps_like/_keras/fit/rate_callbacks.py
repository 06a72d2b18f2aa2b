"""The callbacks that set the learning rate."""

import contextlib
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from byteps_like._core import job as _job
from byteps_like._keras import keras3
from byteps_like._keras.attributes import layers_of
from byteps_like._keras.backend import backend
from byteps_like._keras.fit.callbacks import Callback, Logs
from byteps_like._keras.layer_internals import so_far
from byteps_like._keras.optimizer_internals import momentums_of, settable_rate_of
from byteps_like._keras.variables import array_of, assign, backing, is_variable, notes_of
from byteps_like._keras.versions import legacy_keras, packages
from byteps_like.errors import UsageError


class Scheduling(Callback):
    def __init__(
        self,
        initial_lr: float | None,
        multiplier: Callable[[float], float],
        start_epoch: float,
        end_epoch: float | None,
        staircase: bool,
        momentum_correction: bool,
        steps_per_epoch: int | None,
    ) -> None:
        super().__init__()
        self.initial_lr = initial_lr
        self.multiplier = multiplier
        self.start_epoch = start_epoch
        self.end_epoch = end_epoch
        self.staircase = staircase
        self.momentum_correction = momentum_correction
        self.steps_per_epoch = steps_per_epoch
        self._counts_steps = not steps_per_epoch  # anew for each `fit`, whose size may differ
        self.current_epoch = 0
        self._first_step = 0  # of the group that runs at once, with steps_per_execution
        self._has_set_rate = False  # in this epoch
        self._has_warned = False
        self._scale = backend.compiled(_scale)

    def on_train_begin(self, logs: Logs = None) -> None:
        if self.initial_lr is None and _job.is_elastic():
            raise UsageError(
                f"in an elastic job a rank may begin at a later rate; give {type(self).__name__} "
                "its initial_lr"
            )
        if self.initial_lr is None:
            self.initial_lr = self._rate()
        if self._counts_steps:
            samples, batch_size = self.params.get("samples"), self.params.get("batch_size")
            self.steps_per_epoch = self.params.get("steps") or (samples or 0) // (batch_size or 1)
        if not (self.steps_per_epoch or self.staircase):
            raise UsageError(
                f"Keras does not know the number of steps in an epoch; give {type(self).__name__} "
                "or fit() steps_per_epoch"
            )

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self.current_epoch, self._has_set_rate = epoch, False

    def on_batch_begin(self, batch: int, logs: Logs = None) -> None:
        self._first_step = batch
        if self._is_due(batch):
            self._set_rate(self._multiplier_at(batch), before_step=True)

    def on_batch_end(self, batch: int, logs: Logs = None) -> None:
        momentum = getattr(self._optimizer(), "momentum", None)
        if is_variable(momentum) and (notes := notes_of(momentum)).uncorrected is not None:
            _write(momentum, notes.uncorrected)
            notes.uncorrected = None
        # A group of steps shares its first step's rate. If the range ended within the group, the
        # rate that stays must be that of the range's last step.
        if self._has_ended(self._epochs_before(batch + 1)):
            past_last = min(batch + 1, self.steps_per_epoch or 0)
            if due := list(filter(self._is_due, range(self._first_step + 1, past_last))):
                self._set_rate(self._multiplier_at(due[-1]), before_step=False)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if logs is not None:
            logs["lr"] = self._rate()

    def _epochs_before(self, step: int) -> float:
        steps = self.steps_per_epoch
        # With one division, step 1 of 10 in epoch 1 is exactly the 1.1 that a user writes.
        return (self.current_epoch * steps + step) / steps if steps else self.current_epoch

    def _within_epoch(self, step: int) -> int:
        """Limits the step to `steps_per_epoch`, since an epoch may have more steps than that."""
        return min(step, (self.steps_per_epoch or 1) - 1)

    def _has_ended(self, epochs: float) -> bool:
        return self.end_epoch is not None and epochs >= self.end_epoch

    def _is_due(self, step: int) -> bool:
        epochs = self._epochs_before(self._within_epoch(step))
        if epochs < self.start_epoch or self._has_ended(epochs):
            return False
        begins_here = self.current_epoch < self.start_epoch and not self._has_set_rate
        return not self.staircase or step == 0 or begins_here

    def _multiplier_at(self, step: int) -> float:
        if self.staircase:
            return self.multiplier(max(self.current_epoch, self.start_epoch))
        return self.multiplier(self._epochs_before(step))

    def _optimizer(self) -> Any:
        outer = self.model.optimizer
        return next(each for each in layers_of(outer) if not hasattr(each, "inner_optimizer"))

    def _rate(self) -> float:
        return _read(self._rate_variable())

    def _rate_variable(self) -> Any:
        rate = settable_rate_of(self._optimizer())
        if not is_variable(rate):
            raise UsageError(
                f"{type(self).__name__} sets the learning rate, so give the optimizer a number "
                "instead of a schedule"
            )
        return rate

    def _set_rate(self, multiplier: float, before_step: bool) -> None:
        old = self._rate()
        _write(self._rate_variable(), float(self.initial_lr or 0) * multiplier)
        self._has_set_rate = True
        if self.momentum_correction and old != 0 and (new := self._rate()) != old:
            self._correct_momentum(new / old, before_step)

    def _correct_momentum(self, factor: float, before_step: bool) -> None:
        """Makes the next update see at the new rate the velocities gathered at the old one."""
        optimizer = self._optimizer()
        momentum = getattr(optimizer, "momentum", None)
        if is_variable(momentum) and before_step and _steps_at_once(self.model) == 1:
            # Noted on the variable, since several callbacks may correct it for the same step.
            if (notes := notes_of(momentum)).uncorrected is None:
                notes.uncorrected = _read(momentum)
            _write(momentum, _read(momentum) * factor)
            return
        # Scaling what the momentum multiplies comes to the same, and needs no undoing.
        velocities = _velocities(optimizer, self.model)
        if velocities is None and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"{type(self).__name__} does not correct the momentum of "
                f"{type(optimizer).__name__}, since it cannot tell which slots contain the rate. "
                "Derive the optimizer from SGD or RMSprop, or pass momentum_correction=False.",
                stacklevel=1,
            )
        elif velocities and backend.is_eager():
            self._scale(velocities, np.array(factor))
        elif velocities:
            legacy_keras().backend.batch_set_value([(v, _value(v) * factor) for v in velocities])


class WarmingUp(Scheduling):
    def __init__(
        self,
        initial_lr: float | None,
        warmup_epochs: float,
        momentum_correction: bool,
        steps_per_epoch: int | None,
        verbose: int,
    ) -> None:
        def multiplier(epoch: float) -> float:
            # Counted from the batch's end, so that the last one has the full rate.
            progress = (epoch + 1 / (self.steps_per_epoch or 1)) / warmup_epochs
            if progress > 1 or math.isclose(progress, 1):
                return 1.0
            return (1 + (_job.size() - 1) * progress) / _job.size()

        super().__init__(
            initial_lr, multiplier, 0, warmup_epochs, False, momentum_correction, steps_per_epoch
        )
        self.verbose = verbose
        self._last_multiplier = 1.0

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        ends_here = self._has_ended(epoch + 1) and not self._has_ended(epoch)
        if ends_here and self._has_set_rate and self._last_multiplier != 1:
            self._set_rate(1.0, before_step=False)  # the epoch had fewer steps than expected
        super().on_epoch_end(epoch, logs)
        if ends_here and self.verbose > 0 and _job.rank() == 0:
            rate = self.initial_lr
            print(f"\nEpoch {epoch + 1}: the warm-up has reached a learning rate of {rate:g}.")

    def _multiplier_at(self, step: int) -> float:
        return super()._multiplier_at(self._within_epoch(step))

    def _set_rate(self, multiplier: float, before_step: bool) -> None:
        super()._set_rate(multiplier, before_step)
        self._last_multiplier = multiplier


def _steps_at_once(model: Any) -> int:
    steps = getattr(model, "steps_per_execution", None)
    return int(_read(steps) if is_variable(steps) else steps or 1)


def _velocities(optimizer: Any, model: Any) -> list[Any] | None:
    """The slots that contain the rate; None for a user's own class that has a momentum.

    Of Keras's optimizers only SGD and RMSprop have such slots. Muon has a `momentum` too, but like
    Adam it applies the rate to what it has gathered.
    """
    families = [package.optimizers for package in packages()]
    families += [legacy_keras().optimizers.legacy] if legacy_keras() else []
    if not any(isinstance(optimizer, (family.SGD, family.RMSprop)) for family in families):
        momentum = getattr(optimizer, "momentum", 0)
        has_momentum = _read(momentum) if is_variable(momentum) else momentum
        return None if has_momentum and not isinstance(optimizer, keras3.Muon) else []
    slots = momentums_of(optimizer)
    for variable in so_far(model, "trainable_weights") if hasattr(optimizer, "get_slot") else ():
        with contextlib.suppress(KeyError):  # before its first update, or without a momentum
            slots.append(optimizer.get_slot(variable, "momentum"))
    return [backing(each) for each in slots if each is not None]


def _scale(variables: Sequence[Any], factor: Any) -> None:
    for variable in variables:
        scaled = backend.read(variable) * backend.math.cast(factor, backend.dtype_of(variable))
        assign(variable, scaled)


def _value(variable: Any) -> Any:
    return array_of(variable) if backend.is_eager() else legacy_keras().backend.get_value(variable)


def _read(variable: Any) -> float:
    return float(_value(variable))


def _write(variable: Any, value: float) -> None:
    if backend.is_eager():
        assign(variable, np.array(value, np.float64))
    else:
        legacy_keras().backend.set_value(variable, value)
