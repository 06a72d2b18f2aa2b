"""Makes the new and the legacy optimizers of tf_keras, Keras 2, reduce their gradients."""

from typing import Any

import tensorflow as tf

from byteps_like._keras import internals, optimizer_internals
from byteps_like._keras.train.reduced import note_reduced, take_notes
from byteps_like._keras.train.subclassing import (
    Distributed,
    Finalizing,
    Pairs,
    Variables,
    subclass_in_place,
    unzipped,
)
from byteps_like._keras.train.updates import Updates
from byteps_like._keras.variables import is_local
from byteps_like._keras.versions import legacy_keras
from byteps_like.tensorflow._ops.graphs import Tensor, no_autograph, passing_on
from byteps_like.tensorflow._train.computing import Computing, tape_gradients
from byteps_like.tensorflow.distribute import within_rank

_Base: Any = object  # the stock class follows these in the order of lookup


def distribute_in_place(optimizer: Any, updates: Updates) -> None:
    is_new = isinstance(optimizer, legacy_keras().optimizers.Optimizer)
    if isinstance(optimizer, legacy_keras().mixed_precision.LossScaleOptimizer):
        distribute_in_place(optimizer.inner_optimizer, updates)
        mixin = _Outer if is_new else _OldOuter
    else:
        mixin = _New if is_new else _Old
    subclass_in_place(optimizer, [mixin], updates, distribute_in_place)


class _Outer(Distributed, _Base):
    def _aggregate(self, pairs: Any, stock: Any) -> Any:
        """Reduces before a loss scaler's check, so that all ranks check the same values."""
        updates = self._updates
        updates.clock.variable = self.iterations
        pairs = self._prepared(pairs)
        all_own = updates.method.keeps_gradients
        local = [g for g, v in pairs if g is not None and (all_own or is_local(v))]
        may_differ = updates.pipeline.has_local() or local
        if may_differ and optimizer_internals.is_inside_scaler(self):
            finite = [tf.reduce_all(tf.math.is_finite(getattr(g, "values", g))) for g in local]
            overflows = updates.method.any_rank(tf.logical_not(tf.reduce_all([True, *finite])))
            pairs[0] = (_nan_if(overflows, pairs[0][0]), pairs[0][1])
        with within_rank():
            return stock(pairs)

    def _apply(self, stock: Any, pairs: Any, aggregates: bool) -> Any:
        """Makes one update. `stock` is the optimizer's own method, and takes only the pairs."""
        self._updates.clock.variable = self.iterations
        pairs = self._prepared(pairs) if aggregates else list(pairs)
        gradients, variables = unzipped(pairs)

        def apply() -> Any:
            # For the stock hook, also where there is no gradient.
            given = [True if each is None else each for each in gradients]
            note_reduced(given, variables, by=self._updates)
            try:
                return stock(pairs)
            finally:
                take_notes(variables)

        take_notes(variables)
        return self._updates.update(
            gradients, variables, apply, lambda: self.iterations.assign_add(1)
        )


class _New(Finalizing, _Outer):
    @no_autograph
    def compute_gradients(self, loss: Any, var_list: Any, tape: Any = None) -> Pairs:
        return self._reduced(super().compute_gradients(loss, var_list, tape), tape)

    @internals.overrides(optimizer_internals.COMPUTE)
    def _compute(
        self, _: Any, loss: Any, var_list: Any, grad_loss: Any = None, tape: Any = None
    ) -> Pairs:
        own = tape_gradients(loss, var_list, grad_loss, tape, lambda same: same)
        return self._reduced(own, tape)

    @no_autograph
    def get_gradients(self, loss: Any, params: Any) -> list[Tensor]:
        variables = tf.nest.flatten(params)
        return self._updates.after_computing(tf.gradients(loss, variables), variables)

    @no_autograph
    def aggregate_gradients(self, grads_and_vars: Any) -> Any:
        return self._aggregate(grads_and_vars, super().aggregate_gradients)

    @passing_on
    def apply_gradients(self, convert: Any, grads_and_vars: Any, *args: Any, **kwargs: Any) -> Any:
        """Passes on only the arguments that were given, since a subclass may take fewer."""
        skips = args[1] if len(args) > 1 else kwargs.get("skip_gradients_aggregation")
        aggregates = not skips and kwargs.get("experimental_aggregate_gradients", True)
        stock = convert(super().apply_gradients)
        return self._apply(lambda pairs: stock(pairs, *args, **kwargs), grads_and_vars, aggregates)


class _OldOuter(_Outer):
    @property
    def variables(self) -> Variables:
        return Variables(super().variables())


class _Old(Computing, _OldOuter):
    @internals.overrides(optimizer_internals.COMPUTE)
    def _compute(
        self, stock: Any, loss: Any, var_list: Any, grad_loss: Any = None, tape: Any = None
    ) -> Pairs:
        return self._reduced(stock(loss, var_list, grad_loss, tape), tape)

    @no_autograph
    def get_gradients(self, loss: Any, params: Any) -> list[Tensor]:
        own = super().get_gradients(loss, params)
        with own[0].graph.as_default():
            return self._updates.after_computing(own, tf.nest.flatten(params))

    @internals.overrides(optimizer_internals.AGGREGATE)
    def _aggregate_pairs(self, stock: Any, grads_and_vars: Any) -> Any:
        return self._aggregate(grads_and_vars, stock)

    @passing_on
    def apply_gradients(self, convert: Any, grads_and_vars: Any, *args: Any, **kwargs: Any) -> Any:
        aggregates = kwargs.get("experimental_aggregate_gradients", len(args) < 2 or args[1])
        stock = convert(super().apply_gradients)
        return self._apply(lambda pairs: stock(pairs, *args, **kwargs), grads_and_vars, aggregates)


def _nan_if(condition: Tensor, gradient: Tensor) -> Tensor:
    if isinstance(gradient, tf.IndexedSlices):
        values = _nan_if(condition, gradient.values)
        return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)
    return tf.where(condition, tf.constant(float("nan"), gradient.dtype), gradient)
