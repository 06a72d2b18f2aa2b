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
    approved: bool  # whether its verdict has come, and so every member has begun it
    members: list[int]  # the ranks of its process set; filled in only for the oldest waits
    kind: int
    event: int  # that `Handle.wait` blocks on; 0 for a framework's op

    @property
    def is_of_framework(self) -> bool:
        return self.event == 0 and self.kind != Kind.STAND_IN


class View(NamedTuple):
    """The pending ops. Empty unless an op has waited for a second, or the rank is in `join`."""

    waits: list[Wait]  # the oldest first
    ops_begun: int
    is_joining: bool

    @property
    def stalled(self) -> list[Wait]:
        """The waits other than joins, since a join may rightly take long."""
        return [wait for wait in self.waits if wait.kind != Kind.JOIN]


def read_view(engine: _native.Worker) -> View:
    waits, ops_begun, is_joining = engine.view()
    return View(list(map(Wait._make, waits)), ops_begun, is_joining)


def epoch_in(key: str) -> str:
    """The "process set/epoch" part of a key."""
    return key.rsplit("/", 2)[0]


def name_in(key: str) -> int:
    return int(key.split("/")[2])


def check_key(key: str) -> None:
    """Raises ValueError unless a peer's key has four numbers that fit the engine's fields."""
    numbers = map(int, str(key).split("/"))
    if not all(0 <= each < 2**bits for each, bits in zip(numbers, _KEY_BITS, strict=True)):
        raise ValueError(f"{key!r} is not a key")
