"""Compares a model's weights during and after `fit`, and brings it up to date after `join`."""

import weakref
from typing import Any

import tensorflow as tf

from byteps_like import _job, _objects
from byteps_like._arrays import summary
from byteps_like._process_sets import global_process_set
from byteps_like.tensorflow import _watch
from byteps_like.tensorflow._dialect import BYTEPS
from byteps_like.tensorflow._keras_functions import current_session
from byteps_like.tensorflow._model_state import ModelState
from byteps_like.tensorflow._runs import Action
from byteps_like.tensorflow._variables import is_local, notes_of


class Trainee:
    """The model of one `fit`."""

    def __init__(self, model: Any) -> None:
        self._model = weakref.ref(model)
        self._steps = 0  # since the last join
        self._count_step: Action | None = None
        self._final_digests: list[str] | None = None
        _job.current().trainee = self

    def end_steps(self, count: int) -> None:
        self._steps += count

    def begin_step(self) -> None:
        """A step of the program's own may use no optimizer at all."""
        if self._count_step is None and self._steps:  # by now the model is built
            self._count_step = _watch.step_counter(self._weights())
        if self._count_step is not None and tf.executing_eagerly():
            self._count_step(None)

    def end_fit(self) -> None:
        session = None if tf.executing_eagerly() else current_session()
        self._final_digests = _watch.compare_now(self._weights(), "at the end of fit", session)

    def can_catch_up(self) -> bool:
        """Not if the ranks differ on purpose, nor if the program has loaded other weights since."""
        weights = [each for each in self._weights() if not is_local(each)]
        sets = {notes_of(each).shared_among for each in weights}
        if sets != {global_process_set} or not tf.executing_eagerly():
            return False
        return self._final_digests in (None, _watch.shared_digests(weights, None))

    def catch_up(self) -> None:
        """The rank that made the most steps has seen every update."""
        shapes = summary([tuple(each.shape) for each in self._weights() if not is_local(each)])
        steps, models = zip(*_objects.allgather_object((self._steps, shapes), "join"), strict=True)
        self._steps = 0
        if len(set(steps)) > 1 and len(set(models)) == 1:
            ModelState(self._model()).broadcast(steps.index(max(steps)), BYTEPS)

    def _weights(self) -> list[Any]:
        model = self._model()
        return [] if model is None else list(model.trainable_weights)
