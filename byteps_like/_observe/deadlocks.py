"""Finds the ranks that wait for each other, and makes sure of it."""

import time
from collections.abc import Callable, Mapping

from byteps_like._observe.answers import Answer, Ask, Inquiry, Respondent

# A wait is first looked into at this age. Higher ranks give the lower ones a head start of a few
# seconds, so that a large job has few inquiries at once.
_PATIENCE = 6.0
_LEAST_SPELL = 1.5
_TIME_BETWEEN_LOOKS = 1.9
_DEFERENCE = 3.5

Cycle = dict[int, set[int]]  # by rank: those for which it waits


def find_cycle(answers: Mapping[int, Answer], lacks: Callable[[Answer, str], bool]) -> Cycle:
    """The ranks of which every awaited exchange lacks another of them.

    That includes the ranks which only wait for a cycle.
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
    stuck = {rank: answer for rank, answer in answers.items() if answer.spell}
    return find_cycle(stuck, Answer.seems_to_lack)


def certain_cycle(first: Mapping[int, Answer], second: Mapping[int, Answer]) -> Cycle:
    """The second question was sent after the first answers had come.

    So the ranks that say the same twice were all stuck at one moment, and none can be the first to
    go on.
    """
    unchanged = {
        rank: answer
        for rank, answer in second.items()
        if rank in first
        and answer.spell == first[rank].spell != 0
        and answer.spell_seconds >= _LEAST_SPELL
    }
    return find_cycle(unchanged, lambda answer, key: key in answer.cannot_begin)


class DeadlockCheck:
    """While this rank is stuck, it asks the others every two seconds, unless a lower rank does."""

    def __init__(self, rank: int, respondent: Respondent, ask: Ask) -> None:
        self._rank, self._respondent, self._ask = rank, respondent, ask
        self._patience = _PATIENCE + (rank.bit_length() + 2) // 3
        self._next_look = 0.0
        self.inquiry: Inquiry | None = None
        self._suspects: dict[int, Answer] = {}  # from the inquiry before

    def on_question(self, sender: int) -> None:
        if sender < self._rank:
            self._next_look = time.monotonic() + _DEFERENCE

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
        # Only a rank that has suspects goes on regardless: the lower rank may have none yet.
        if suspects or (waited >= self._patience and self._is_stuck()):
            keys = {key for answer in suspects.values() for key in answer.awaited}
            self.inquiry, self._suspects = self._ask(sorted(keys), bool(suspects)), suspects
        return None

    def _is_stuck(self) -> bool:
        if time.monotonic() < self._next_look:
            return False
        self._next_look = time.monotonic() + _TIME_BETWEEN_LOOKS
        return bool(self._respondent.answer().spell)
