"""Wraps an Optax transformation, so that it gets the ranks' average gradient."""

import functools
import sys
import traceback
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from byteps_like._arguments import whole_number
from byteps_like._core import job as _job
from byteps_like._core.arrays import checked_name
from byteps_like._core.compression import Codec, Compression
from byteps_like._core.operations import ADASUM, AVERAGE, SUM, Average, Op, code_of
from byteps_like._core.process_sets import ProcessSet, global_process_set
from byteps_like.errors import UsageError
from byteps_like.jax._check import count as _count
from byteps_like.jax._check.watcher import Watcher, is_wanted
from byteps_like.jax._collectives import push_pull
from byteps_like.jax._ops.jax_internals import is_eager

_Reducer = Callable[[Any], Any]

_ON_EVERY_PASS = (
    "with optax.MultiSteps, DistributedOptimizer exchanges the gradients of every pass; use its "
    "backward_passes_per_step instead, which exchanges once for each update"
)


def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    compression: Any = Compression.none,
    backward_passes_per_step: int = 1,
    *,
    op: Op = Average,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Returns an Optax transformation that gives `optimizer` the ranks' average gradient.

    Its state holds that of `optimizer`, and the count by which the ranks' weights are compared.
    With `backward_passes_per_step` a `MultiStepsState` holds that state, and only the mean of that
    many gradients is exchanged and applied.
    """
    optax = _optax()
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(
            f"optimizer must be an Optax transformation, such as optax.sgd(0.1), not {optimizer!r}"
        )
    passes = whole_number("backward_passes_per_step", backward_passes_per_step, 1)
    code = code_of(op)
    if code not in (AVERAGE, SUM, ADASUM):
        raise UsageError("an optimizer's op must be Average, Sum or Adasum")
    remembers = isinstance(compression, Codec) and (
        compression.error_feedback or compression.momentum
    )
    if remembers and not name:
        raise UsageError(
            "this compressor keeps a state for each gradient by its name; give each "
            'DistributedOptimizer a name of its own, such as name="model"'
        )
    name = checked_name(name) or "gradients"
    is_multi_steps = isinstance(optimizer, optax.MultiSteps)
    inner = optimizer if is_multi_steps else optax.with_extra_args_support(optimizer)
    reduce = functools.partial(push_pull, process_set=process_set)
    reduce_extra = functools.partial(
        reduce, name=f"{name}/extra", op=SUM if code == SUM else AVERAGE
    )

    watcher = Watcher(name, process_set)

    def init(params: Any) -> Any:
        _refuse_asynchronous()
        _check_wrappers()
        state = inner.init(params)
        if isinstance(state, optax.MultiStepsState):
            warnings.warn(_ON_EVERY_PASS, stacklevel=2)
        watcher.on_init(params)
        return _count.CountedState(state, jnp.zeros((), jnp.int32))

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> Any:
        _refuse_asynchronous()
        state = _with_count(state, watcher)
        count = state.update_count if is_eager() else _count.one_for_all(state.update_count)
        watcher.before_update(count, params, updates)
        tally = _tally(count, code, compression)
        both = reduce(_count.Tallied(updates, tally), name, code, compression=compression)
        reduced, count = both.gradients, _count.next_count(count, both.tally)
        shared = {  # sorted, since each may be an exchange
            key: reduced if key == "grad" and each is updates else _shared(key, each, reduce_extra)
            for key, each in sorted(extra.items())
        }
        changes, inner_state = inner.update(reduced, state.inner_state, params, **shared)
        if params is None:
            watcher.after_blind_update(count, changes)
        return changes, _count.CountedState(inner_state, count)

    wrapped = optax.GradientTransformationExtraArgs(init, update)
    return wrapped if passes == 1 else _accumulating(wrapped, passes, watcher)


def _optax() -> Any:
    """Imports it late, since Keras and the collectives do without it."""
    try:
        import optax
    except ModuleNotFoundError as error:
        if error.name != "optax":
            raise
        raise ModuleNotFoundError(
            'DistributedOptimizer needs Optax: pip install ".[jax]"', name="optax"
        ) from error
    return optax


def _with_count(state: Any, watcher: Watcher) -> _count.CountedState:
    """Also takes the plain transformation's state, as from the checkpoint of one process."""
    if isinstance(state, _count.CountedState):
        return state
    watcher.forget_initial()
    return _count.CountedState(state, jnp.zeros((), jnp.int32))


def _tally(count: Any, code: int, compression: Any) -> Any:
    """The count, in a form that outlives the gradients' reduction, or None."""
    if not is_wanted():
        return None
    if compression in (Compression.none, Compression.fp16, Compression.bf16):
        return _count.tally_of(count)
    # Other compressors would spoil it. They leave integers alone, but Adasum takes none.
    return None if code == ADASUM else _count.tally_of(count).astype(jnp.int32)


def _refuse_asynchronous() -> None:
    if _job.is_asynchronous():
        raise UsageError(
            "an Optax transformation does not own the weights, so it cannot keep them on the "
            "servers as asynchronous mode does; unset BYTEPS_ENABLE_ASYNC"
        )


def _check_wrappers() -> None:
    """Looks for the transformations whose `init` has called this one's."""
    optax = _optax()
    callers = {frame.f_code for frame, _ in traceback.walk_stack(sys._getframe())}
    if optax.apply_if_finite(optax.identity(), 0).init.__code__ in callers:
        raise UsageError(
            "around DistributedOptimizer, apply_if_finite would skip the exchange on some ranks "
            "only; write DistributedOptimizer(optax.apply_if_finite(...))"
        )
    if optax.MultiSteps.init.__code__ in callers:
        warnings.warn(_ON_EVERY_PASS, stacklevel=3)


def _shared(key: str, argument: Any, reduce: _Reducer) -> Any:
    """Makes the extra arguments that Optax itself defines the same on every rank."""
    if argument is None:
        return None
    if key in ("value", "grad"):
        return reduce(argument)
    if key in ("value_fn", "obj_fn"):
        return _shared_objective(argument, reduce)
    if key == "grad_fn":
        return functools.wraps(argument)(lambda *args, **kwargs: reduce(argument(*args, **kwargs)))
    return argument


def _shared_objective(function: Callable[..., Any], reduce: _Reducer) -> Callable[..., Any]:
    """The ranks' mean loss. Its gradient is their mean gradient, and not this rank's part of it."""

    @functools.wraps(function)  # Optax reads the signature
    def objective(params: Any, *args: Any, **kwargs: Any) -> Any:
        def own(point: Any) -> Any:
            return function(point, *args, **kwargs)

        def with_slope(points: Any, directions: Any) -> Any:
            value, gradient = reduce(jax.value_and_grad(own)(*points))
            products = jax.tree.map(lambda a, b: jnp.sum(a * b).real, gradient, *directions)
            return value, jnp.asarray(sum(jax.tree.leaves(products)), value.dtype)

        mean = jax.custom_jvp(lambda point: reduce(own(point)))
        mean.defjvp(with_slope)
        return mean(params)

    return objective


def _accumulating(inner: Any, passes: int, watcher: Watcher) -> Any:
    """As `optax.MultiSteps`, which however runs its inner update in every pass."""
    optax = _optax()

    def init(params: Any) -> Any:
        def zeros(each: Any) -> Any:
            return jnp.zeros_like(each, jnp.promote_types(jnp.result_type(each), jnp.float32))

        counts = jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32)  # two, so both can be donated
        return optax.MultiStepsState(*counts, inner.init(params), jax.tree.map(zeros, params))

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> Any:
        state = state._replace(inner_opt_state=_with_count(state.inner_opt_state, watcher))
        count = state.mini_step + 1
        means = jax.tree.map(lambda old, new: old + (new - old) / count, state.acc_grads, updates)

        def apply() -> Any:
            gradients = _cast_like(means, updates)
            changes, new = inner.update(gradients, state.inner_opt_state, params, **extra)
            return changes, state._replace(
                mini_step=jnp.zeros_like(count),
                gradient_step=optax.safe_increment(state.gradient_step),
                inner_opt_state=_cast_like(new, state.inner_opt_state),
                acc_grads=jax.tree.map(jnp.zeros_like, means),
            )

        def hold() -> Any:
            changes = jax.tree.map(jnp.zeros_like, jax.eval_shape(apply)[0])
            return changes, state._replace(mini_step=count, acc_grads=means)

        if is_eager():  # a cond would be compiled anew in each call
            return apply() if count >= passes else hold()
        return jax.lax.cond(count >= passes, apply, hold)

    return optax.GradientTransformationExtraArgs(init, update)


def _cast_like(tree: Any, model: Any) -> Any:
    return jax.tree.map(lambda each, old: jnp.asarray(each, jnp.result_type(old)), tree, model)
