"""What the kernel says of this process's threads, native ones included."""

import contextlib
import enum
import platform
from pathlib import Path
from typing import NamedTuple

_TASKS = Path("/proc/self/task")


class _SystemCalls(NamedTuple):
    futex: int
    sleeps: tuple[int, ...]
    polls: tuple[int, ...]


_NUMBERS = {
    "x86_64": _SystemCalls(202, (35, 219, 230), (7, 23, 43, 232, 270, 271, 281, 288, 441)),
    "aarch64": _SystemCalls(98, (101, 115, 128), (22, 72, 73, 202, 242, 441)),
}.get(platform.machine())
_FUTEX_PRIVATE = 128


class State(enum.Enum):
    PARKED = enum.auto()  # without a time limit, until another thread of this process wakes it
    TIMED = enum.auto()  # the same, with a time limit
    SLEEPING = enum.auto()
    POLLING = enum.auto()  # for any of several files or sockets, as a library's idle threads do
    WORKING = enum.auto()  # computing, reading or anything else, or the kernel does not say


class Task(NamedTuple):
    name: str
    state: State
    switches: int  # how often it has been given the processor
    ticks: int  # of processor time, at 100 a second


def read_tasks() -> dict[int, Task]:
    """Reads every thread, by its native id. Raises OSError where there is no /proc."""
    tasks = {}
    for folder in _TASKS.iterdir():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # it has just ended
            tasks[int(folder.name)] = _read(folder)
    return tasks


def _read(folder: Path) -> Task:
    head, _, rest = (folder / "stat").read_text(errors="replace").rpartition(")")
    user_ticks, system_ticks = rest.split()[11:13]
    status = (folder / "status").read_text(errors="replace").splitlines()
    switches = sum(int(line.split()[1]) for line in status if "ctxt_switches:" in line)
    return Task(
        head.partition("(")[2], _state(folder), switches, int(user_ticks) + int(system_ticks)
    )


def _state(folder: Path) -> State:
    try:
        first, *arguments = (folder / "syscall").read_text().split()
        number = int(first)
    except (OSError, ValueError):  # it says "running"; some sandboxes lack the file
        return State.WORKING
    if _NUMBERS is None:
        return State.WORKING
    # Another process can wake a thread that waits on a futex which is not private.
    if number == _NUMBERS.futex and int(arguments[1], 16) & _FUTEX_PRIVATE:
        return State.TIMED if int(arguments[3], 16) else State.PARKED
    if number in _NUMBERS.sleeps:
        return State.SLEEPING
    return State.POLLING if number in _NUMBERS.polls else State.WORKING
