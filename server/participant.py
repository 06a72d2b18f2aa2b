"""What the scheduler knows of one process, and how it names it."""

import time
from collections import deque
from dataclasses import dataclass, field

from byteps_like._config.settings import Settings
from byteps_like._control.messages import Done, Progress, Register, Report

MOST_THREADS = 64
_MOST_NAMED = 8
_REPORTS_KEPT = 10


@dataclass
class Participant:
    register: Register
    settings: Settings
    label: str
    rank: int  # of a worker
    report: Report | None = None
    ready: bool = False
    done: Done | None = None
    lost: bool = False
    heard_at: float = field(default_factory=time.monotonic)
    reports: deque[Progress] = field(default_factory=lambda: deque(maxlen=_REPORTS_KEPT))

    @property
    def host(self) -> str:
        return _host(self.register)

    @property
    def is_server(self) -> bool:
        return self.settings.role == "server"

    @property
    def is_present(self) -> bool:
        return self.done is None and not self.lost


def place_of(each: Participant) -> tuple[bool, int, str, int, str]:
    rank = 0 if each.is_server else each.rank
    return each.is_server, rank, each.register.host, each.register.pid, each.register.process


def label_of(role: str, register: Register) -> str:
    return f"{role} (pid {register.pid} on {_host(register)})"


def _host(register: Register) -> str:
    name = register.host[:255]
    return name if name.isprintable() else repr(name)


def some(names: list[str]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {more} more" if more > 0 else "")
