"""Makes a Keras 3 optimizer reduce its gradients before it clips and applies them."""

import functools
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from byteps_like.errors import UsageError
from byteps_like.tensorflow._grafting import (
    Distributed,
    Pairs,
    Variables,
    graft,
    tape_gradients,
    updates_of,
)
from byteps_like.tensorflow._graphs import Tensor, plain_python
from byteps_like.tensorflow._notes import note_reduced, take_notes
from byteps_like.tensorflow._updates import Updates
from byteps_like.tensorflow._variables import backing

_Optimizer: Any = keras.optimizers.Optimizer


def copy_of(optimizer: Any) -> Any:
    """A new optimizer of the stock class, with this one's configuration and state."""
    result = _unbuilt_copy(optimizer)
    if optimizer.built:
        result.build(optimizer._trainable_variables)
        for new, old in zip(result.variables, optimizer.variables, strict=True):
            new.assign(old)
    else:
        result._iterations.assign(optimizer._iterations)
    return result


def distribute_in_place(optimizer: Any, updates: Updates) -> None:
    _keep_loss_scalers_in_step()
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        distribute_in_place(optimizer.inner_optimizer, updates)
        graft(optimizer, _Outer, updates)
    elif isinstance(optimizer, keras.optimizers.MultiOptimizer):
        graft(optimizer, _Dispatching, updates)
    elif optimizer.gradient_accumulation_steps and updates.passes > 1:
        raise UsageError("give backward_passes_per_step or gradient_accumulation_steps, not both")
    else:
        graft(optimizer, _Updating, updates)


class _Outer(Distributed, _Optimizer):
    """It has the methods of Keras 2 that older programs call."""

    @property
    def variables(self) -> Variables:
        return Variables(super().variables)

    @plain_python
    def compute_gradients(self, loss: Any, var_list: Any, tape: Any = None) -> Pairs:
        return self._compute_gradients(loss, var_list, tape=tape)

    @plain_python
    def _compute_gradients(
        self, loss: Any, var_list: Any, grad_loss: Any = None, tape: Any = None
    ) -> Pairs:
        pairs = tape_gradients(loss, var_list, grad_loss, tape, self.scale_loss)
        is_scaled = isinstance(self, keras.optimizers.LossScaleOptimizer)
        if is_scaled and self._updates.pipeline.reduction.codec:
            return pairs  # they are compressed once the scale is off
        variables = [variable for _, variable in pairs]
        reduced = self._updates.after_computing([own for own, _ in pairs], variables, tape)
        return list(zip(reduced, variables, strict=True))

    @plain_python
    def get_gradients(self, loss: Any, params: Any) -> list[Tensor]:
        variables = tf.nest.flatten(params)
        own = tf.gradients(self.scale_loss(loss), [backing(each) for each in variables])
        return self._updates.after_computing(own, variables)

    @plain_python
    def minimize(self, loss: Any, var_list: Any, tape: Any = None) -> None:
        self.apply_gradients(self.compute_gradients(loss, var_list, tape))

    @plain_python
    def finalize_variable_values(self, var_list: Any) -> None:
        """`fit` ends with this."""
        self._updates.finalize(self, var_list, super().finalize_variable_values)


class _Updating(_Outer):
    @plain_python
    def _backend_apply_gradients(self, grads: Sequence[Tensor], variables: Sequence[Any]) -> None:
        updates, known, apply = (
            self._updates,
            self._trainable_variables,
            super()._backend_apply_gradients,
        )
        updates.clock.variable = self._iterations
        if not self.gradient_accumulation_steps:
            reduced = updates.before_applying(grads, variables, known)
            updates.update(reduced, variables, lambda: apply(reduced, variables), known=known)
            return
        # Keras clips only on the steps that apply what it has accumulated.
        reduce, clip = (
            updates.reducer(variables, take_notes(variables), known),
            self._clip_gradients,
        )
        overrides: Any = vars(self)
        overrides["_clip_gradients"] = lambda accumulated: clip(reduce(accumulated))
        try:
            updates.update(grads, variables, lambda: apply(grads, variables), known=known)
        finally:
            del overrides["_clip_gradients"]


class _Dispatching(_Outer):
    """For a MultiOptimizer, which leaves the updates to optimizers that it may not know yet."""

    @plain_python
    def apply(self, grads: Sequence[Tensor], trainable_variables: Any = None) -> None:
        apply = super().apply
        if trainable_variables is not None and not self.built:
            self.build(trainable_variables)
        if not self.built:
            apply(grads, trainable_variables)  # it explains what is missing
            return
        known = self._trainable_variables
        variables = list(trainable_variables or known)
        self._updates.clock.variable = self._iterations
        reduced = self._updates.before_applying(grads, variables, known)
        self._updates.update(
            reduced, variables, lambda: apply(reduced, trainable_variables), known=known
        )


def _unbuilt_copy(optimizer: Any) -> Any:
    stock = optimizer.__class__
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        return stock(
            _unbuilt_copy(optimizer.inner_optimizer),
            initial_scale=optimizer.initial_scale,
            dynamic_growth_steps=optimizer.dynamic_growth_steps,
            name=optimizer.name,
        )
    if isinstance(optimizer, keras.optimizers.MultiOptimizer):
        if optimizer.built:
            raise UsageError("wrap a MultiOptimizer before it is built: it shares its inner ones")
        return stock(optimizer._optimizer_map, optimizer.loss_scale_factor, optimizer.name)

    state = vars(optimizer)
    rate = state["_learning_rate"]
    if isinstance(rate, keras.Variable):
        config = optimizer.get_config()
    else:
        # A user's schedule need not be serialisable, so it is handed over as it is.
        state["_learning_rate"] = None
        try:
            config = optimizer.get_config() | {"learning_rate": rate}
        finally:
            state["_learning_rate"] = rate
    copy = stock.from_config(config)
    vars(copy).update({key: state[key] for key in state if key.startswith("_exclude_from_weight")})
    return copy


@functools.cache
def _keep_loss_scalers_in_step() -> None:
    """A rank that skipped a step alone would leave the others' gradients unmatched.

    `compile` and users put stock scalers around a distributed optimizer, where no wrapper can reach
    them, so the class itself is changed. Around any other optimizer it acts as before.
    """
    scalers = keras.optimizers.LossScaleOptimizer
    check_locally, apply_locally = scalers.check_finite, scalers.apply

    @plain_python
    def check_finite(scaler: Any, grads: Sequence[Tensor]) -> Tensor:
        finite, updates = check_locally(scaler, grads), updates_of(scaler)
        if updates is None:
            return finite
        finite = tf.logical_not(updates.method.any_rank(tf.logical_not(finite)))
        if tf.executing_eagerly() and not finite:
            take_notes(scaler._trainable_variables)  # the update that would have taken them is off
        return finite

    @plain_python
    def apply(scaler: Any, grads: Sequence[Tensor], trainable_variables: Any = None) -> Any:
        """Reduces while the gradients are scaled, which is what keeps them within float16."""
        updates, inner = updates_of(scaler), scaler.inner_optimizer
        variables = list(trainable_variables or scaler._trainable_variables)
        is_whole = len(variables) == len(grads) and not inner.gradient_accumulation_steps
        if updates is not None and updates.reduces_while_scaled and is_whole:
            grads = updates.before_applying(grads, variables)
            note_reduced(grads, variables, by=updates)
        return apply_locally(scaler, grads, trainable_variables)

    scalers.check_finite, scalers.apply = check_finite, apply
