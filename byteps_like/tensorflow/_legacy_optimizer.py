"""Makes the new and the legacy optimizers of tf_keras, Keras 2, reduce their gradients."""

import copy
from typing import Any

import tensorflow as tf

from byteps_like.tensorflow._grafting import (
    Distributed,
    Pairs,
    Variables,
    graft,
    legacy_keras,
    tape_gradients,
)
from byteps_like.tensorflow._graphs import Tensor, plain_python
from byteps_like.tensorflow._notes import known_local, note_reduced, take_notes
from byteps_like.tensorflow._updates import Updates
from byteps_like.tensorflow._variables import identity_of
from byteps_like.tensorflow.distribute import within_rank

_Base: Any = object  # the stock class follows these in the order of lookup


def is_legacy_keras_optimizer(optimizer: Any) -> bool:
    package = legacy_keras()
    return package is not None and isinstance(
        optimizer, package.optimizers.Optimizer | package.optimizers.legacy.Optimizer
    )


def copy_of(optimizer: Any) -> Any:
    """A new optimizer with this one's configuration and state."""
    if _is_scaler(optimizer):
        inner, dynamic = copy_of(optimizer.inner_optimizer), optimizer.dynamic
        steps = optimizer.dynamic_growth_steps if dynamic else None
        scaler = optimizer.__class__(inner, dynamic, optimizer.initial_scale, steps)
        if tf.executing_eagerly():
            for new, old in zip(scale_state(scaler), scale_state(optimizer), strict=True):
                new.assign(old)
        return scaler
    if tf.executing_eagerly():
        strategy = getattr(optimizer, "_distribution_strategy", None)
        result = copy.deepcopy(optimizer, {id(strategy): strategy})
    elif getattr(optimizer, "_built", False) or getattr(optimizer, "_slots", None):
        result = copy.copy(optimizer)  # a graph's variables have no value to copy, so are shared
    else:
        result = optimizer.__class__.from_config(optimizer.get_config())
    # What a loss scaler around the original has left in it.
    if vars(result).pop("_is_wrapped_by_loss_scale_optimizer", False):
        for name in ("loss_scale", "base_optimizer"):
            result._self_unconditional_dependency_names.pop(name, None)
        tracked = result._self_unconditional_checkpoint_dependencies
        tracked[:] = [e for e in tracked if e.name in result._self_unconditional_dependency_names]
    return result


def distribute_in_place(optimizer: Any, updates: Updates) -> None:
    if _is_scaler(optimizer):
        distribute_in_place(optimizer.inner_optimizer, updates)
        graft(optimizer, _Outer if _is_new(optimizer) else _OldOuter, updates)
    else:
        graft(optimizer, _New if _is_new(optimizer) else _Old, updates)


def is_finalized_by_fit(optimizer: Any) -> bool:
    return not is_legacy_keras_optimizer(optimizer) or _is_new(optimizer)


def scale_state(optimizer: Any) -> list[Any]:
    """A dynamic loss scale's variables, which the optimizer does not list among its own."""
    if not (_is_scaler(optimizer) and optimizer.dynamic):
        return []
    return [optimizer._loss_scale.current_loss_scale, optimizer._loss_scale.counter]


def _is_scaler(optimizer: Any) -> bool:
    return isinstance(optimizer, legacy_keras().mixed_precision.LossScaleOptimizer)


def _is_new(optimizer: Any) -> bool:
    return isinstance(optimizer, legacy_keras().optimizers.Optimizer)


class _Outer(Distributed, _Base):
    def _reduced(self, pairs: Pairs, tape: Any) -> Pairs:
        gradients, variables = _unzipped(pairs)
        reduced = self._updates.after_computing(gradients, variables, tape)
        return list(zip(reduced, variables, strict=True))

    def _prepared(self, pairs: Any) -> Pairs:
        gradients, variables = _unzipped(pairs)
        self._updates.clock.variable = self.iterations
        reduced = self._updates.before_applying(gradients, variables)
        return list(zip(reduced, variables, strict=True))

    def _aggregate(self, pairs: Any, stock: Any) -> Any:
        """A loss scaler gets here before its check, and so all ranks check the same numbers."""
        pairs, updates = self._prepared(pairs), self._updates
        all_own = updates.method.keeps_gradients
        local = [
            g for g, v in pairs if g is not None and (all_own or identity_of(v) in known_local)
        ]
        may_differ = updates.pipeline.has_local() or local
        if may_differ and vars(self).get("_is_wrapped_by_loss_scale_optimizer"):
            finite = [tf.reduce_all(tf.math.is_finite(getattr(g, "values", g))) for g in local]
            overflows = updates.method.any_rank(tf.logical_not(tf.reduce_all([True, *finite])))
            pairs[0] = (_spoilt_if(overflows, pairs[0][0]), pairs[0][1])
        with within_rank():
            return stock(pairs)

    def _apply(self, pairs: Any, aggregates: bool, *arguments: Any, **options: Any) -> Any:
        pairs = self._prepared(pairs) if aggregates else list(pairs)
        gradients, variables = _unzipped(pairs)
        stock, self._updates.clock.variable = super().apply_gradients, self.iterations

        def apply() -> Any:
            note_reduced([True] * len(pairs), variables, by=self._updates)  # for the stock hook
            try:
                return stock(pairs, *arguments, **options)
            finally:
                take_notes(variables)

        take_notes(variables)
        return self._updates.update(
            gradients, variables, apply, lambda: self.iterations.assign_add(1)
        )


class _New(_Outer):
    @plain_python
    def finalize_variable_values(self, var_list: Any) -> None:
        """`fit` ends with this."""
        self._updates.finalize(self, var_list, super().finalize_variable_values)

    @plain_python
    def compute_gradients(self, loss: Any, var_list: Any, tape: Any = None) -> Pairs:
        return self._reduced(super().compute_gradients(loss, var_list, tape), tape)

    @plain_python
    def _compute_gradients(
        self, loss: Any, var_list: Any, grad_loss: Any = None, tape: Any = None
    ) -> Pairs:
        return self._reduced(
            tape_gradients(loss, var_list, grad_loss, tape, lambda same: same), tape
        )

    @plain_python
    def get_gradients(self, loss: Any, params: Any) -> list[Tensor]:
        variables = tf.nest.flatten(params)
        return self._updates.after_computing(tf.gradients(loss, variables), variables)

    @plain_python
    def aggregate_gradients(self, grads_and_vars: Any) -> Any:
        return self._aggregate(grads_and_vars, super().aggregate_gradients)

    @plain_python
    def apply_gradients(
        self,
        grads_and_vars: Any,
        name: str | None = None,
        skip_gradients_aggregation: bool = False,
        **kwargs: Any,
    ) -> Any:
        skips = skip_gradients_aggregation or not kwargs.get(
            "experimental_aggregate_gradients", True
        )
        return self._apply(grads_and_vars, not skips, name, skip_gradients_aggregation, **kwargs)


class _OldOuter(_Outer):
    @property
    def variables(self) -> Variables:
        return Variables(super().variables())


class _Old(_OldOuter):
    @plain_python
    def compute_gradients(self, loss: Any, var_list: Any, tape: Any = None) -> Pairs:
        return self._compute_gradients(loss, var_list, tape=tape)

    @plain_python
    def _compute_gradients(
        self, loss: Any, var_list: Any, grad_loss: Any = None, tape: Any = None
    ) -> Pairs:
        return self._reduced(super()._compute_gradients(loss, var_list, grad_loss, tape), tape)

    @plain_python
    def get_gradients(self, loss: Any, params: Any) -> list[Tensor]:
        own = super().get_gradients(loss, params)
        with own[0].graph.as_default():
            return self._updates.after_computing(own, tf.nest.flatten(params))

    @plain_python
    def _aggregate_gradients(self, grads_and_vars: Any) -> Any:
        return self._aggregate(grads_and_vars, super()._aggregate_gradients)

    @plain_python
    def apply_gradients(
        self,
        grads_and_vars: Any,
        name: str | None = None,
        experimental_aggregate_gradients: bool = True,
    ) -> Any:
        aggregates = experimental_aggregate_gradients
        return self._apply(grads_and_vars, aggregates, name, aggregates)


def _spoilt_if(condition: Tensor, gradient: Tensor) -> Tensor:
    if isinstance(gradient, tf.IndexedSlices):
        values = _spoilt_if(condition, gradient.values)
        return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)
    return tf.where(condition, tf.constant(float("nan"), gradient.dtype), gradient)


def _unzipped(pairs: Any) -> tuple[list[Tensor], list[Any]]:
    listed = list(pairs)
    return [gradient for gradient, _ in listed], [variable for _, variable in listed]
