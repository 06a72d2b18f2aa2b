"""Makes a Keras 3 optimizer reduce its gradients before it clips and applies them."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

from byteps_like._keras import internals, keras3, optimizer_internals
from byteps_like._keras.attributes import layers_of
from byteps_like._keras.backend import backend
from byteps_like._keras.optimizer_internals import accumulators_of, batch_counter_of, trained_by
from byteps_like._keras.train import tables
from byteps_like._keras.train.reduced import note_reduced, take_notes
from byteps_like._keras.train.subclassing import (
    Finalizing,
    Variables,
    subclass_in_place,
    unzipped,
    updates_of,
)
from byteps_like._keras.train.updates import Updates
from byteps_like._keras.variables import assign, notes_of, value_of
from byteps_like._training.backend import Tensor
from byteps_like.errors import UsageError

_Optimizer: Any = keras3.Optimizer
_APPLYING = "apply", "apply_gradients", *["stateless_apply"] * backend.is_stateless


def distribute_in_place(optimizer: Any, updates: Updates) -> None:
    _keep_loss_scalers_in_step()
    stock = optimizer.__class__
    if isinstance(optimizer, keras3.LossScaleOptimizer):
        distribute_in_place(optimizer.inner_optimizer, updates)
        mixin: type = _Outer
    elif optimizer.gradient_accumulation_steps and updates.passes > 1:
        raise UsageError("give backward_passes_per_step or gradient_accumulation_steps, not both")
    elif all(getattr(stock, name) is getattr(_Optimizer, name) for name in _APPLYING):
        mixin = _Updating
    else:
        mixin = _Dispatching
    older = [backend.older_optimizers.Keras2Methods] if backend.older_optimizers else []
    subclass_in_place(optimizer, [*older, mixin], updates, distribute_in_place)


class _Outer(Finalizing, _Optimizer):
    @property
    def variables(self) -> Variables:
        """Has the wrapper's state too, if a step is given only the variables that this lists."""
        own, updates = Variables(super().variables), self._updates
        if self is updates.optimizer and self.built and optimizer_internals.lists_wrappers_state():
            own += updates.all_state(trained_by(self))
        return own


class _Updating(_Outer):
    """For an optimizer that leaves `apply` to Keras."""

    @internals.overrides(optimizer_internals.OVERWRITE)
    def _overwrite(self, stock: Any, grads: Any, variables: Any) -> Any:
        return stock(self._updates.before_overwriting(grads, variables), variables)

    @internals.overrides(optimizer_internals.APPLY)
    @optimizer_internals.counting_last
    def _apply(self, apply: Any, grads: Sequence[Tensor], variables: Sequence[Any]) -> None:
        updates, known = self._updates, trained_by(self)
        updates.clock.variable = batch_counter_of(self)
        if not self.gradient_accumulation_steps:
            reduced = updates.before_applying(grads, variables, known)
            updates.update(
                reduced,
                variables,
                lambda: apply(updates.push_tables(reduced, variables), variables),
                known=known,
            )
            return
        for accumulator in accumulators_of(self):
            notes_of(accumulator).is_accumulator = True
        reduce = updates.reducer(variables, updates.take_notes(grads, variables), known)
        is_sparse = list(map(updates.pipeline.reduction.keeps_sparse, grads))

        def reduce_sums(sums: Sequence[Tensor]) -> list[Tensor]:
            pairs = zip(sums, is_sparse, strict=True)
            sent = [backend.rows.touched_rows(each) if rows else each for each, rows in pairs]
            return updates.push_tables(list(map(backend.as_tensor, reduce(sent))), variables)

        def reduce_if_due(sums: Sequence[Tensor]) -> Any:
            is_due = (value_of(batch_counter_of(self)) + 1) % self.gradient_accumulation_steps == 0
            return backend.cond(is_due, lambda: reduce_sums(sums), lambda: list(sums))

        # Keras clips only on the steps that apply its sums, which it has made dense. On JAX it
        # computes an update in every step, and throws most of them away.
        prepare = reduce_if_due if backend.name == "jax" else reduce_sums
        with optimizer_internals.clipping_after(self, prepare):
            updates.update(grads, variables, lambda: apply(grads, variables), known=known)


class _Dispatching(_Outer):
    """For an optimizer with its own `apply` or `apply_gradients`.

    That may change the gradients or hand them to other optimizers, so they are reduced before it.
    """

    @backend.passing_on
    def apply_gradients(self, convert: Any, grads_and_vars: Any, *args: Any, **kwargs: Any) -> Any:
        stock = convert(super().apply_gradients)
        gradients, variables = unzipped(grads_and_vars)
        return self._dispatch(
            gradients,
            variables,
            lambda reduced: stock(list(zip(reduced, variables, strict=True)), *args, **kwargs),
        )

    @backend.passing_on
    def apply(
        self, convert: Any, grads: Any, trainable_variables: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        stock = convert(super().apply)
        given = None if trainable_variables is None else list(trainable_variables)
        built_for = (variables for each in layers_of(self) if (variables := trained_by(each)))
        variables = next(built_for, []) if given is None else given
        return self._dispatch(
            list(grads), variables, lambda reduced: stock(reduced, given, *args, **kwargs)
        )

    @backend.untraced
    def stateless_apply(
        self, optimizer_variables: Any, grads: Any, trainable_variables: Any
    ) -> Any:
        stock, trained = super().stateless_apply, trained_by(self)
        if not backend.is_stateless or len(optimizer_variables) != len(self.variables):
            # It may say what is wrong.
            return stock(optimizer_variables, grads, trainable_variables)

        def apply(reduced: list[Tensor]) -> None:
            with optimizer_internals.without_wrappers_state():
                own = self.variables
                new = stock(list(map(value_of, own)), reduced, list(map(value_of, trained)))
            for variable, value in zip([*trained, *own], [*new[0], *new[1]], strict=True):
                assign(variable, value)

        with _given(self, optimizer_variables, trainable_variables):
            self._dispatch(list(grads), trained, apply)
            return list(map(value_of, trained)), list(map(value_of, self.variables))

    def _dispatch(
        self, gradients: list[Tensor], variables: list[Any], apply: Callable[[Any], Any]
    ) -> Any:
        updates, thread = self._updates, threading.get_ident()
        # One of the two methods may call the other. Keras explains what is wrong with a call.
        if thread in updates.applying or not gradients or len(gradients) != len(variables):
            return apply(gradients)
        is_multiple = isinstance(self, keras3.MultiOptimizer)
        hands_on = not is_multiple and len(list(layers_of(self))) > 1
        if not self.built and (is_multiple or (updates.passes > 1 and not hands_on)):
            self.build(variables)  # here, and not in a branch that the first pass does not take
        # One that hands its gradients on need not advance its own count.
        updates.clock.variable = None if hands_on else batch_counter_of(self)
        reduced = updates.before_applying(gradients, variables)

        def apply_reduced() -> Any:
            updates.applying.add(thread)
            try:
                result = apply(updates.push_tables(reduced, variables))
            finally:
                updates.applying.remove(thread)
            return None if updates.passes > 1 else result

        def skip() -> None:
            if not is_multiple:
                batch_counter_of(self).assign_add(1)

        return updates.update(reduced, variables, apply_reduced, skip)


@functools.cache
def _keep_loss_scalers_in_step() -> None:
    """Makes all ranks skip an overflowed step together, or their gradients would be unmatched.

    `compile` and users put stock scalers around a distributed optimizer, where no wrapper can reach
    them, so the class itself is changed. Around any other optimizer it acts as before.
    """
    scalers = keras3.LossScaleOptimizer
    check_locally, apply_locally = scalers.check_finite, scalers.apply
    apply_statelessly = scalers.stateless_apply

    @backend.untraced
    def check_finite(scaler: Any, grads: Sequence[Tensor]) -> Tensor:
        finite, updates = check_locally(scaler, grads), updates_of(scaler)
        if updates is None:
            return finite
        finite = backend.math.logical_not(updates.method.any_rank(backend.math.logical_not(finite)))
        return tables.after_checking(finite, scaler, trained_by(scaler))

    @backend.untraced
    def apply(scaler: Any, grads: Sequence[Tensor], trainable_variables: Any = None) -> Any:
        variables = list(trainable_variables or trained_by(scaler))
        return apply_locally(scaler, _while_scaled(scaler, grads, variables), trainable_variables)

    @backend.untraced
    def stateless_apply(
        scaler: Any, optimizer_variables: Any, grads: Any, trainable_variables: Any
    ) -> Any:
        if not scaler.built or updates_of(scaler) is None:
            return apply_statelessly(scaler, optimizer_variables, grads, trainable_variables)
        with _given(scaler, optimizer_variables, trainable_variables):
            try:
                reduced = _while_scaled(scaler, grads, trained_by(scaler))
                return apply_statelessly(scaler, optimizer_variables, reduced, trainable_variables)
            finally:
                take_notes(trained_by(scaler))  # those of a step that was skipped

    scalers.check_finite, scalers.apply = check_finite, apply
    if backend.is_stateless:
        scalers.stateless_apply = stateless_apply


def _while_scaled(scaler: Any, grads: Sequence[Tensor], variables: list[Any]) -> Sequence[Tensor]:
    """Reduces while the gradients are scaled, if it may. That is what keeps them within float16."""
    updates, inner = updates_of(scaler), scaler.inner_optimizer
    is_whole = len(variables) == len(grads) and not inner.gradient_accumulation_steps
    if updates is not None and updates.reduces_while_scaled and is_whole:
        grads = updates.before_applying(grads, variables)
        note_reduced(grads, variables, by=updates)
    return grads


def _given(optimizer: Any, own_values: Any, trained_values: Any) -> Any:
    """A scope in which the variables have the values that `stateless_apply` was given."""
    own = zip(optimizer.variables, own_values, strict=True)
    trained = zip(trained_by(optimizer), trained_values, strict=True)
    return backend.keras.StatelessScope([*own, *trained])
