"""The private parts of Keras's optimizers.

Checked on the same versions as `internals.py`.
"""

import contextlib
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from byteps_like._keras import keras3
from byteps_like._keras.backend import Scope, backend
from byteps_like._keras.internals import is_before, private_module, replaces, with_attributes
from byteps_like._keras.versions import legacy_keras, tensorflow

_Function = Callable[..., Any]

# The methods that this package overrides or replaces.
APPLY = "_backend_apply_gradients"  # of Keras 3's optimizers
UPDATE = "_backend_update_step"  # the part of that which follows accumulation and clipping
OVERWRITE = "_overwrite_variables_directly_with_gradients"
COMPUTE = "_compute_gradients"  # of tf_keras's optimizers; older programs call it too
AGGREGATE = "_aggregate_gradients"  # of tf_keras's legacy optimizers

IS_PLAIN_COPY = "_byteps_like_is_lost_copy"  # marks a plain copy of a wrapped optimizer

_this_thread = threading.local()


def without_tracking() -> Scope:
    """Lets a copied list be filled without registering its variables a second time."""
    if not keras3.IS_INSTALLED:
        return contextlib.nullcontext()
    scope: Scope = private_module("utils.tracking").DotNotTrackScope()
    return scope


def mend_copy(optimizer: Any) -> None:
    """Makes a copied optimizer track its own variables, under the current strategy."""
    state = vars(optimizer)
    state.pop(IS_PLAIN_COPY, None)
    if isinstance(optimizer, keras3.Optimizer):
        state["_tracker"].stored_ids["variables"] = set(map(id, state["_variables"]))
        if "_distribution_strategy" in state:
            state["_distribution_strategy"] = tensorflow().distribute.get_strategy()


def set_path(variable: Any, path: str) -> None:
    variable._path = path


def rate_of(optimizer: Any) -> Any:
    """The learning rate as it was given: a variable, schedule, function, number or tensor."""
    state = vars(optimizer)
    legacy = state.get("_hyper", {}).get("learning_rate")
    return state.get("_learning_rate", state.get("_lr", legacy))


def trained_by(optimizer: Any) -> list[Any]:
    """The variables that it is built for. Empty for tf_keras, which does not keep them."""
    if isinstance(optimizer, keras3.LossScaleOptimizer):  # before 3.12 it does not keep them
        optimizer = optimizer.inner_optimizer
    return list(vars(optimizer).get("_trainable_variables", ()))


def places_built_for(optimizer: Any, variables: Mapping[str, Any]) -> list[str] | None:
    """Keys of the variables, in the optimizer's order. None if it is unbuilt, or for others."""
    if isinstance(optimizer, keras3.LossScaleOptimizer):  # in 3.8 it does not record them itself
        optimizer = optimizer.inner_optimizer if optimizer.built else optimizer
    state = vars(optimizer)
    names = "_trainable_variables_indices", "_index_dict", "_slots"
    keys = next((list(state[name]) for name in names if state.get(name)), [])
    places = {_key_of(each): key for key, each in reversed(list(variables.items()))}
    return [places[key] for key in keys] if keys and places.keys() >= set(keys) else None


def _key_of(variable: Any) -> object:
    """The key under which an optimizer keeps a variable's slots."""
    if backend.name != "tensorflow":
        return id(variable)
    return getattr(backend.backing(variable), "_unique_id", None)


def accumulators_of(optimizer: Any) -> list[Any]:
    """The variables in which `gradient_accumulation_steps` adds gradients up."""
    return [each for each in vars(optimizer).get("_accumulated_gradients", ()) if each is not None]


def scale_state(optimizer: Any) -> list[Any]:
    """The variables of tf_keras's dynamic loss scale, which its optimizer does not list."""
    scalers = legacy_keras().mixed_precision.LossScaleOptimizer
    if not (isinstance(optimizer, scalers) and optimizer.dynamic):
        return []
    return [optimizer._loss_scale.current_loss_scale, optimizer._loss_scale.counter]


def core_of(variable: Any) -> Any:
    """What tf_keras's mixed precision wraps; or for one device's copy, the mirrored variable."""
    core = vars(variable).get("_variable", variable)
    container = getattr(core, "_distributed_container", None)
    return core if container is None else container()


def rename(optimizer: Any, name: str) -> None:
    vars(optimizer)["_name" if "_name" in vars(optimizer) else "name"] = name


def has_slots(optimizer: Any) -> bool:
    return any(vars(optimizer).get(name) for name in ("built", "_built", "_hypers_created"))


def make_slots(optimizer: Any, variables: Sequence[Any], is_built: bool) -> None:
    if hasattr(optimizer, "_create_all_weights"):  # a legacy one, which makes them one by one
        optimizer._create_all_weights(variables)
    elif not is_built:
        optimizer.build(variables)


def slots_for(optimizer: Any, variable: Any) -> list[Any]:
    state = vars(optimizer)
    if "_slots" in state:  # a legacy or a v1 optimizer
        found = []
        for name in optimizer.get_slot_names():
            with contextlib.suppress(KeyError):
                found.append(optimizer.get_slot(variable, name))
        return found
    # The others keep a list for each kind of slot, with an entry for each variable.
    places = state.get("_trainable_variables_indices") or state.get("_index_dict") or {}
    if not places or (place := places.get(optimizer._var_key(variable))) is None:
        return []
    others = "_variables", "_trackables", "_dependencies"
    lists = [each for name, each in state.items() if not name.endswith(others)]
    return [each[place] for each in lists if isinstance(each, list) and len(each) == len(places)]


def hyperparameters_of(optimizer: Any) -> list[Any]:
    """The rate and the other settings of an optimizer of tf_keras, which does not list them."""
    state = vars(optimizer)
    return [state.get("_learning_rate"), *(v for _, v in sorted(state.get("_hyper", {}).items()))]


def settable_rate_of(optimizer: Any) -> Any:
    """The learning rate, which is a variable unless the optimizer follows a schedule."""
    return vars(optimizer).get("_learning_rate", optimizer.learning_rate)


def momentums_of(optimizer: Any) -> list[Any]:
    return list(getattr(optimizer, "momentums", None) or getattr(optimizer, "_momentums", []))


def batch_counter_of(optimizer: Any) -> Any:
    """Keras 3's count of calls. Its public `iterations` counts only whole accumulations."""
    return optimizer._iterations


def counting_last(override: _Function) -> _Function:
    """Makes the count of calls advance after an override of `APPLY`, as it does since Keras 3.10.

    Until then the inherited method counted, which the override may skip, or follow with more work.
    """
    if not is_before(3, 10):
        return override

    def apply_and_count(optimizer: Any, stock: _Function, *args: Any) -> None:
        def uncounted(*given: Any) -> None:
            stock(*given)
            optimizer._iterations.assign_sub(1)

        override(optimizer, uncounted, *args)
        optimizer._iterations.assign_add(1)

    return apply_and_count


def clipping_after(optimizer: Any, prepare: _Function) -> Scope:
    """A scope in which a Keras 3 optimizer passes gradients through `prepare` before clipping."""
    clip = optimizer._clip_gradients
    return with_attributes(optimizer, _clip_gradients=lambda grads: clip(prepare(grads)))


def is_inside_scaler(optimizer: Any) -> bool:
    return bool(vars(optimizer).get("_is_wrapped_by_loss_scale_optimizer"))


def forget_scaler(optimizer: Any) -> None:
    """Removes from a copied optimizer what tf_keras's loss scaler left in the original."""
    if not vars(optimizer).pop("_is_wrapped_by_loss_scale_optimizer", False):
        return
    names = optimizer._self_unconditional_dependency_names
    for name in ("loss_scale", "base_optimizer"):
        names.pop(name, None)
    tracked = optimizer._self_unconditional_checkpoint_dependencies
    tracked[:] = [each for each in tracked if each.name in names]


def lists_wrappers_state() -> bool:
    """Whether a wrapped optimizer's `variables` has the wrapper's own variables too."""
    return backend.is_stateless and not getattr(_this_thread, "hides_state", False)


def without_wrappers_state() -> Scope:
    return with_attributes(_this_thread, hides_state=True)


def keep_wrappers_state_out_of_files() -> None:
    """Makes a saved optimizer the same on every back end, and loadable without this package."""

    def only_stock_variables(stock: Any, *args: Any, **kwargs: Any) -> Any:
        with without_wrappers_state():
            return stock(*args, **kwargs)

    for name in ("save_own_variables", "load_own_variables"):
        replaces(keras3.Optimizer, name)(only_stock_variables)
    for name in ("get_state_tree", "set_state_tree"):
        replaces(keras3.Model, name)(only_stock_variables)


def diverting_gradients(optimizer: Any, take: _Function) -> Scope:
    """A scope in which Keras 3's own `train_step` gives its pairs to `take` instead."""
    return with_attributes(optimizer, apply_gradients=take)
