"""A rank's answer when another rank asks what it waits for, and where its threads are."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec
from typing_extensions import Self

from byteps_like import _native
from byteps_like._log import logger
from byteps_like._observe.threads import Survey, Thread, awaited_in, list_threads, survey
from byteps_like._observe.waits import Kind, View, check_key, epoch_in, name_in, read_view

# What reading a peer's malformed note may raise.
MALFORMED = KeyError, TypeError, ValueError, OverflowError, RecursionError, msgspec.ValidationError
_TIME_TO_ANSWER = 1.9  # just under two of the engine's ticks
_MOST_THREADS, _LONGEST_STACK, _LONGEST_PHRASE = 6, 4000, 600
# An idle library's native threads take less processor time than this between two looks.
_IDLE_TICKS = 2


class Place(NamedTuple):
    """Where one thread is."""

    thread: str
    call: str  # the public call that it is in, if any
    title: str  # of the exchange that it waits for, if the program knows that by name
    keys: list[str]  # of the exchanges that it waits for
    stack: str


@dataclass
class Answer:
    epochs: set[str] = field(default_factory=set)  # whose exchanges need this rank's own calls
    pending: set[str] = field(default_factory=set)  # the keys of its unfinished exchanges
    awaited: set[str] = field(default_factory=set)  # the pending keys whose end lets it go on
    doubt: str = ""  # why the rank may go on before those exchanges end
    # Numbers the periods in which the rank is stuck and nothing happens in it; 0 if not stuck.
    stuck_period: int = 0
    stuck_seconds: float = 0.0
    cannot_begin: set[str] = field(default_factory=set)  # among the keys in the question
    places: list[Place] = field(default_factory=list)

    def seems_to_lack(self, key: str) -> bool:
        """Whether the rank has yet to begin the exchange, or else has just finished it."""
        return epoch_in(key) in self.epochs and key not in self.pending

    def encode(self) -> dict[str, Any]:
        return dict(msgspec.to_builtins(self))

    @classmethod
    def decode(cls, fields: dict[str, Any]) -> Self:
        """Checks a peer's fields, and cuts long texts. Raises one of MALFORMED for a bad field."""
        for key in [*fields["pending"], *fields["awaited"], *fields["cannot_begin"]]:
            check_key(key)
        answer = msgspec.convert(fields, cls)
        phrase = slice(_LONGEST_PHRASE)
        answer.doubt = answer.doubt[phrase]
        answer.places = [
            Place(thread[phrase], call[phrase], title[phrase], keys, stack[:_LONGEST_STACK])
            for thread, call, title, keys, stack in answer.places[:_MOST_THREADS]
        ]
        return answer


class RankInspector:
    """Makes this rank's answers from its engine and threads. Only the monitor thread uses it."""

    def __init__(self, engine: _native.Worker) -> None:
        self._engine = engine
        self._last = Survey()
        self._period, self._stuck_since = 0, 0.0

    def answer(self, keys: Iterable[str] = (), with_places: bool = False) -> Answer:
        # Ask for the lacked keys before reading the view, so an unchanged view vouches for them.
        lacked = [key for key in keys if self._engine.lacks(*map(int, key.split("/")))]
        view = read_view(self._engine)
        epochs = {f"{serial}/{epoch}" for serial, epoch in self._engine.epochs()}
        epochs -= {epoch_in(wait.key) for wait in view.waits if wait.kind == Kind.JOIN}
        answer = Answer(epochs, {wait.key for wait in view.waits})
        if view.waits or with_places:
            try:
                self._look_at_threads(answer, view, lacked, with_places)
            except Exception:  # a thread has moved on under the look, or a framework is unusual
                logger.debug("the threads could not be read", exc_info=True)
                answer.stuck_period, answer.doubt = 0, "its threads could not be read"
        return answer

    def _look_at_threads(
        self, answer: Answer, view: View, lacked: list[str], with_places: bool
    ) -> None:
        threads = list_threads(self._engine)
        if with_places:
            answer.places = _places_of(threads, view)
        awaited = awaited_in(view, threads)
        # A solo op never leaves a rank stuck: a server or a peer's engine always answers it.
        if not awaited or any(wait.kind == Kind.SOLO for wait in awaited):
            return
        answer.awaited = {wait.key for wait in awaited}
        found, last = survey(view, threads), self._last
        is_same = found.fingerprint == last.fingerprint
        if not is_same or found.native_ticks - last.native_ticks > _IDLE_TICKS:
            self._period, self._stuck_since = self._period + 1, time.monotonic()
        self._last, answer.doubt = found, found.doubt
        if not found.doubt:
            answer.stuck_period = self._period
            answer.stuck_seconds = time.monotonic() - self._stuck_since
            needed = (key for key in lacked if epoch_in(key) in answer.epochs)
            answer.cannot_begin = {key for key in needed if name_in(key) not in found.may_begin}


def _places_of(threads: list[Thread], view: View) -> list[Place]:
    places = []
    for thread in threads:
        waits, stack = thread.waits_among(view), thread.stack
        if not (thread.is_main or waits or thread.event or stack.has_program_frames):
            continue
        call = stack.public_call()
        text = call.text if call else ""
        title = waits[0].title if waits and (call is None or call.has_own_names) else ""
        places.append(Place(thread.name, text, title, [wait.key for wait in waits], stack.text()))
    return sorted(places, key=lambda place: not place.keys)[:_MOST_THREADS]


@dataclass
class Inquiry:
    """One question to all ranks, and the answers so far."""

    number: int
    answers: dict[int, Answer]
    began: float = field(default_factory=time.monotonic)

    @property
    def is_overdue(self) -> bool:
        return time.monotonic() - self.began >= _TIME_TO_ANSWER


# Asks all ranks, this one included. It takes the keys in question, and whether to list places.
Ask = Callable[[Sequence[str], bool], Inquiry]
