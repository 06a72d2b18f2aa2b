"""Callbacks that keep the ranks of `fit` together."""

from typing import Any

import keras
import numpy as np

from byteps_like import _job
from byteps_like._collectives import mean_of_named
from byteps_like.tensorflow.ops import broadcast_variables

__all__ = ["BroadcastGlobalVariablesCallback", "MetricAverageCallback"]


class BroadcastGlobalVariablesCallback(keras.callbacks.Callback):
    """Gives every rank the root's weights and optimizer state, once.

    That happens before the first step, or right after it if only that step builds the model.
    """

    def __init__(self, root_rank: int, device: str = "") -> None:
        super().__init__()
        self.root_rank = root_rank
        self.device = device
        self.broadcast_done = False

    def on_train_batch_begin(self, batch: int, logs: dict[str, Any] | None = None) -> None:
        # Not in on_train_begin, where a callback later in the list may yet restore a backup.
        if not self.broadcast_done and self._all_ranks_are_built():
            self._broadcast()

    def on_train_batch_end(self, batch: int, logs: dict[str, Any] | None = None) -> None:
        if not self.broadcast_done:
            self._broadcast()

    def _all_ranks_are_built(self) -> bool:
        """A rank that loaded its model has it built, while the others may not."""
        built = all(layer.built for layer in self.model._flatten_layers())
        return bool(mean_of_named({"built": built}, "model built")["built"] == 1)

    def _broadcast(self) -> None:
        model, optimizer = self.model, self.model.optimizer
        # A rank that restored a backup has its slots already; the others need theirs to match.
        if optimizer is not None and not optimizer.built:
            optimizer.build(model.trainable_variables)
        # `weights` leaves out the seeds of dropout layers, which should differ between ranks.
        state = [*model.weights, *(optimizer.variables if optimizer is not None else [])]
        broadcast_variables(state, self.root_rank)
        self.broadcast_done = True


class MetricAverageCallback(keras.callbacks.Callback):
    """Replaces each of an epoch's metrics by its unweighted mean over the ranks.

    List it before the callbacks that act on metrics, so that all ranks act alike.
    """

    def __init__(self, device: str = "") -> None:
        super().__init__()
        self.device = device

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        if logs is None or _job.size() == 1:
            return
        numbers = {key: each for key, each in logs.items() if np.asarray(each).dtype.kind in "biuf"}
        for key, mean in mean_of_named(numbers, "metrics").items():
            logs[key] = float(mean) if mean.ndim == 0 else mean
