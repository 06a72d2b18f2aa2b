"""The callbacks that keep the ranks of `fit` together, for Keras 3 and tf_keras alike."""

import contextlib
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from byteps_like._core import job as _job
from byteps_like._core.collectives import mean_of_named
from byteps_like._core.process_sets import global_process_set
from byteps_like._keras.backend import backend
from byteps_like._keras.dialect import Dialect
from byteps_like._keras.fit.evaluation import combined_metrics, in_step
from byteps_like._keras.fit.exact_pass import as_one_process
from byteps_like._keras.fit.running import callbacks_beside
from byteps_like._keras.internals import locals_of
from byteps_like._keras.layer_internals import so_far
from byteps_like._keras.model_internals import TrainBatchHooks, is_in_ddp
from byteps_like._keras.train import asynchronous
from byteps_like._keras.train.model_state import ModelState
from byteps_like._keras.train.subclassing import updates_of
from byteps_like._keras.variables import as_variables, notes_of
from byteps_like._keras.versions import (
    check_backend,
    is_legacy_keras_optimizer,
    is_stock,
    legacy_keras,
)

Logs = dict[str, Any] | None
_Stock: Any = backend.keras.callbacks.Callback

_NOT_WRAPPED = (
    "The model's optimizer is not wrapped, so each rank trains on its own. Compile with "
    "DistributedOptimizer(optimizer), or load the model with this package's load_model."
)


class Callback(TrainBatchHooks, _Stock):
    """The base of callbacks that serve Keras 3 and tf_keras, whichever `tf.keras` is."""

    def set_model(self, model: Any) -> None:
        check_backend(model)
        super().set_model(model)


class _Guarding(Callback):
    """The first of these in a `fit` warns of the mistakes that would otherwise pass in silence."""

    _dialect: Dialect
    _is_first = False

    def on_train_begin(self, logs: Logs = None) -> None:
        listed = callbacks_beside(self)
        self._is_first = self is next(each for each in listed if isinstance(each, _Guarding))
        if not (_job.has_peers() and self._is_first):
            return
        for callback in _acting_on_own_metrics(listed):
            warnings.warn(
                f"{type(callback).__name__} acts on {callback.monitor!r} before it is averaged, so "
                "the ranks may act differently. List MetricAverageCallback before it.",
                stacklevel=1,
            )
        model = self.model
        if updates_of(model.optimizer) is not None or backend.has_strategy() or is_in_ddp(model):
            return
        if is_stock(model.train_step):  # a step of its own may reduce in some other way
            warnings.warn(_NOT_WRAPPED, stacklevel=1)

    def on_train_end(self, logs: Logs = None) -> None:
        """Finishes a legacy optimizer or those of a custom step, which Keras does not finalize."""
        optimizer, weights = self.model.optimizer, so_far(self.model, "trainable_weights")
        updates = updates_of(optimizer)
        if not self._is_first or (updates is not None and _is_finalized_by_fit(optimizer)):
            return
        if updates is not None:
            pending = updates.finish(weights)
        else:
            held = [each for each in weights if asynchronous.is_held(each, global_process_set)]
            pending = asynchronous.settle(held, self._dialect, global_process_set)
        if pending:
            backend.run_now(pending)


class Broadcasting(_Guarding):
    def __init__(self, root_rank: int, device: str = "", local_variables: Any = None) -> None:
        super().__init__()
        self.root_rank = root_rank
        self.device = device
        self.broadcast_done = False
        self._generation: int | None = None
        self._served = weakref.WeakSet[Any]()  # models and wrapped optimizers
        self._has_begun = False
        for variable in as_variables(local_variables, "local_variables"):
            self.register_local_var(variable)

    def register_local_var(self, var: Any) -> None:
        """Keeps the broadcast from changing this variable, and its slots in the optimizer."""
        notes_of(var).is_local = True

    def on_train_begin(self, logs: Logs = None) -> None:
        super().on_train_begin(logs)
        model, optimizer = self.model, self.model.optimizer
        trained = [model, optimizer] if updates_of(optimizer) else [model]
        if self._has_begun and not all(each in self._served for each in trained):
            self.broadcast_done = False
        self._served.update(trained)
        self._has_begun = True
        if _job.is_elastic() and self._generation != _job.current().member.roster.generation:
            # A rank that has just joined will broadcast.
            self._generation, self.broadcast_done = _job.current().member.roster.generation, False

    def on_batch_begin(self, batch: int, logs: Logs = None) -> None:
        # Not in on_train_begin, where a callback later in the list may yet restore a backup.
        if self.broadcast_done:
            return
        state = ModelState(self.model)
        with self._dialect.errors():
            is_built, is_alike = state.agree_on_building()
        if is_built or is_alike:
            self._broadcast(state, is_built)

    def on_batch_end(self, batch: int, logs: Logs = None) -> None:
        if not self.broadcast_done:
            self._broadcast(ModelState(self.model), is_built=True)

    def _broadcast(self, state: ModelState, is_built: bool) -> None:
        """Broadcasts. Unless the model `is_built`, it is done again after the first step."""
        with backend.on_device(self.device):
            state.broadcast(self.root_rank, self._dialect, builds=is_built)
        self.broadcast_done = is_built


class Averaging(_Guarding):
    def __init__(self, device: str = "", *, exact: bool = False) -> None:
        super().__init__()
        self.device, self.exact = device, exact
        self._combined: dict[str, Any] | None = None
        self._validating = contextlib.ExitStack()
        self._has_warned = False

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._combined = None
        self._validating.close()  # if a failure has cut the last validation short

    def on_test_begin(self, logs: Logs = None) -> None:
        if self.exact and _job.has_peers():
            self._combine_training()  # validation is about to reset the metrics
            data = locals_of("evaluate", self.model).get("x")
            self._validating.enter_context(as_one_process(self.model, data, self._dialect))
            self._finish = self._validating.enter_context(in_step(self.model, self._dialect))

    def on_test_end(self, logs: Logs = None) -> None:
        if self.exact and _job.has_peers():
            self._finish()
            self._validating.close()
            results = combined_metrics(self.model, self._dialect)
            self._combine_training().update({f"val_{key}": each for key, each in results.items()})
            (logs or {}).update(results)

    def _combine_training(self) -> dict[str, Any]:
        if self._combined is None:
            with _job.current().monitor.ending_epoch():
                self._combined = combined_metrics(self.model, self._dialect)
        return self._combined

    def on_batch_begin(self, batch: int, logs: Logs = None) -> None:
        _job.current().monitor.count_steps(batch + 1)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if logs is None or _job.size() == 1:
            return
        combined = self._combine_training() if self.exact else {}
        numbers = {key: each for key, each in logs.items() if np.asarray(each).dtype.kind in "biuf"}
        with self._dialect.errors(), _job.current().monitor.ending_epoch():
            means = mean_of_named(numbers, "metrics")
        if (own := sorted(numbers.keys() - means.keys())) and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"{', '.join(map(repr, own))} cannot be averaged, since some other rank's logs "
                "lack it or have another shape there. It keeps this rank's value.",
                stacklevel=1,
            )
        for key, mean in means.items():
            rounded = mean.astype(np.float32) if self._dialect.is_horovod else mean
            logs[key] = float(rounded) if rounded.ndim == 0 else rounded
        logs.update(combined)


def _is_finalized_by_fit(optimizer: Any) -> bool:
    if not is_legacy_keras_optimizer(optimizer):
        return True
    return isinstance(optimizer, legacy_keras().optimizers.Optimizer)


def _acting_on_own_metrics(listed: list[Any]) -> Iterator[Any]:
    averaged_later = any(isinstance(each, Averaging) for each in listed)
    for callback in listed:
        if isinstance(callback, Averaging):
            return
        # A checkpoint changes no rank's course, so it matters only if an average was meant for it.
        saves = getattr(callback, "save_best_only", None)
        if hasattr(callback, "monitor") and (saves is None or (saves and averaged_later)):
            yield callback
