"""A rank's pending exchanges, as its engine shows them (csrc/worker/observe/stall_watcher.h)."""

import enum
from typing import NamedTuple

from byteps_like import _native

_KEY_BITS = 32, 32, 64, 64


class Kind(enum.IntEnum):
    COLLECTIVE = 0
    JOIN = 1
    STAND_IN = 2  # for a rank that has joined
    SOLO = 3  # as in asynchronous mode


class Wait(NamedTuple):
    key: str  # "process set/epoch/hash of the name/round", the same on every member
    title: str
    seconds: float
    approved: bool  # then every member has come
    members: list[int]  # only of the oldest waits
    kind: int
    event: int  # that `Handle.wait` blocks on; 0 for a framework's op

    @property
    def is_of_framework(self) -> bool:
        return self.event == 0 and self.kind != Kind.STAND_IN


class View(NamedTuple):
    """It is empty unless an exchange has waited for a second, or the rank is in `join`."""

    waits: list[Wait]  # the oldest first
    ops_begun: int
    is_joining: bool

    @property
    def stalled(self) -> list[Wait]:
        """A join may rightly take long."""
        return [wait for wait in self.waits if wait.kind != Kind.JOIN]


def read_view(engine: _native.Worker) -> View:
    waits, ops_begun, is_joining = engine.view()
    return View(list(map(Wait._make, waits)), ops_begun, is_joining)


def epoch_in(key: str) -> str:
    """With the process set."""
    return key.rsplit("/", 2)[0]


def name_in(key: str) -> int:
    return int(key.split("/")[2])


def checked_key(key: str) -> str:
    """Raises ValueError unless a peer's key has four numbers that fit the engine's fields."""
    numbers = map(int, str(key).split("/"))
    if not all(0 <= each < 2**bits for each, bits in zip(numbers, _KEY_BITS, strict=True)):
        raise ValueError(f"{key!r} is not a key")
    return key
