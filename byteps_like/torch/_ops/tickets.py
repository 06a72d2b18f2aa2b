"""The integers that stand for asynchronous calls in BytePS and Horovod."""

import itertools
from typing import Any, NamedTuple

from byteps_like._core.handles import Handle
from byteps_like.errors import UsageError
from byteps_like.torch._ops.dialect import Dialect
from byteps_like.torch._ops.torch_internals import untraced
from byteps_like.torch._ops.waiting import wait

Key = tuple[int | None, str]  # a process set, and an exchange's name


class _Entry(NamedTuple):
    handle: Handle[Any]
    dialect: Dialect
    key: Key
    looks: int  # before it began


_numbers = itertools.count(1)
_entries: dict[int, _Entry] = {}
_latest: dict[Key, int] = {}
_looks = 0  # how often the program has waited for a call, or seen one end


def issue(handle: Handle[Any], dialect: Dialect, key: Key) -> int:
    _latest[key] = number = next(_numbers)
    _entries[number] = _Entry(handle, dialect, key, _looks)
    return number


def is_in_flight(key: Key) -> bool:
    """Whether a call of that name has not ended, or the program cannot know that it has.

    The second case keeps the answer from depending on how fast the engine was.
    """
    entry = _entries.get(_latest.get(key, 0))
    return entry is not None and (entry.looks == _looks or not entry.handle.done())


def result_of(handle: Handle[Any], dialect: Dialect) -> Any:
    global _looks
    _looks += 1
    with dialect.errors():
        return wait(handle)


@untraced
def poll(handle: int) -> bool:
    """Whether `synchronize` would return, or raise, at once."""
    global _looks
    if (entry := _entries.get(handle)) is None:
        raise UsageError(f"the handle {handle!r} is unknown, or has been synchronized already")
    is_done = entry.handle.done()
    _looks += is_done
    return is_done


@untraced
def synchronize(handle: int) -> Any:
    """Waits for an asynchronous call, and returns its result. A spent handle gives None."""
    if (entry := _entries.pop(handle, None)) is None:
        return None
    if _latest.get(entry.key) == handle:
        del _latest[entry.key]
    return result_of(entry.handle, entry.dialect)
