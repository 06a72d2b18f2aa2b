"""The private parts of Keras that copying and finding state need.

Checked on Keras 3.16 and tf_keras 2.22.
"""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras.src.backend.common import global_state
from keras.src.random import seed_generator
from keras.src.utils import tracking

from byteps_like._keras.variables import backing
from byteps_like._keras.versions import legacy_keras

IS_LOST_COPY = "_byteps_like_is_lost_copy"  # of a wrapped optimizer
HAS_SWAPPED = "_ema_weights_in_model"  # of SwapEMAWeights
CHECKPOINT_COUNTS = "_batches_seen_since_last_saving", "_last_batch_seen"  # of ModelCheckpoint


def without_tracking() -> contextlib.AbstractContextManager[None]:
    """Or filling a copied list would register its variables with the optimizer a second time."""
    scope: contextlib.AbstractContextManager[None] = tracking.DotNotTrackScope()
    return scope


def mend_copy(optimizer: Any) -> None:
    state = vars(optimizer)
    state.pop(IS_LOST_COPY, None)
    if isinstance(optimizer, keras.optimizers.Optimizer):
        state["_tracker"].stored_ids["variables"] = set(map(id, state["_variables"]))
        state["_distribution_strategy"] = tf.distribute.get_strategy()


def set_path(variable: Any, path: str) -> None:
    variable._path = path


def rate_of(optimizer: Any) -> Any:
    """As it was given: a variable, a schedule, a function, a number or a tensor."""
    state = vars(optimizer)
    legacy = state.get("_hyper", {}).get("learning_rate")
    return state.get("_learning_rate", state.get("_lr", legacy))


def trained_by(optimizer: Any) -> list[Any]:
    """Only Keras 3 keeps the variables themselves."""
    return list(vars(optimizer).get("_trainable_variables", ()))


def places_built_for(optimizer: Any, variables: Mapping[str, Any]) -> list[str] | None:
    """Keys of the variables, in the optimizer's order. None if it is unbuilt, or for others."""
    state = vars(optimizer)
    names = "_trainable_variables_indices", "_index_dict", "_slots"
    keys = next((list(state[name]) for name in names if state.get(name)), [])
    places = {
        getattr(backing(v), "_unique_id", None): key for key, v in reversed([*variables.items()])
    }
    return [places[key] for key in keys] if keys and places.keys() >= set(keys) else None


def accumulators_of(optimizer: Any) -> list[Any]:
    """Of `gradient_accumulation_steps`."""
    return [each for each in vars(optimizer).get("_accumulated_gradients", ()) if each is not None]


def global_seed_state(makes: bool) -> Any:
    """What `keras.random` draws from when it is given no seed; None until its first such draw."""
    if makes or global_state.get_global_attribute(seed_generator.GLOBAL_SEED_GENERATOR):
        return seed_generator.global_seed_generator().state
    return None


def all_layers(model: Any) -> list[Any]:
    return list(model._flatten_layers())


def own_weights(layer: Any) -> list[Any]:
    """Without those of the layers inside it."""
    state = vars(layer)
    names = "_trainable_variables", "_non_trainable_variables"
    if not isinstance(layer, keras.Layer):
        names = "_trainable_weights", "_non_trainable_weights"
    return [weight for name in names for weight in state.get(name, ())]


def is_table(weight: Any) -> bool:
    """tf_keras lists a vocabulary or a hash table among the weights, though it is no variable."""
    return hasattr(weight, "get_tensors")


def forget_vocabulary_size(layer: Any) -> None:
    """Or the layer would refuse a vocabulary of another size than its last."""
    if "_frozen_vocab_size" in vars(layer):
        layer._frozen_vocab_size = None


def tokens_of(lookup: Any) -> Any:
    """In the order of their indices, and without the special ones. They need not be UTF-8."""
    keys, values = (each.numpy() for each in lookup.lookup_table.export())
    tokens, indices = (values, keys) if lookup.invert else (keys, values)
    return tokens[np.argsort(indices)]


def set_tokens(lookup: Any, tokens: Any) -> None:
    forget_vocabulary_size(lookup)
    lookup.lookup_table = lookup._lookup_table_from_tokens(tokens)
    lookup._record_vocabulary_size()


@contextlib.contextmanager
def one_step_at_a_time(model: Any) -> Iterator[None]:
    """Whatever `steps_per_execution` is. Neither Keras traces anew for this."""
    steps = model.steps_per_execution if isinstance(model, keras.Model) else None
    variable = vars(model).get("_steps_per_execution")  # tf_keras's
    with contextlib.ExitStack() as undo:
        if steps not in (None, 1):
            undo.enter_context(_with_attributes(model, steps_per_execution=1))
        elif variable is not None and tf.executing_eagerly():
            undo.callback(variable.assign, variable.numpy())
            variable.assign(1)
        yield


class Feed:
    """What gives a running `fit` or `evaluate` its batches, from that call's local variables."""

    def __init__(self, known: Mapping[str, Any]) -> None:
        self._epochs = known.get("epoch_iterator")  # Keras 3's
        self._handler = known.get("data_handler")  # tf_keras's

    @property
    def dataset(self) -> Any:
        """Keras makes one of any input. None in a v1 graph, and under most strategies."""
        found = getattr(self._epochs, "_distributed_dataset", getattr(self._handler, "_dataset", 0))
        return found if isinstance(found, tf.data.Dataset) and tf.executing_eagerly() else None

    def steps(self) -> int | None:
        """In an epoch, at most."""
        steps = getattr(self._epochs, "num_batches", getattr(self._handler, "inferred_steps", None))
        return None if steps is None else int(steps)

    def steps_at_once(self) -> int:
        if self._handler is not None:
            return int(self._handler._steps_per_execution.numpy())
        return int(getattr(self._epochs, "steps_per_execution", 1))

    def forget_length(self) -> None:
        """Keras would hold later epochs to the length that the first had."""
        if self._epochs is not None:
            self._epochs._num_batches = None
        elif self._handler is not None:
            self._handler._inferred_steps = self._handler._infer_steps(
                self._handler._steps_per_epoch, self._handler._dataset
            )

    def end_after(self, steps: int) -> None:
        """Ends this epoch of tf_keras's."""
        vars(self._handler)["_inferred_steps"] = steps

    def replace(self, dataset: Any) -> None:
        """By one that has the same elements."""
        name = "_dataset" if self._epochs is None else "_distributed_dataset"
        setattr(self._epochs or self._handler, name, dataset)

    def replaced(self, dataset: Any) -> contextlib.AbstractContextManager[None]:
        """Meanwhile Keras goes through `dataset` to its end, a step at a time."""
        if self._epochs is not None:
            unlimited = {"_num_batches": None, "steps_per_epoch": None, "steps_per_execution": 1}
            return _with_attributes(self._epochs, _distributed_dataset=dataset, **unlimited)
        unknown = {"_inferred_steps": None, "_infer_steps": lambda *_: None}
        return _with_attributes(self._handler, _dataset=dataset, **unknown)


@contextlib.contextmanager
def _with_attributes(owner: Any, **values: Any) -> Iterator[None]:
    earlier = {name: getattr(owner, name) for name in values}
    vars(owner).update(values)
    try:
        yield
    finally:
        vars(owner).update(earlier)


def scale_state(optimizer: Any) -> list[Any]:
    """The variables of tf_keras's dynamic loss scale, which its optimizer does not list."""
    scalers = legacy_keras().mixed_precision.LossScaleOptimizer
    if not (isinstance(optimizer, scalers) and optimizer.dynamic):
        return []
    return [optimizer._loss_scale.current_loss_scale, optimizer._loss_scale.counter]
