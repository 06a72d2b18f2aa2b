"""Finds the ranks that wait for each other, and makes sure of it."""

import time
from collections.abc import Callable, Mapping

from byteps_like._observe.answers import Answer, Ask, Inquiry, RankInspector

# A wait is first looked into at this age. Higher ranks give the lower ones a head start of a few
# seconds, so that a large job has few inquiries at once.
_FIRST_LOOK = 6.0
_LEAST_STUCK_SECONDS = 1.5
_TIME_BETWEEN_LOOKS = 1.9
_PAUSE_FOR_LOWER_RANK = 3.5

Cycle = dict[int, set[int]]  # by rank: those for which it waits


def find_cycle(answers: Mapping[int, Answer], lacks: Callable[[Answer, str], bool]) -> Cycle:
    """Finds a group of ranks in which every awaited exchange lacks another rank of the group.

    The group includes the ranks which only wait for a cycle.
    """
    waiting = {rank for rank, answer in answers.items() if answer.awaited}
    keys = {key for rank in waiting for key in answers[rank].awaited}
    late = {key: {rank for rank in waiting if lacks(answers[rank], key)} for key in keys}
    while free := {
        rank
        for rank in waiting
        if any(late[key].isdisjoint(waiting) for key in answers[rank].awaited)
    }:
        waiting -= free
    return {
        rank: {other for key in answers[rank].awaited for other in late[key] & waiting}
        for rank in sorted(waiting)
    }


def suspected_cycle(answers: Mapping[int, Answer]) -> Cycle:
    stuck = {rank: answer for rank, answer in answers.items() if answer.stuck_period}
    return find_cycle(stuck, Answer.seems_to_lack)


def certain_cycle(first: Mapping[int, Answer], second: Mapping[int, Answer]) -> Cycle:
    """Finds a cycle among the ranks that were stuck, without a change, in both inquiries.

    The second question was sent after the first answers had come. So these ranks were all stuck at
    one moment, and none can be the first to go on.
    """
    unchanged = {
        rank: answer
        for rank, answer in second.items()
        if rank in first
        and answer.stuck_period == first[rank].stuck_period != 0
        and answer.stuck_seconds >= _LEAST_STUCK_SECONDS
    }
    return find_cycle(unchanged, lambda answer, key: key in answer.cannot_begin)


class DeadlockCheck:
    """While this rank is stuck, it asks the others every two seconds, unless a lower rank does."""

    def __init__(self, rank: int, inspector: RankInspector, ask: Ask) -> None:
        self._rank, self._inspector, self._ask = rank, inspector, ask
        self._first_look = _FIRST_LOOK + (rank.bit_length() + 2) // 3
        self._next_look = 0.0
        self.inquiry: Inquiry | None = None
        self._suspects: dict[int, Answer] = {}  # from the inquiry before

    def on_question(self, sender: int) -> None:
        if sender < self._rank:
            self._next_look = time.monotonic() + _PAUSE_FOR_LOWER_RANK

    def advance(self, waited: float) -> tuple[Cycle, dict[int, Answer]] | None:
        """`waited` is the age of the oldest exchange. Returns a deadlock once it is certain."""
        inquiry, suspects = self.inquiry, self._suspects
        if inquiry is not None:
            is_ready = inquiry.is_overdue or suspects.keys() <= inquiry.answers.keys()
            if suspects and is_ready and (cycle := certain_cycle(suspects, inquiry.answers)):
                return cycle, inquiry.answers
            if not inquiry.is_overdue:
                return None
            suspects = {rank: inquiry.answers[rank] for rank in suspected_cycle(inquiry.answers)}
        self.inquiry, self._suspects = None, {}
        # With suspects, ask again even if a lower rank asks too: that rank may have none yet.
        if suspects or (waited >= self._first_look and self._is_stuck()):
            keys = {key for answer in suspects.values() for key in answer.awaited}
            self.inquiry, self._suspects = self._ask(sorted(keys), bool(suspects)), suspects
        return None

    def _is_stuck(self) -> bool:
        if time.monotonic() < self._next_look:
            return False
        self._next_look = time.monotonic() + _TIME_BETWEEN_LOOKS
        return bool(self._inspector.answer().stuck_period)
