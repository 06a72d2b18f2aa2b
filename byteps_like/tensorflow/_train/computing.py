"""Keras 2's methods that compute gradients, which older programs call on any optimizer."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from byteps_like._keras import internals, keras3, optimizer_internals
from byteps_like._keras.train.subclassing import Distributed, Pairs
from byteps_like._keras.variables import backing
from byteps_like.tensorflow._ops.graphs import Tensor, no_autograph

_Base: Any = object  # the stock class follows these in the order of lookup


class Computing:
    """A mixin that adds the public `compute_gradients` to an optimizer which lacks it."""

    @no_autograph
    def compute_gradients(self, loss: Any, var_list: Any, tape: Any = None) -> Any:
        return getattr(self, optimizer_internals.COMPUTE)(loss, var_list, tape=tape)


class Keras2Methods(Computing, Distributed, _Base):
    """A mixin for the optimizers of Keras 3."""

    @internals.overrides(optimizer_internals.COMPUTE)
    def _compute(
        self, _: Any, loss: Any, var_list: Any, grad_loss: Any = None, tape: Any = None
    ) -> Pairs:
        pairs = tape_gradients(loss, var_list, grad_loss, tape, self.scale_loss)
        is_scaled = isinstance(self, keras3.LossScaleOptimizer)
        if is_scaled and self._updates.pipeline.reduction.codec:
            return pairs  # they are compressed once the scale is off
        return self._reduced(pairs, tape)

    @no_autograph
    def get_gradients(self, loss: Any, params: Any) -> list[Tensor]:
        variables = tf.nest.flatten(params)
        own = tf.gradients(self.scale_loss(loss), [backing(each) for each in variables])
        return self._updates.after_computing(own, variables)

    @no_autograph
    def minimize(self, loss: Any, var_list: Any, tape: Any = None) -> None:
        self.apply_gradients(self.compute_gradients(loss, var_list, tape))


def tape_gradients(
    loss: Any, var_list: Any, grad_loss: Any, tape: Any, scale: Callable[[Tensor], Tensor]
) -> Pairs:
    """A rank's own gradients, from the arguments of Keras 2's `compute_gradients`."""
    if tape is None and not callable(loss):
        raise ValueError("give the tape that recorded the loss, or the loss as a function")
    tape = tf.GradientTape() if tape is None else tape
    with tape:
        if callable(loss):
            if not callable(var_list):
                tape.watch(tf.nest.map_structure(backing, var_list))
            loss = loss()
        loss = scale(loss)
    variables = tf.nest.flatten(var_list() if callable(var_list) else var_list)
    return list(zip(tape.gradient(loss, variables, grad_loss), variables, strict=True))
