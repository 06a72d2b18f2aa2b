"""The callbacks that set the learning rate."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from byteps_like import _job
from byteps_like.errors import UsageError
from byteps_like.tensorflow._callbacks import Callback, Logs
from byteps_like.tensorflow._grafting import layers_of, legacy_keras
from byteps_like.tensorflow._variables import assign, backing, is_variable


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
        self._momentum_to_restore: float | None = None
        self._scale = tf.function(_scale)

    def on_train_begin(self, logs: Logs = None) -> None:
        if self.initial_lr is None and _job.is_elastic():
            raise UsageError(
                f"in an elastic job a rank may begin at a later rate; give {type(self).__name__} "
                "its initial_lr"
            )
        if self.initial_lr is None:
            self.initial_lr = self._rate()
        if self.staircase or (self.steps_per_epoch and not self._counts_steps):
            return
        samples, batch_size = self.params.get("samples"), self.params.get("batch_size")
        self.steps_per_epoch = self.params.get("steps") or (samples or 0) // (batch_size or 1)
        if not self.steps_per_epoch:
            raise UsageError(
                f"Keras does not know the number of steps in an epoch; give {type(self).__name__} "
                "or fit() steps_per_epoch"
            )

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self.current_epoch = epoch

    def on_batch_begin(self, batch: int, logs: Logs = None) -> None:
        epoch = self.current_epoch
        if epoch < self.start_epoch or (self.end_epoch is not None and epoch >= self.end_epoch):
            return
        if not self.staircase:
            self._set_rate(self.multiplier(epoch + batch / (self.steps_per_epoch or 1)))
        elif batch == 0:
            self._set_rate(self.multiplier(epoch))

    def on_batch_end(self, batch: int, logs: Logs = None) -> None:
        if self._momentum_to_restore is not None:
            _write(self._optimizer().momentum, self._momentum_to_restore)
            self._momentum_to_restore = None

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if logs is not None:
            logs["lr"] = self._rate()

    def _optimizer(self) -> Any:
        outer = self.model.optimizer
        return next(each for each in layers_of(outer) if not hasattr(each, "inner_optimizer"))

    def _rate(self) -> float:
        return _read(self._rate_variable())

    def _rate_variable(self) -> Any:
        optimizer = self._optimizer()
        rate = vars(optimizer).get("_learning_rate", optimizer.learning_rate)
        if not is_variable(rate):
            raise UsageError(
                f"{type(self).__name__} sets the learning rate, so give the optimizer a number "
                "instead of a schedule"
            )
        return rate

    def _set_rate(self, multiplier: float) -> None:
        old, new = self._rate(), float(self.initial_lr or 0) * multiplier
        _write(self._rate_variable(), new)
        optimizer = self._optimizer()
        momentum = getattr(optimizer, "momentum", None)
        if not self.momentum_correction or momentum is None or old == 0:
            return
        if is_variable(momentum):
            self._momentum_to_restore = _read(momentum)
            _write(momentum, self._momentum_to_restore * new / old)
            return
        # A number is part of the traced step. Scaling what it multiplies comes to the same.
        slots = getattr(optimizer, "momentums", None) or getattr(optimizer, "_momentums", [])
        if velocities := [backing(each) for each in slots if each is not None]:
            self._scale(velocities, tf.constant(new / old, tf.float64))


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
            return (1 + (_job.size() - 1) * progress) / _job.size()

        super().__init__(
            initial_lr, multiplier, 0, warmup_epochs, False, momentum_correction, steps_per_epoch
        )
        self.verbose = verbose

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        super().on_epoch_end(epoch, logs)
        if epoch + 1 == self.end_epoch and self.verbose > 0 and _job.rank() == 0:
            print(
                f"\nEpoch {epoch + 1}: the warm-up has reached a learning rate of {self._rate():g}."
            )


def _scale(variables: Sequence[Any], factor: Any) -> None:
    for variable in variables:
        assign(variable, variable * tf.cast(factor, variable.dtype))


def _read(variable: Any) -> float:
    if tf.executing_eagerly():
        return float(variable.numpy())
    return float(legacy_keras().backend.get_value(variable))


def _write(variable: Any, value: float) -> None:
    if tf.executing_eagerly():
        assign(variable, tf.constant(value, tf.float64))
    else:
        legacy_keras().backend.set_value(variable, value)
