"""The private parts of Keras's models, of their `fit`, and of its callbacks.

Checked on the same versions as `internals.py`.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from byteps_like._keras import keras3
from byteps_like._keras.backend import Scope, backend
from byteps_like._keras.internals import is_before, locals_of, replaces, with_attributes

_Function = Callable[..., Any]

# The attributes of callbacks that a backup keeps.
HAS_SWAPPED = "_ema_weights_in_model"  # of SwapEMAWeights
CHECKPOINT_COUNTS = "_batches_seen_since_last_saving", "_last_batch_seen"  # of ModelCheckpoint

_IS_ALONE = "_byteps_like_is_alone"  # marks a model that Keras must not wrap in DDP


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
