"""How far the job has come through its sharded data. Elastic state saves and restores this."""

from collections.abc import Sequence
from typing import Any, NamedTuple


class Position(NamedTuple):
    epoch: int = 0
    offset: int = 0  # what is done of that epoch: samples, or for files the steps of the last deal
    deals: Sequence[int] = ()  # for files; see `file_sharding.py`


# Cursors are told apart by their number of samples, or their files, and by their seed. A new rank
# has those too.
Positions = dict[tuple[int, int], Position]
cursors: dict[tuple[int, int], Any] = {}  # it outlasts the data, which may be made anew
destinations: Positions = {}


def current() -> Positions:
    return {key: cursor.position for key, cursor in cursors.items()} | destinations


def go_to(wanted: Positions) -> None:
    """Moves each cursor to its position at its next use, also one that has yet to be made."""
    destinations.clear()
    destinations.update(dict.fromkeys(cursors, Position()) | wanted)
