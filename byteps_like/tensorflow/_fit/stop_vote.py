"""Makes one rank's `stop_training` stop all, in a `fit` that exchanges in every step.

The ranks vote after each step. Such a vote is paired just as the step's own exchanges are, so a
rank that has joined stands in for it too, and epochs of different lengths do no harm. After an
epoch they vote only if the last step's vote has shown that all of them end it there.
"""

import threading
from typing import Any

from byteps_like._core import collectives, job as _job
from byteps_like._core.operations import Sum
from byteps_like._core.process_sets import ProcessSet, rounds_by_set
from byteps_like._keras.attributes import layers_of
from byteps_like._keras.variables import is_variable, notes_of
from byteps_like.tensorflow._ops.dialect import BYTEPS, Dialect
from byteps_like.tensorflow._train import weight_check
from byteps_like.tensorflow._train.subclassing import updates_of

_NAME = "stop_training"


class Lockstep:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._before: dict[ProcessSet, object] = {}
        # Those in which every step so far has exchanged. None before the first step.
        self._sets: list[ProcessSet] | None = None
        self._name = _NAME
        self._dialect: Dialect = BYTEPS
        self._are_level = self._end_together = self._go_on = False

    def begin_step(self) -> None:
        if self._sets != []:
            self._before = rounds_by_set()

    def end_step(self) -> None:
        """Before the callbacks, whose exchanges do not count."""
        if self._sets is None:
            self._sets = list(self._before) if self._may_vote() else []
        if self._sets:
            now = rounds_by_set()
            self._sets = [
                each for each in self._sets if now.get(each) not in (None, self._before.get(each))
            ]

    def after_step(self, left: int | None, is_last_epoch: bool) -> None:
        """`left` is the epoch's steps to come, if known; below 0 after a run that was cut short."""
        self._end_together = False
        if not self._sets:
            return
        if left is not None and left < 0 and not self._are_level:
            return  # the others may be in the middle of their run
        known = max(left or 0, 0)
        own = [int(left is not None), known, known**2, int(not is_last_epoch)]
        knowing, total, squares, going_on = self._vote(own)
        self._are_level = knowing == self._sets[0].size() and knowing * squares == total**2
        self._end_together = bool(self._model.stop_training) or (self._are_level and total == 0)
        self._go_on = going_on > 0

    def after_epoch(self) -> None:
        if self._sets and self._end_together and self._go_on:
            self._vote([])
        self._are_level = self._end_together = False

    def _vote(self, more: list[int]) -> list[int]:
        if _job.running is None or not self._sets:  # a callback has ended the job
            return [0] * len(more)
        own = [int(bool(self._model.stop_training)), *more]
        with self._dialect.as_tensorflow_errors():
            sums = collectives.push_pull(own, self._name, Sum, process_set=self._sets[0])
        if sums[0]:
            self._model.stop_training = True
        return list(sums[1:].tolist())

    def _may_vote(self) -> bool:
        """Not if the exchanges were another thread's, or if some steps will have none."""
        model = self._model
        weights = list(filter(is_variable, model.trainable_weights))
        if threading.current_thread() is not threading.main_thread():
            self._name = f"{_NAME} {weight_check.kind_of(weights)}"
        if (updates := updates_of(model.optimizer)) is None:
            return any(notes_of(each).shared_among is not None for each in weights)
        self._dialect = updates.pipeline.reduction.dialect
        inner = layers_of(model.optimizer)
        accumulates = any(getattr(each, "gradient_accumulation_steps", None) for each in inner)
        return updates.method.keeps_pace and updates.passes == 1 and not accumulates
