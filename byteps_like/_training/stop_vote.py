"""Makes one rank's wish to stop end training on all, in a loop that exchanges in every step.

The ranks vote after each step. Such a vote is paired just as the step's own exchanges are, so a
rank that has joined stands in for it too, and epochs of different lengths do no harm. After an
epoch they vote only if the last step's vote has shown that all of them end it there.
"""

import abc

from byteps_like._core import job as _job
from byteps_like._core.process_sets import ProcessSet, rounds_by_set


class StopVote(abc.ABC):
    def __init__(self) -> None:
        self._before: dict[ProcessSet, object] = {}
        # Those in which every step so far has exchanged. None before the first step.
        self._sets: list[ProcessSet] | None = None
        self._are_level = self._end_together = self._go_on = self._is_stopping = False

    def begin_step(self) -> None:
        if self._sets != []:
            self._before = rounds_by_set()

    def end_step(self) -> None:
        """Keeps the process sets in which the step exchanged. Call it before the callbacks."""
        if self._sets is None:
            self._sets = list(self._before) if self._may_vote() else []
        if self._sets:
            now = rounds_by_set()
            self._sets = [
                each for each in self._sets if now.get(each) not in (None, self._before.get(each))
            ]

    def after_step(self, left: int | None, is_last_epoch: bool) -> None:
        """Votes. `left` is the epoch's steps to come, if known; below 0 after a cut-short run."""
        self._end_together = False
        if not self._sets:
            return
        if left is not None and left < 0 and not self._are_level:
            return  # the others may be in the middle of their run
        known = max(left or 0, 0)
        own = [int(left is not None), known, known**2, int(not is_last_epoch)]
        knowing, total, squares, going_on = self._vote(own)
        self._are_level = knowing == self._sets[0].size() and knowing * squares == total**2
        self._end_together = self._is_stopping or (self._are_level and total == 0)
        self._go_on = going_on > 0

    def after_epoch(self) -> None:
        if self._sets and self._end_together and self._go_on:
            self._vote([])
        self._are_level = self._end_together = False

    def _vote(self, more: list[int]) -> list[int]:
        if _job.running is None or not self._sets:  # a callback has ended the job
            return [0] * len(more)
        self._is_stopping, sums = self._add_up(more, self._sets[0])
        return sums

    @abc.abstractmethod
    def _may_vote(self) -> bool:
        """Whether every step will exchange, so that the ranks can vote. Asked after step 1."""

    @abc.abstractmethod
    def _add_up(self, more: list[int], among: ProcessSet) -> tuple[bool, list[int]]:
        """Stops this rank if any wishes to. Returns whether it has, and the sums of `more`."""
