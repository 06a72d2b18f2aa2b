"""All that touches the private names of Keras. Checked on Keras 3.16 and tf_keras 2.22."""

import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras.src.backend.common import global_state
from keras.src.random import seed_generator
from keras.src.utils import tracking

from byteps_like._keras.versions import legacy_keras

_Function = Callable[..., Any]

# The methods that this package overrides or replaces.
APPLY = "_backend_apply_gradients"  # of Keras 3's optimizers
OVERWRITE = "_overwrite_variables_directly_with_gradients"
COMPUTE = "_compute_gradients"  # of tf_keras's optimizers; older programs call it too
AGGREGATE = "_aggregate_gradients"  # of tf_keras's legacy optimizers
CHOOSE_JIT = "_resolve_auto_jit_compile"  # of Keras 3's models
MOMENTS, LEGACY_MOMENTS = "_moments", "_sync_calculate_mean_and_var"  # of batch normalisation

# The attributes of callbacks that a backup keeps.
HAS_SWAPPED = "_ema_weights_in_model"  # of SwapEMAWeights
CHECKPOINT_COUNTS = "_batches_seen_since_last_saving", "_last_batch_seen"  # of ModelCheckpoint

IS_PLAIN_COPY = "_byteps_like_is_lost_copy"  # marks a plain copy of a wrapped optimizer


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
            setattr(mixin, name, tf.autograph.experimental.do_not_convert(hook))

    return Override


def replaces(kind: Any, name: str) -> Callable[[_Function], None]:
    """Puts a function in place of a class's method. It gets that method as its first argument."""
    stock = getattr(kind, name)

    def install(function: _Function) -> None:
        def call(*args: Any, **kwargs: Any) -> Any:
            return function(stock, *args, **kwargs)

        setattr(kind, name, functools.wraps(stock)(call))

    return install


def without_tracking() -> contextlib.AbstractContextManager[None]:
    """Lets a copied list be filled without registering its variables a second time."""
    scope: contextlib.AbstractContextManager[None] = tracking.DotNotTrackScope()
    return scope


def mend_copy(optimizer: Any) -> None:
    """Makes a copied optimizer track its own variables, under the current strategy."""
    state = vars(optimizer)
    state.pop(IS_PLAIN_COPY, None)
    if isinstance(optimizer, keras.optimizers.Optimizer):
        state["_tracker"].stored_ids["variables"] = set(map(id, state["_variables"]))
        state["_distribution_strategy"] = tf.distribute.get_strategy()


def set_path(variable: Any, path: str) -> None:
    variable._path = path


def rate_of(optimizer: Any) -> Any:
    """The learning rate as it was given: a variable, schedule, function, number or tensor."""
    state = vars(optimizer)
    legacy = state.get("_hyper", {}).get("learning_rate")
    return state.get("_learning_rate", state.get("_lr", legacy))


def trained_by(optimizer: Any) -> list[Any]:
    """The variables that it is built for. Empty for tf_keras, which does not keep them."""
    return list(vars(optimizer).get("_trainable_variables", ()))


def places_built_for(optimizer: Any, variables: Mapping[str, Any]) -> list[str] | None:
    """Keys of the variables, in the optimizer's order. None if it is unbuilt, or for others."""
    state = vars(optimizer)
    names = "_trainable_variables_indices", "_index_dict", "_slots"
    keys = next((list(state[name]) for name in names if state.get(name)), [])
    inner = {key: v.value if isinstance(v, keras.Variable) else v for key, v in variables.items()}
    places = {getattr(v, "_unique_id", None): key for key, v in reversed(inner.items())}
    return [places[key] for key in keys] if keys and places.keys() >= set(keys) else None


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


def clipping_after(optimizer: Any, prepare: _Function) -> contextlib.AbstractContextManager[None]:
    """A scope in which a Keras 3 optimizer passes gradients through `prepare` before clipping."""
    clip = optimizer._clip_gradients
    return _with_attributes(optimizer, _clip_gradients=lambda grads: clip(prepare(grads)))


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
    if makes or global_state.get_global_attribute(seed_generator.GLOBAL_SEED_GENERATOR):
        return seed_generator.global_seed_generator().state
    return None


def all_layers(model: Any) -> list[Any]:
    return list(model._flatten_layers())


def own_weights(layer: Any) -> list[Any]:
    """The layer's weights, without those of the layers inside it."""
    state = vars(layer)
    names = "_trainable_variables", "_non_trainable_variables"
    if not isinstance(layer, keras.Layer):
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
    """Runs single steps, whatever `steps_per_execution` is. That causes no new trace."""
    steps = model.steps_per_execution if isinstance(model, keras.Model) else None
    variable = vars(model).get("_steps_per_execution")  # tf_keras's
    with contextlib.ExitStack() as undo:
        if steps not in (None, 1):
            undo.enter_context(_with_attributes(model, steps_per_execution=1))
        elif variable is not None and tf.executing_eagerly():
            undo.callback(variable.assign, variable.numpy())
            variable.assign(1)
        yield


def reduced_axes_of(batch_norm: Any) -> list[int]:
    return list(batch_norm._reduction_axes)


def loading_of(batches: Any) -> tuple[int, int]:
    """The number of threads and the length of the queue that a PyDataset asks for."""
    return max(getattr(batches, "_workers", 1), 1), getattr(batches, "_max_queue_size", 2)


def build_on(model: Any, batch: Any) -> None:
    model._symbolic_build(data_batch=batch)


def set_first_epoch(model: Any, epoch: int | None) -> None:
    """From `on_train_begin`, this overrides the `initial_epoch` of Keras 3's `fit`."""
    model._initial_epoch = epoch


class TrainBatchHooks:
    """Tells tf_keras that a callback needs the batches of training, and no others."""

    def _implements_train_batch_hooks(self) -> bool:
        return True

    def _implements_test_batch_hooks(self) -> bool:
        return False

    _implements_predict_batch_hooks = _implements_test_batch_hooks


def locals_of(method: str, model: Any) -> dict[str, Any]:
    """The local variables of Keras's innermost call of that method; empty if there is none."""
    frame = inspect.currentframe()
    while frame is not None:
        is_keras = str(frame.f_globals.get("__name__")).startswith(("keras.", "tf_keras."))
        if is_keras and frame.f_code.co_name == method and frame.f_locals.get("self") is model:
            return dict(frame.f_locals)
        frame = frame.f_back
    return {}


class Feed:
    """What gives a running `fit` or `evaluate` its batches, from that call's local variables."""

    def __init__(self, known: Mapping[str, Any]) -> None:
        self._epochs: Any = known.get("epoch_iterator")  # Keras 3's
        self._handler = known.get("data_handler")  # tf_keras's
        self.is_current, self.is_legacy = self._epochs is not None, self._handler is not None

    @property
    def dataset(self) -> Any:
        """The data set that Keras made of the input. None in a v1 graph and most strategies."""
        found = getattr(self._epochs, "_distributed_dataset", getattr(self._handler, "_dataset", 0))
        return found if isinstance(found, tf.data.Dataset) and tf.executing_eagerly() else None

    def steps(self) -> int | None:
        """The most steps that an epoch has, if Keras knows that."""
        steps = getattr(self._epochs, "num_batches", getattr(self._handler, "inferred_steps", None))
        return None if steps is None else int(steps)

    def steps_at_once(self) -> int:
        if self._handler is not None:
            return int(self._handler._steps_per_execution.numpy())
        return int(getattr(self._epochs, "steps_per_execution", 1))

    def forget_length(self) -> None:
        """Lets a later epoch have another length than the first had."""
        if self._epochs is not None:
            self._epochs._num_batches = None
        elif self._handler is not None:
            self._handler._inferred_steps = self._handler._infer_steps(
                self._handler._steps_per_epoch, self._handler._dataset
            )

    def end_after(self, steps: int) -> None:
        """Ends this epoch of tf_keras's."""
        vars(self._handler)["_inferred_steps"] = steps

    def batches(self) -> Any:
        """What Keras 3 iterates over."""
        return self._epochs._get_iterator()

    def skip_steps(self, skipped: int, reads_them: bool) -> None:
        """Begins Keras 3's next epoch at that step. Unless it `reads_them`, the data does too."""
        epochs = self._epochs

        def rest_of_epoch() -> Iterator[Any]:
            del epochs._enumerate_iterator
            at_once, steps = epochs.steps_per_execution, epochs._enumerate_iterator()
            for _, _, iterator in itertools.islice(steps, skipped // at_once):
                for _ in range(at_once if reads_them else 0):
                    iterator.get_next_as_optional()
            ahead = 0 if reads_them else skipped % at_once
            for first, last, iterator in steps:
                yield first + ahead, last + ahead, iterator

        epochs._enumerate_iterator = rest_of_epoch

    def replace(self, dataset: Any) -> None:
        """Replaces the data set by one that has the same elements."""
        name = "_dataset" if self._epochs is None else "_distributed_dataset"
        setattr(self._epochs or self._handler, name, dataset)

    def replaced(self, dataset: Any) -> contextlib.AbstractContextManager[None]:
        """A scope in which Keras goes through `dataset` to its end, a step at a time."""
        if self._epochs is not None:
            unlimited = {"_num_batches": None, "steps_per_epoch": None, "steps_per_execution": 1}
            return _with_attributes(self._epochs, _distributed_dataset=dataset, **unlimited)
        unknown = {"_inferred_steps": None, "_infer_steps": lambda *_: None}
        return _with_attributes(self._handler, _dataset=dataset, **unknown)


@contextlib.contextmanager
def _with_attributes(owner: Any, **values: Any) -> Iterator[None]:
    state = vars(owner)
    earlier = {name: state[name] for name in values if name in state}
    state.update(values)
    try:
        yield
    finally:
        for name in values:
            del state[name]
        state.update(earlier)
