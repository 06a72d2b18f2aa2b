"""Makes one rank's `stop_training` stop all, in a `fit` that exchanges in every step."""

import threading
from typing import Any

from byteps_like._core import collectives
from byteps_like._core.operations import Sum
from byteps_like._core.process_sets import ProcessSet
from byteps_like._keras.attributes import layers_of
from byteps_like._keras.dialect import BYTEPS, Dialect
from byteps_like._keras.layer_internals import so_far
from byteps_like._keras.train import weight_check
from byteps_like._keras.train.subclassing import updates_of
from byteps_like._keras.variables import is_variable, notes_of
from byteps_like._training.stop_vote import StopVote

_NAME = "stop_training"


class FitStopVote(StopVote):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self._model, self._name = model, _NAME
        self._dialect: Dialect = BYTEPS

    def _add_up(self, more: list[int], among: ProcessSet) -> tuple[bool, list[int]]:
        own = [int(bool(self._model.stop_training)), *more]
        with self._dialect.errors():
            stops, *sums = collectives.push_pull(own, self._name, Sum, process_set=among).tolist()
        if stops:
            self._model.stop_training = True
        return bool(stops), sums

    def _may_vote(self) -> bool:
        model = self._model
        weights = list(filter(is_variable, so_far(model, "trainable_weights")))
        if threading.current_thread() is not threading.main_thread():
            self._name = f"{_NAME} {weight_check.kind_of(weights)}"
        if (updates := updates_of(model.optimizer)) is None:
            return any(notes_of(each).shared_among is not None for each in weights)
        self._dialect = updates.pipeline.reduction.dialect
        inner = layers_of(model.optimizer)
        accumulates = any(getattr(each, "gradient_accumulation_steps", None) for each in inner)
        return updates.method.keeps_pace and updates.passes == 1 and not accumulates
