"""A group of child processes that cannot outlive this one."""

import contextlib
import os
import selectors
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from byteps_like.errors import UsageError
from byteps_like.launcher.console import Console

# It leads the process group, and kills it when its input ends: so also when the launcher is
# killed with SIGKILL, and also the children's children.
_GUARDIAN = ["/bin/sh", "-c", "trap '' HUP INT QUIT TERM USR1; read -r _; kill -s KILL 0"]
_LAST_OUTPUT_TIME = 2.0


@dataclass
class Child:
    rank: int | None  # None for a server
    label: str
    process: subprocess.Popen[bytes]
    exited_at: float | None = None

    @property
    def running(self) -> bool:
        return self.exited_at is None


class ProcessGroup:
    def __init__(self, console: Console) -> None:
        self.children: list[Child] = []
        self._console = console
        self._pipes = selectors.DefaultSelector()
        self._guardian = subprocess.Popen(_GUARDIAN, stdin=subprocess.PIPE, process_group=0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.signal(signal.SIGKILL)
        self._guardian.communicate()
        for child in self.children:
            child.process.wait()
        # A grandchild that left the group may hold a pipe open for ever.
        deadline = time.monotonic() + _LAST_OUTPUT_TIME
        while self._pipes.get_map() and time.monotonic() < deadline:
            self.attend(0.1)
        for key in list(self._pipes.get_map().values()):
            self._close(key)
        self._pipes.close()

    def start(
        self,
        rank: int | None,
        name: str,
        command: Sequence[str],
        environment: Mapping[str, str],
        label: str | None = None,
        order: bytes | None = None,
    ) -> Child:
        """With an `order` the command is ssh, whose input takes that and then any signals."""
        # Reading the terminal from outside its foreground group would stop the process.
        reads_input = rank == 0 and not os.isatty(0)
        try:
            process = subprocess.Popen(
                command,
                env=environment,
                stdin=subprocess.PIPE if order else None if reads_input else subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                process_group=0 if order else self._guardian.pid,
            )
        except OSError as error:
            hint = "; give a command's words as separate arguments" if " " in command[0] else ""
            raise UsageError(f"cannot run {command[0]!r}: {error.strerror}{hint}") from error
        child = Child(rank, label or (name if rank is None else f"rank {rank}"), process)
        self.children.append(child)
        _tell(child, order or b"")
        for pipe, target in ((process.stdout, 1), (process.stderr, 2)):
            assert pipe is not None
            self._pipes.register(
                pipe, selectors.EVENT_READ, (pipe, self._console.stream(name, target))
            )
        return child

    def kill(self, child: Child, inner_pid: int | None = None) -> None:
        """`inner_pid` is the worker's own, if the child is only a shell around it."""
        with contextlib.suppress(ProcessLookupError):
            if (
                inner_pid
                and not child.process.stdin
                and os.getpgid(inner_pid) == self._guardian.pid
            ):
                os.kill(inner_pid, signal.SIGKILL)
        child.process.kill()

    def attend(self, seconds: float) -> list[Child]:
        """Passes output on, waiting at most `seconds` for some. Returns who has just exited."""
        for key, _ in self._pipes.select(seconds):
            if data := os.read(key.fd, 1 << 16):
                self._console.feed(key.data[1], data)
            else:
                self._close(key)
        exited = [
            each for each in self.children if each.running and each.process.poll() is not None
        ]
        for child in exited:
            child.exited_at = time.monotonic()
            if child.process.stdin:
                child.process.stdin.close()
        return exited

    def has_writers(self) -> bool:
        """Whether a child, or a process that it has left behind, still has its output open."""
        return bool(self._pipes.get_map())

    def signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._guardian.pid, number)
        for child in self.children:
            if child.process.stdin and number != signal.SIGKILL:
                _tell(child, b"%d\n" % number)
            elif (
                child.process.poll() is None and os.getpgid(child.process.pid) != self._guardian.pid
            ):
                child.process.send_signal(number)  # it made a group of its own

    def _close(self, key: selectors.SelectorKey) -> None:
        pipe, stream = key.data
        self._console.finish(stream)
        self._pipes.unregister(pipe)
        pipe.close()


def _tell(child: Child, data: bytes) -> None:
    if child.process.stdin and not child.process.stdin.closed:
        with contextlib.suppress(BrokenPipeError):
            os.write(child.process.stdin.fileno(), data)
