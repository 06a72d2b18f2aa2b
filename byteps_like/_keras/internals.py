"""All that touches the private names of Keras, but for those in `feed_internals.py`.

Checked on Keras 2.15, 3.8 and 3.16, and on tf_keras 2.18 and 2.22. For Keras 3.9 to 3.15 the source
was compared.
"""

import contextlib
import functools
import importlib
import inspect
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from byteps_like._keras import keras3
from byteps_like._keras.backend import Scope, backend
from byteps_like._keras.versions import legacy_keras, tensorflow
from byteps_like._supported import numbers

_Function = Callable[..., Any]

# The methods that this package overrides or replaces.
APPLY = "_backend_apply_gradients"  # of Keras 3's optimizers
UPDATE = "_backend_update_step"  # the part of that which follows accumulation and clipping
OVERWRITE = "_overwrite_variables_directly_with_gradients"
COMPUTE = "_compute_gradients"  # of tf_keras's optimizers; older programs call it too
AGGREGATE = "_aggregate_gradients"  # of tf_keras's legacy optimizers
MOMENTS, LEGACY_MOMENTS = "_moments", "_sync_calculate_mean_and_var"  # of batch normalisation

# The attributes of callbacks that a backup keeps.
HAS_SWAPPED = "_ema_weights_in_model"  # of SwapEMAWeights
CHECKPOINT_COUNTS = "_batches_seen_since_last_saving", "_last_batch_seen"  # of ModelCheckpoint

IS_PLAIN_COPY = "_byteps_like_is_lost_copy"  # marks a plain copy of a wrapped optimizer
_IS_ALONE = "_byteps_like_is_alone"  # marks a model that Keras must not wrap in DDP


def is_before(*version: int) -> bool:
    return keras3.IS_INSTALLED and numbers(keras3.VERSION) < version


_this_thread = threading.local()


@functools.cache
def private_module(name: str) -> Any:
    """A private module of Keras 3."""
    return importlib.import_module(f"keras.src.{name}")


def overrides(name: str) -> _Function:
    """Makes a mixin's method override `name`. It gets the inherited method after `self`."""

    class Override:
        def __init__(self, method: _Function) -> None:
            self._method = method

        def __set_name__(self, mixin: type, own_name: str) -> None:
            def hook(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
                stock = getattr(super(mixin, owner), name, None)
                return self._method(owner, stock, *args, **kwargs)

            delattr(mixin, own_name)
            setattr(mixin, name, backend.untraced(hook))

    return Override


def replaces(kind: Any, name: str) -> Callable[[_Function], None]:
    """Puts a function in place of a class's method. It gets that method as its first argument."""
    stock = getattr(kind, name)

    def install(function: _Function) -> None:
        def call(*args: Any, **kwargs: Any) -> Any:
            return function(stock, *args, **kwargs)

        if name == "__init__":  # Keras reads the arguments of a layer from its signature
            vars(call)["__signature__"] = inspect.signature(stock)
        setattr(kind, name, functools.wraps(stock)(call))

    return install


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


def global_seed_state(makes: bool) -> Any:
    """What `keras.random` draws from when it is given no seed; None until its first such draw."""
    seeds = private_module("random.seed_generator")
    if makes or private_module("backend.common.global_state").get_global_attribute(
        "global_seed_generator"
    ):
        return seeds.global_seed_generator().state
    return None


def stateless_values() -> dict[int, Any] | None:
    """In a `StatelessScope`, the variables' values by their ids. A change to it takes effect."""
    scope = private_module("backend.common.stateless_scope").get_stateless_scope()
    return None if scope is None else scope.state_mapping


@contextlib.contextmanager
def outside_stateless_scopes() -> Iterator[None]:
    state = private_module("backend.common.global_state")
    scope = state.get_global_attribute("stateless_scope")
    state.set_global_attribute("stateless_scope", None)
    try:
        yield
    finally:
        state.set_global_attribute("stateless_scope", scope)


def is_learning_shapes() -> bool:
    return bool(private_module("backend.common.symbolic_scope").in_symbolic_scope())


def attach_state(model: Any) -> None:
    """Gives the variables their values back, which Keras takes away during an epoch on JAX."""
    if backend.name == "jax":
        (getattr(model, "state_sync", None) or model.jax_state_sync)()


def is_fit_failing() -> bool:
    """Whether an error is leaving `fit`, which on JAX still finalizes the optimizer."""
    return sys.exc_info()[0] is not None and locals_of("fit").get("training_finished") is False


def outputs_of(result: Any) -> Any:
    """The model's outputs, in what a `predict_function` returns."""
    return result[0] if backend.name == "jax" else result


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


def skip_ddp_if(is_distributed: Callable[[Any], bool]) -> None:
    """Keeps Keras from wrapping such a model in DDP, and from adding up its metrics.

    Keras does both, on PyTorch, whenever `torch.distributed` is initialized.
    """
    if not hasattr(keras3.Model, "_initialize_ddp"):
        return
    base = next(each for each in keras3.Model.__mro__[::-1] if hasattr(each, "get_metrics_result"))

    def skips(model: Any) -> bool:
        return getattr(model, _IS_ALONE, False) or is_distributed(model)

    @replaces(keras3.Model, "_initialize_ddp")
    def wrap(stock: Any, model: Any) -> None:
        if skips(model):
            vars(model)["ddp_model"] = None
        else:
            stock(model)

    @replaces(keras3.Model, "get_metrics_result")
    def results(stock: Any, model: Any) -> Any:
        return (base.get_metrics_result if skips(model) else stock)(model)


def without_ddp(model: Any) -> Scope:
    """A scope in which a model that Keras has wrapped in DDP makes no exchanges for that."""
    if backend.name != "torch":
        return contextlib.nullcontext()
    return with_attributes(model, ddp_model=None, **{_IS_ALONE: True})


def is_in_ddp(model: Any) -> bool:
    return getattr(model, "ddp_model", None) is not None


def on_own_divisor(package: Any, note: Callable[[], None]) -> None:
    """Calls `note` when that Keras makes a loss whose divisor depends on the batch's values."""

    def in_keras_3(stock: Any, sample_weight: Any, mask: Any, dtype: Any, reduction: Any) -> Any:
        by_weights = reduction == "mean_with_sample_weight"
        is_mean = by_weights or reduction in ("mean", "sum_over_batch_size")
        if (is_mean and mask is not None) or (by_weights and sample_weight is not None):
            note()
        return stock(sample_weight, mask, dtype, reduction)

    def in_keras_2(stock: Any, losses: Any, sw: Any, mask: Any, reduction: Any) -> Any:
        if mask is not None and reduction in ("auto", "sum_over_batch_size"):
            note()
        return stock(losses, sw, mask, reduction)

    if package.__name__ == "tf_keras" or not keras3.IS_INSTALLED:
        module = importlib.import_module(f"{package.__name__}.src.utils.losses_utils")
        replaces(module, "apply_valid_mask")(in_keras_2)
    else:
        replaces(private_module("losses.loss"), "apply_mask")(in_keras_3)


def all_layers(model: Any) -> list[Any]:
    return list(model._flatten_layers())


def so_far(model: Any, listing: str = "weights") -> list[Any]:
    """That list of the model's variables. Keras 2 refuses it until a `Sequential` is built."""
    try:
        return list(getattr(model, listing))
    except ValueError as error:
        if "have not yet been created" not in str(error):
            raise
        return []


def own_weights(layer: Any) -> list[Any]:
    """The layer's weights, without those of the layers inside it."""
    state = vars(layer)
    names = "_trainable_variables", "_non_trainable_variables"
    if not isinstance(layer, keras3.Layer):
        names = "_trainable_weights", "_non_trainable_weights"
    return [weight for name in names for weight in state.get(name, ())]


def is_table(weight: Any) -> bool:
    """Whether it is a vocabulary or hash table, which tf_keras lists among the weights."""
    return hasattr(weight, "get_tensors")


def forget_vocabulary_size(layer: Any) -> None:
    """Lets the layer take a vocabulary of another size than its last."""
    if "_frozen_vocab_size" in vars(layer):
        layer._frozen_vocab_size = None


def tokens_of(lookup: Any) -> Any:
    """A lookup's tokens by index, without the special ones. They need not be UTF-8."""
    keys, values = (each.numpy() for each in lookup.lookup_table.export())
    tokens, indices = (values, keys) if lookup.invert else (keys, values)
    return tokens[np.argsort(indices)]


def set_tokens(lookup: Any, tokens: Any) -> None:
    forget_vocabulary_size(lookup)
    lookup.lookup_table = lookup._lookup_table_from_tokens(tokens)
    lookup._record_vocabulary_size()


@contextlib.contextmanager
def one_step_at_a_time(model: Any) -> Iterator[None]:
    """Runs single steps, whatever `steps_per_execution` is."""
    steps = model.steps_per_execution if isinstance(model, keras3.Model) else None
    variable = vars(model).get("_steps_per_execution")  # tf_keras's
    with contextlib.ExitStack() as undo:
        if steps not in (None, 1):
            functions = _single_step_functions(model) if backend.name == "jax" else {}
            undo.enter_context(with_attributes(model, steps_per_execution=1, **functions))
        elif variable is not None and backend.is_eager():
            undo.callback(variable.assign, variable.numpy())
            variable.assign(1)
        yield


def with_other_step(model: Any, name: str, replace: Callable[[_Function], _Function]) -> Any:
    """A stand-in for the model, from which TensorFlow's Keras makes a step function without XLA.

    Its method `name` is `replace` of the model's. The model cannot be changed instead: Keras saves
    its `jit_compile`, and some step functions look at the model only once they are traced.
    """

    class StandIn:
        jit_compile = False

        def __getattr__(self, wanted: str) -> Any:
            if wanted == "_make_function":
                return functools.partial(keras3.Model._make_function, self)
            return replace(getattr(model, name)) if wanted == name else getattr(model, wanted)

        def __setattr__(self, changed: str, value: Any) -> None:
            setattr(model, changed, value)

    return StandIn()


def diverting_gradients(optimizer: Any, take: _Function) -> Scope:
    """A scope in which Keras 3's own `train_step` gives its pairs to `take` instead."""
    return with_attributes(optimizer, apply_gradients=take)


def _single_step_functions(model: Any) -> dict[str, Any]:
    """On JAX a step function is made for its number of steps. These stay with the stock ones."""
    functions = {}
    for name in ("test_function", "predict_function"):
        (make := getattr(model, f"make_{name}"))()
        kept = vars(getattr(model, name))
        if "single_step" not in kept:
            with with_attributes(model, steps_per_execution=1, **{name: None}):
                make()
                kept["single_step"] = getattr(model, name)
        functions[name] = kept["single_step"]
    return functions


def reduced_axes_of(batch_norm: Any) -> list[int]:
    return list(batch_norm._reduction_axes)


def loading_of(batches: Any) -> tuple[int, int]:
    """The number of threads and the length of the queue that a PyDataset asks for."""
    return max(getattr(batches, "_workers", 1), 1), getattr(batches, "_max_queue_size", 2)


def in_listed_order(model: Any, results: dict[str, Any]) -> dict[str, Any]:
    """The results in the order of `evaluate`'s list. An older Keras 3 sorts its own by name."""
    if len(results) < 2 or not isinstance(model, keras3.Model):
        return results
    return {key: results[key] for key in model._flatten_metrics_in_order({k: k for k in results})}


def build_on(model: Any, batch: Any) -> None:
    model._symbolic_build(data_batch=batch)


def set_first_epoch(model: Any, epoch: int | None) -> None:
    """From `on_train_begin`, this overrides the `initial_epoch` of Keras 3's `fit`."""
    model._initial_epoch = epoch


class TrainBatchHooks:
    """Gives `on_batch_end` a group's last step. Tells tf_keras that it needs no other batches."""

    def on_train_batch_end(self: Any, batch: int, logs: Any = None) -> None:
        # This may run in another thread, where `self.model` would disturb the steps on JAX.
        self.on_batch_end(last_step_of(vars(self).get("_model"), batch), logs)

    vars(on_train_batch_end)["_is_default"] = True  # or Keras 3 would always wait for it

    def _implements_train_batch_hooks(self) -> bool:
        return True

    def _implements_test_batch_hooks(self) -> bool:
        return False

    _implements_predict_batch_hooks = _implements_test_batch_hooks


def last_step_of(model: Any, batch: int) -> int:
    """A group's last step, from what `on_train_batch_end` got. Before 3.11 that is its first."""
    is_first = is_before(3, 11) and isinstance(model, keras3.Model)
    return int(batch + model.steps_per_execution - 1) if is_first else batch


def locals_of(method: str, model: Any = None) -> dict[str, Any]:
    """The local variables of Keras's innermost call of that method; empty if there is none."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        is_keras = str(frame.f_globals.get("__name__")).startswith(("keras.", "tf_keras."))
        is_the_method = is_keras and frame.f_code.co_name == method
        if is_the_method and (model is None or frame.f_locals.get("self") is model):
            return dict(frame.f_locals)
    return {}


@contextlib.contextmanager
def with_attributes(owner: Any, **values: Any) -> Iterator[None]:
    state = vars(owner)
    earlier = {name: state[name] for name in values if name in state}
    state.update(values)
    try:
        yield
    finally:
        for name in values:
            del state[name]
        state.update(earlier)
