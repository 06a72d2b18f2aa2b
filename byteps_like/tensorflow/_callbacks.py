"""The callbacks that keep the ranks of `fit` together, for Keras 3 and tf_keras alike."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from byteps_like import _job
from byteps_like._collectives import mean_of_named
from byteps_like._process_sets import global_process_set
from byteps_like.tensorflow import _asynchronous, _audit, _optimizer_state
from byteps_like.tensorflow._collectives import Collectives
from byteps_like.tensorflow._dialect import Dialect
from byteps_like.tensorflow._evaluation import as_one_process, combined_metrics
from byteps_like.tensorflow._fit import callbacks_beside, locals_of
from byteps_like.tensorflow._grafting import updates_of
from byteps_like.tensorflow._graphs import exchange_name, on_device
from byteps_like.tensorflow._keras_functions import run_now
from byteps_like.tensorflow._legacy_optimizer import is_finalized_by_fit
from byteps_like.tensorflow._notes import known_local
from byteps_like.tensorflow._sharding import ShardedDataset
from byteps_like.tensorflow._variables import as_variables, identity_of

Logs = dict[str, Any] | None

_NOT_WRAPPED = (
    "the model's optimizer is not wrapped, so each rank trains on its own. Compile with "
    "DistributedOptimizer(optimizer), or load the model with this package's load_model"
)


class Callback(tf.keras.callbacks.Callback):
    """It serves either Keras, whichever `tf.keras` is."""

    def _implements_train_batch_hooks(self) -> bool:
        return True

    def _implements_test_batch_hooks(self) -> bool:
        return False

    def _implements_predict_batch_hooks(self) -> bool:
        return False


class _Guarding(Callback):
    """The first of these in a `fit` warns of the mistakes that would otherwise pass in silence."""

    _dialect: Dialect
    _batches_to_audit = 0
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
        if updates_of(model.optimizer) is not None or tf.distribute.has_strategy():
            return
        if _has_stock_step(model):
            warnings.warn(f"{_NOT_WRAPPED[0].upper()}{_NOT_WRAPPED[1:]}.", stacklevel=1)
        elif not _job.is_asynchronous():
            self._batches_to_audit = 2  # its own step may reduce in some other way

    def on_train_end(self, logs: Logs = None) -> None:
        """Keras tells neither a legacy optimizer nor those of a custom step that it has ended."""
        optimizer, weights = self.model.optimizer, self.model.trainable_weights
        updates = updates_of(optimizer)
        if not self._is_first or (updates is not None and is_finalized_by_fit(optimizer)):
            return
        if updates is not None:
            pending = updates.finish(weights)
        else:
            held = [each for each in weights if _asynchronous.is_held(each, global_process_set)]
            pending = _asynchronous.settle(held, self._dialect, global_process_set)
        if pending:
            run_now(pending)

    def on_batch_end(self, batch: int, logs: Logs = None) -> None:
        self._batches_to_audit -= 1
        if self._batches_to_audit == 0 and tf.executing_eagerly():
            warning = f"the ranks' weights differ. Unless its train_step reduces, {_NOT_WRAPPED}"
            _audit.compare(self.model.trainable_weights, warning, global_process_set)


class Broadcasting(_Guarding):
    def __init__(self, root_rank: int, device: str = "", local_variables: Any = None) -> None:
        super().__init__()
        self.root_rank = root_rank
        self.device = device
        self.broadcast_done = False
        self._generation: int | None = None
        self._local: list[Any] = []
        for variable in as_variables(local_variables, "local_variables"):
            self.register_local_var(variable)

    def register_local_var(self, var: Any) -> None:
        """It keeps this rank's value, and so do its slots in the optimizer."""
        self._local.append(var)
        known_local.add(identity_of(var))

    def on_train_begin(self, logs: Logs = None) -> None:
        super().on_train_begin(logs)
        if _job.is_elastic() and self._generation != _job.current().member.roster.generation:
            # A rank that has just joined will broadcast.
            self._generation, self.broadcast_done = _job.current().member.roster.generation, False

    def on_batch_begin(self, batch: int, logs: Logs = None) -> None:
        # Not in on_train_begin, where a callback later in the list may yet restore a backup.
        if not self.broadcast_done and self._all_ranks_are_built():
            self._broadcast()

    def on_batch_end(self, batch: int, logs: Logs = None) -> None:
        if not self.broadcast_done:
            self._broadcast()
        super().on_batch_end(batch, logs)

    def _all_ranks_are_built(self) -> bool:
        """A rank that loaded its model has it built, while the others may not."""
        return self._share_of_ranks(all(each.built for each in self.model._flatten_layers())) == 1

    def _share_of_ranks(self, condition: bool) -> float:
        with self._dialect.as_tensorflow_errors():
            return float(mean_of_named({"built": condition}, "model built")["built"])

    def _broadcast(self) -> None:
        model, optimizer = self.model, self.model.optimizer
        # Keras 3's `weights` leaves out the seeds of dropout layers, which should differ by rank.
        state, local = list(model.weights), list(self._local)
        if optimizer is not None:
            # A rank that restored a backup has its slots already; the others need theirs to match.
            # Otherwise a custom step may yet build it for other variables, on every rank alike.
            has_slots = _optimizer_state.is_built(optimizer)
            if self._share_of_ranks(has_slots or _has_stock_step(model)) > 0:
                _optimizer_state.build(optimizer, model.trainable_variables)
            state += _optimizer_state.variables_of(optimizer)
            local += _optimizer_state.slots_of(optimizer, self._local)
        spared = set(map(identity_of, local))
        shared = [variable for variable in state if identity_of(variable) not in spared]
        with on_device(self.device):
            name = exchange_name("initial state", global_process_set)
            collectives = Collectives(self._dialect)
            run_now(collectives.overwrite(shared, self.root_rank, name, global_process_set)[1])
        self.broadcast_done = True


class Averaging(_Guarding):
    def __init__(self, device: str = "", *, exact: bool = False) -> None:
        super().__init__()
        self.device, self.exact = device, exact
        self._combined: dict[str, Any] | None = None
        self._validating = contextlib.ExitStack()

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._combined = None
        self._validating.close()  # if a failure has cut the last validation short

    def on_test_begin(self, logs: Logs = None) -> None:
        if self.exact and _job.has_peers():
            self._combine_training()  # validation is about to reset the metrics
            known = locals_of("evaluate", self.model)
            data = known.get("x")
            self._validating.enter_context(as_one_process(self.model, data, self._dialect))
            if isinstance(data, ShardedDataset) and "data_handler" in known and not known["steps"]:
                # tf_keras would take a step less for lack of data, and never validate again.
                known["data_handler"]._inferred_steps = data.steps()

    def on_test_end(self, logs: Logs = None) -> None:
        if self.exact and _job.has_peers():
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
        with self._dialect.as_tensorflow_errors(), _job.current().monitor.ending_epoch():
            means = mean_of_named(numbers, "metrics")
        for key, mean in means.items():
            rounded = mean.astype(np.float32) if self._dialect.is_horovod else mean
            logs[key] = float(rounded) if rounded.ndim == 0 else rounded
        logs.update(combined)


def _has_stock_step(model: Any) -> bool:
    return str(getattr(model.train_step, "__module__", "")).startswith(("keras.", "tf_keras."))


def _acting_on_own_metrics(listed: list[Any]) -> Iterator[Any]:
    averaged_later = any(isinstance(each, Averaging) for each in listed)
    for callback in listed:
        if isinstance(callback, Averaging):
            return
        # A checkpoint changes no rank's course, so it matters only if an average was meant for it.
        saves = getattr(callback, "save_best_only", None)
        if hasattr(callback, "monitor") and (saves is None or (saves and averaged_later)):
            yield callback
