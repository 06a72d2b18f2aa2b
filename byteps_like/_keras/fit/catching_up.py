"""Compares a model's weights during and after `fit`, and brings it up to date after `join`."""

import weakref
from collections.abc import Callable
from typing import Any

from byteps_like._core import job as _job, objects
from byteps_like._core.arrays import summary
from byteps_like._core.process_sets import global_process_set
from byteps_like._keras.backend import backend
from byteps_like._keras.dialect import BYTEPS
from byteps_like._keras.layer_internals import so_far
from byteps_like._keras.model_internals import attach_state
from byteps_like._keras.train import weight_check
from byteps_like._keras.train.model_state import ModelState
from byteps_like._keras.variables import is_local, notes_of


class TrainedModel:
    """The model of one `fit`."""

    def __init__(self, model: Any) -> None:
        self._model = weakref.ref(model)
        self._has_stepped = False
        self._count_step: Callable[[], None] | None = None
        self._final_digests: list[str] | None = None
        _job.current().trained_model = self

    def begin_step(self) -> None:
        """Counts a step for the comparison of weights, as a custom step may use no optimizer."""
        if self._count_step is None and self._has_stepped:  # by now the model is built
            self._count_step = weight_check.step_counter(self._weights(), self._attach_state)
        self._has_stepped = True
        if self._count_step is not None and backend.is_eager():
            self._count_step()

    def end_fit(self) -> None:
        if _job.running is None:  # a callback has ended the job
            return
        when = "at the end of fit"
        self._final_digests = weight_check.compare_now(self._weights(), when, backend.session())

    def can_catch_up(self) -> bool:
        """Whether `join` may broadcast the model: it is shared, and unchanged since `fit`."""
        weights = [each for each in self._weights() if not is_local(each)]
        sets = {notes_of(each).shared_among for each in weights}
        if sets != {global_process_set} or not backend.is_eager():
            return False
        return self._final_digests in (None, weight_check.shared_digests(weights))

    def catch_up(self, last: int) -> None:
        """Broadcasts the model, if the ranks differ, from rank `last`, which saw every update."""
        model, weights = self._model(), self._weights()
        own = weight_check.kind_of(weights), summary(weight_check.shared_digests(weights))
        kinds, digests = zip(*objects.allgather_object(own, "join"), strict=True)
        if len(set(kinds)) == 1 and len(set(digests)) > 1:
            ModelState(model).broadcast(last, BYTEPS)

    def _attach_state(self) -> None:
        attach_state(self._model())

    def _weights(self) -> list[Any]:
        model = self._model()
        return [] if model is None else so_far(model, "trainable_weights")
