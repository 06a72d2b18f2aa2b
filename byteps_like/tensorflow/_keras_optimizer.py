"""Makes a Keras 3 optimizer reduce its gradients before it clips and applies them.

The hooks are set on the instance. Its class stays the stock one, so a saved model loads anywhere.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from byteps_like import _job
from byteps_like._collectives import Sum
from byteps_like.errors import UsageError
from byteps_like.tensorflow._exchange import Tensor
from byteps_like.tensorflow._graphs import exchange_name, plain_python
from byteps_like.tensorflow._reduction import Reduction, take_note
from byteps_like.tensorflow.compression import Compression

_MARK = "_reduces_over_ranks"


def distribute(optimizer: Any, reduction: Reduction, name: str | None) -> Any:
    """Returns a new optimizer with the configuration and the state of `optimizer`."""
    if not isinstance(optimizer, keras.optimizers.Optimizer):
        kind = type(optimizer)
        raise UsageError(
            f"optimizer must be a Keras 3 optimizer, not {kind.__module__}.{kind.__name__}; with "
            "any other kind, use DistributedGradientTape"
        )
    _keep_loss_scalers_in_step()
    result = _hooked_copy(optimizer, reduction)
    if name is not None:
        result.name = name
    if optimizer.built:
        result.build(optimizer._trainable_variables)
        for new, old in zip(result.variables, optimizer.variables, strict=True):
            new.assign(old)
    else:
        result._iterations.assign(optimizer._iterations)
    return result


def _hooked_copy(optimizer: Any, reduction: Reduction) -> Any:
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        return type(optimizer)(
            _hooked_copy(optimizer.inner_optimizer, reduction),
            initial_scale=optimizer.initial_scale,
            dynamic_growth_steps=optimizer.dynamic_growth_steps,
            name=optimizer.name,
        )
    if isinstance(optimizer, keras.optimizers.MultiOptimizer):
        if optimizer.built:
            raise UsageError("wrap a MultiOptimizer before it is built: it shares its inner ones")
        copy = type(optimizer)(
            optimizer._optimizer_map, optimizer.loss_scale_factor, optimizer.name
        )
        _hook_apply(copy, reduction)
    else:
        copy = _from_config(optimizer)
        _hook_update(copy, reduction)
    vars(copy)[_MARK] = True
    return copy


def _from_config(optimizer: Any) -> Any:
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
    copy = type(optimizer).from_config(config)
    vars(copy).update({key: state[key] for key in state if key.startswith("_exclude_from_weight")})
    return copy


def _hook_update(optimizer: Any, reduction: Reduction) -> None:
    update, clip = optimizer._backend_apply_gradients, optimizer._clip_gradients

    @plain_python
    def reduce_and_update(gradients: Sequence[Tensor], variables: Sequence[Any]) -> None:
        reduce = _reducer(optimizer, reduction, variables)
        if not optimizer.gradient_accumulation_steps:
            update(reduce(gradients), variables)
            return
        # Keras clips only on the steps that apply what it has accumulated.
        vars(optimizer)["_clip_gradients"] = lambda accumulated: clip(reduce(accumulated))
        try:
            update(gradients, variables)
        finally:
            del vars(optimizer)["_clip_gradients"]

    vars(optimizer)["_backend_apply_gradients"] = reduce_and_update


def _hook_apply(optimizer: Any, reduction: Reduction) -> None:
    """For a MultiOptimizer, which leaves the updates to optimizers that it may not know yet."""
    apply = optimizer.apply

    @plain_python
    def reduce_and_apply(grads: Sequence[Tensor], trainable_variables: Any = None) -> None:
        if trainable_variables is not None and not optimizer.built:
            optimizer.build(trainable_variables)
        if optimizer.built:
            variables = trainable_variables or optimizer._trainable_variables
            grads = _reducer(optimizer, reduction, variables)(grads)
        apply(grads, trainable_variables)

    vars(optimizer)["apply"] = reduce_and_apply


def _reducer(
    optimizer: Any, reduction: Reduction, variables: Sequence[Any]
) -> Callable[[Sequence[Tensor]], list[Tensor]]:
    """Reduces the gradients of `variables`, but for those that a distributed tape has reduced."""
    # Keras has dropped the Nones by now. Ranks can compare theirs by the variables' fixed places.
    places = {
        position: optimizer._get_variable_index(variable)
        for position, variable in enumerate(variables)
        if not take_note(variable)
    }

    def reduce(gradients: Sequence[Tensor]) -> list[Tensor]:
        if all(gradients[position] is None for position in places):
            return list(gradients)
        everything = optimizer._trainable_variables
        by_place = {place: gradients[position] for position, place in places.items()}
        reduced = reduction.of_gradients(
            [by_place.get(i) for i in range(len(everything))], everything
        )
        return [reduced[places[i]] if i in places else own for i, own in enumerate(gradients)]

    return reduce


@functools.cache
def _keep_loss_scalers_in_step() -> None:
    """A rank that skipped a step alone would leave the others' gradients unmatched.

    `compile` and users put stock scalers around a distributed optimizer, where no wrapper can reach
    them, so the class itself is changed. Around any other optimizer it acts as before.
    """
    check_locally = keras.optimizers.LossScaleOptimizer.check_finite

    @plain_python
    def check_finite(scaler: Any, grads: Sequence[Tensor]) -> Tensor:
        finite = check_locally(scaler, grads)
        if _MARK not in vars(scaler.inner_optimizer) or _job.size() == 1:
            return finite
        name = exchange_name("", None, eager_name="loss scale")
        votes = Reduction(Sum, Compression.none, "").of_tensor(tf.cast(~finite, tf.int32), name)
        return tf.equal(votes, 0)

    keras.optimizers.LossScaleOptimizer.check_finite = check_finite
