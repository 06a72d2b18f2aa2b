"""Gives all ranks the same number of elements, from sources whose lengths nobody knows.

Each rank reads two windows of elements ahead. While it hands out one window, a vote on how many
elements the ranks have for the next is already under way, so no step waits for it.
"""

import collections
import itertools
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from byteps_like._core import collectives, job as _job, objects
from byteps_like._core.arrays import Array, begin
from byteps_like._core.handles import Handle
from byteps_like._core.operations import Min, Sum, code_of
from byteps_like._native import Collective, Request
from byteps_like.errors import JobError, UsageError

WINDOW = 5
NOBODY = 2**62  # never the least in a vote
_NOTABLE_WASTE = 0.1

Opener = Callable[[], Iterator[Any]]


def pads_for(remainder: str) -> bool:
    if remainder not in ("pad", "drop"):
        raise UsageError(f"remainder must be 'pad' or 'drop', not {remainder!r}")
    return remainder == "pad"


class Reader:
    """A rank's own elements, read ahead. `copy` guards one against a source that reuses it."""

    def __init__(self, elements: Iterator[Any], copy: Callable[[Any], Any] = lambda x: x) -> None:
        self._elements, self.copy = elements, copy
        self.waiting = collections.deque[Any]()
        self.tail: list[Any] = []  # copies of the last few elements, to pad with
        self.has_ended = False
        self.failure: Exception | None = None  # it is raised when all ranks have come that far

    def fill(self) -> None:
        while not self.has_ended and len(self.waiting) < 2 * WINDOW:
            try:
                self.waiting.append(self.copy(next(self._elements)))
            except StopIteration:
                self.has_ended, self.tail = True, list(map(self.copy, self.waiting))
            except Exception as error:
                self.has_ended, self.failure = True, error

    def has_more(self) -> bool:
        self.fill()
        return bool(self.waiting)

    def skip_rest(self, most: int, seconds: float) -> int:
        """Counts what is left, within these limits: the source may be endless."""
        deadline, count = time.monotonic() + seconds, 0
        while self.waiting or (count < most and time.monotonic() < deadline and self.has_more()):
            count += len(self.waiting)
            self.waiting.clear()
        return count


@dataclass
class Policy:
    """What holds for all passes over one source."""

    call: str  # the public one
    pads: bool
    identity: object  # tells it from the sources of other threads, and is the same on all ranks
    remedy: str | None  # for too much padding or dropping; None once that has been warned of
    awaits_votes: bool = False  # at once, and not when they are needed
    name: str = ""  # of its exchanges
    is_exact: bool = False  # while a model is evaluated, a rank takes just its own elements

    def choose_name(self) -> None:
        """Names an iteration's votes. Other threads get their own names, so as not to race."""
        is_main = threading.current_thread() is threading.main_thread()
        self.name = self.call if is_main else f"{self.call} {self.identity}"


class EvenPass:
    """One pass. Every rank takes its elements in step with the others."""

    def __init__(
        self,
        reader: Reader,
        policy: Policy,
        again: Opener = lambda: iter(()),
        topic: str = "its data",
    ) -> None:
        """`again` reads the source anew, for padding. The ranks must agree on the `topic`."""
        self._reader, self._policy, self._name, self._topic = reader, policy, policy.name, topic
        self._padding = self._repeats(again)
        self.steps = self.own_steps = 0
        # A count that only grows, and the least that the ranks have reported of it.
        self.progress: Callable[[], int] = lambda: 0
        self.least_progress = 0

    def elements(self) -> Iterator[Any]:
        reader, began = self._reader, time.monotonic()
        reader.fill()
        vote, steps = self._vote(0), WINDOW
        while steps == WINDOW:
            steps = self._count(vote)
            if steps == WINDOW:
                vote = self._vote(WINDOW)
            for _ in range(steps):
                yield self.take()
                reader.fill()
        self._warn_of_waste(time.monotonic() - began)

    def take(self) -> Any:
        self.steps += 1
        if not self._reader.waiting:
            return next(self._padding)
        self.own_steps += 1
        return self._reader.waiting.popleft()

    def look(self) -> Any:
        """The next element, which stays. Every rank calls this."""
        reader = self._reader
        reader.fill()
        if self._count(self._vote(0)) == 0:
            raise UsageError(f"{self._policy.call} was given no data")
        return (reader.waiting or reader.tail)[0]

    def _vote(self, ahead: int) -> Handle[Array]:
        """Begins the vote on the window that starts `ahead` elements from here."""
        reader, rank = self._reader, _job.current().index
        has = min(max(len(reader.waiting) - ahead, 0), WINDOW)
        failed = rank if reader.failure is not None and has < WINDOW else NOBODY
        donor = rank if has else NOBODY
        can_pad = bool(reader.waiting or reader.tail)
        own = np.array([has, -has, failed, donor, can_pad, self.progress()], np.int64)
        detail = f"element {self.steps + ahead + 1} of {self._topic}"
        request = Request(Collective.ALLREDUCE, code_of(Min), detail=detail)
        vote = begin(request, self._name, own, blocking=self._policy.awaits_votes)
        if self._policy.awaits_votes:
            vote.wait()
        return vote

    def _count(self, vote: Handle[Array]) -> int:
        """Returns the number of steps in the window that was voted on."""
        least, most, failed, donor, all_can_pad, self.least_progress = vote.wait().tolist()
        reader = self._reader
        if failed != NOBODY:
            cause = objects.broadcast_object(repr(reader.failure), failed, self._name)
            raise reader.failure or JobError(f"rank {failed} cannot read its data: {cause}")
        if not self._policy.pads:
            return int(least)
        if most and not all_can_pad:
            borrowed = objects.broadcast_object(list(reader.waiting)[:WINDOW], donor, self._name)
            if not reader.waiting and not reader.tail:
                reader.tail = borrowed
        return int(-most)

    def _repeats(self, again: Opener) -> Iterator[Any]:
        """Yields padding: first the reader's tail, which is at hand, then the source read again."""
        reader, has_read = self._reader, True
        yield from map(reader.copy, reader.tail)
        while has_read:
            has_read = False
            for element in again():
                has_read = True
                yield element
        yield from map(reader.copy, itertools.cycle(reader.tail))

    def _warn_of_waste(self, seconds: float) -> None:
        policy, reader = self._policy, self._reader
        dropped = 0
        if policy.remedy is not None and not policy.pads:
            dropped = reader.skip_rest(max(self.steps * _job.size() // 4, 100), max(seconds / 4, 1))
        own = [self.own_steps, self.steps - self.own_steps, dropped, not reader.has_ended]
        used, padded, dropped, has_more = collectives.push_pull(own, self._name, Sum).tolist()
        wasted, epoch = padded if policy.pads else dropped, used + dropped
        if policy.remedy is None or wasted <= _NOTABLE_WASTE * epoch:
            return
        remedy, policy.remedy = policy.remedy, None
        if _job.current().index == 0:
            action = "repeats" if policy.pads else "drops at least" if has_more else "drops"
            warnings.warn(
                f"To give all ranks {self.steps} steps, {policy.call} {action} "
                f"{wasted / epoch:.0%} of an epoch: {wasted} of the {epoch} batches that the ranks "
                f"have read. {remedy}",
                stacklevel=1,
            )
