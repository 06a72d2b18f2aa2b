"""A group of child processes that cannot outlive this one."""

import contextlib
import os
import secrets
import selectors
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from typing_extensions import Self

from byteps_like._old_python import in_process_group
from byteps_like.errors import UsageError
from byteps_like.launcher.start.console import PlainOutput
from byteps_like.launcher.start.outlet import write_all

# `remote` writes this first. Before it, a login script might print anything, or consume input.
GREETING = b"\0byteps_like awaits its order\0"
# The watchdog leads the process group, and kills the group when its own input ends. So children and
# grandchildren die even if the launcher gets SIGKILL. It also kills the groups in the last line
# that it read, since a child such as `timeout` makes a group for itself. Those that have
# a session of their own it finds by the variable that it is given, which they have inherited.
_WATCHDOG_SCRIPT = """trap '' HUP INT QUIT TERM USR1
others=; while read -r line; do others=$line; done
heirs=$(grep -lszx "$1=1" /proc/[0-9]*/environ | cut -d / -f 3)
kill -s KILL -- $heirs $others 0 2> /dev/null"""
_LAST_OUTPUT_TIME = 2.0
_KEPT_OUTPUT = 1 << 16  # enough for a traceback through Keras


@dataclass
class Child:
    rank: int | None  # None for a server, or for an elastic worker
    label: str
    process: subprocess.Popen[bytes]
    host: str | None = None  # if the process is ssh
    request: bytes = b""  # the start request, until the far end has greeted
    before_greeting: bytes = b""
    name: str = ""  # under which the scheduler knows it
    started_at: float = field(default_factory=time.monotonic)
    exited_at: float | None = None
    last_output: dict[int, bytes] = field(default_factory=dict)  # of stdout and of stderr

    @property
    def running(self) -> bool:
        return self.exited_at is None

    @property
    def is_logging_in(self) -> bool:
        return bool(self.request)

    @property
    def exit_code(self) -> int:
        code = self.process.returncode
        return code if code >= 0 else 128 - code


def _start_watchdog(mark: str) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        ["/bin/sh", "-c", _WATCHDOG_SCRIPT, "sh", mark],
        stdin=subprocess.PIPE,
        **in_process_group(0),
    )


class ProcessGroup:
    def __init__(self, console: PlainOutput) -> None:
        self.children: list[Child] = []
        self._console = console
        self._pipes = selectors.DefaultSelector()
        self._mark = f"_OF_BPSLAUNCH_{secrets.token_hex(8)}"
        self._watchdog = _start_watchdog(self._mark)
        self._ssh_watchdog: subprocess.Popen[bytes] | None = None  # `signal` spares its group

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.signal(signal.SIGKILL)
        self._watchdog.communicate()
        _start_watchdog(self._mark).communicate()  # the first has died with its group
        # A grandchild that left the group may hold a pipe open for ever, and so may ssh.
        deadline = time.monotonic() + _LAST_OUTPUT_TIME
        while self.has_writers() and time.monotonic() < deadline:
            self._pass_on(0.1)
        if self._ssh_watchdog is not None:
            self._ssh_watchdog.communicate()
        for child in self.children:
            child.process.kill()
            child.process.wait()
        for key in list(self._pipes.get_map().values()):
            self._close(key)
        self._pipes.close()
        self._console.outlet.flush()

    def start(
        self,
        rank: int | None,
        name: str,
        command: Sequence[str],
        environment: Mapping[str, str],
        host: str | None = None,
        request: bytes = b"",
    ) -> Child:
        """With a `host`, the command is ssh, and `request` is for `remote` at its far end."""
        # Reading the terminal from outside its foreground group would stop the process.
        source = None if rank == 0 and not os.isatty(0) else subprocess.DEVNULL
        watchdog = self._watchdog
        if host is not None:
            self._ssh_watchdog = self._ssh_watchdog or _start_watchdog(self._mark)
            source, watchdog = subprocess.PIPE, self._ssh_watchdog
        streams = [self._console.stream(name, target) for target in (1, 2)]
        try:
            process = subprocess.Popen(
                command,
                env=environment if host else {**environment, self._mark: "1"},
                stdin=source,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                **in_process_group(watchdog.pid),
            )
        except OSError as error:
            hint = _hint(command[0])
            raise UsageError(f"cannot run {command[0]!r}: {error.strerror}{hint}") from error
        child = Child(rank, name, process, host, request)
        self.children.append(child)
        self._update_watchdog()
        for pipe, stream in zip((process.stdout, process.stderr), streams, strict=True):
            assert pipe is not None
            self._pipes.register(pipe, selectors.EVENT_READ, (pipe, stream, child))
        return child

    def kill(self, child: Child, inner_pid: int | None = None) -> None:
        """`inner_pid` is the worker's own, if the child is only a shell around it."""
        if inner_pid and child.host is None:
            self.kill_descendant(inner_pid)
        child.process.kill()

    def kill_descendant(self, pid: int) -> bool:
        """Returns whether there was such a process in this group."""
        with contextlib.suppress(ProcessLookupError, OverflowError):
            if pid and os.getpgid(pid) == self._watchdog.pid:
                os.kill(pid, signal.SIGKILL)
                return True
        return False

    def poll(self, seconds: float) -> list[Child]:
        """Passes output on, waiting at most `seconds` for some. Returns who has just exited."""
        if self._console.outlet.await_room(seconds):  # or else the children wait, as at any pipe
            self._pass_on(seconds)
        exited = [
            each for each in self.children if each.running and each.process.poll() is not None
        ]
        for child in exited:
            child.exited_at = time.monotonic()
            if child.process.stdin:
                child.process.stdin.close()
        if exited:
            self._update_watchdog()
        return exited

    def _pass_on(self, seconds: float) -> None:
        for key, _ in self._pipes.select(seconds):
            pipe, stream, child = key.data
            if not (data := os.read(key.fd, 1 << 16)):
                self._close(key)
            elif child.is_logging_in and pipe is child.process.stdout:
                self._console.feed(stream, _without_greeting(child, data))
            else:
                self._console.feed(stream, data)
                earlier = child.last_output.get(stream.target, b"")
                child.last_output[stream.target] = (earlier + data)[-_KEPT_OUTPUT:]

    def drain(self) -> None:
        """Passes on the output that is waiting, as after a child's exit."""
        deadline = time.monotonic() + _LAST_OUTPUT_TIME
        while self._pipes.select(0) and time.monotonic() < deadline:
            self._pass_on(0)

    def _update_watchdog(self) -> None:
        """Lists the running children's groups. An exited child's id may go to another process."""
        own = [each.process for each in self.children if each.host is None]
        groups = [f"-{each.pid}" for each in own if each.returncode is None]
        _write_to(self._watchdog, f"{' '.join(groups)}\n".encode())

    def has_writers(self) -> bool:
        """Whether a child, or a process that it has left behind, still has its output open."""
        return bool(self._pipes.get_map())

    def signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._watchdog.pid, number)
        for child in self.children:
            if child.is_logging_in:
                child.process.kill()
            elif child.host is not None:
                _write_to(child.process, bytes([number]))  # one byte is also its msgpack encoding
            elif child.process.poll() is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(child.process.pid, number)  # if it has made a group of its own

    def _close(self, key: selectors.SelectorKey) -> None:
        pipe, stream, child = key.data
        if pipe is child.process.stdout:
            self._console.feed(stream, child.before_greeting)
        self._console.finish(stream)
        self._pipes.unregister(pipe)
        pipe.close()


def _without_greeting(child: Child, data: bytes) -> bytes:
    """Answers the greeting with the start request. Returns the output around the greeting."""
    before, greeting, after = (child.before_greeting + data).partition(GREETING)
    if not greeting:
        child.before_greeting = before[-len(GREETING) :]
        return before[: -len(GREETING)]
    request, child.request, child.before_greeting = child.request, b"", b""
    _write_to(child.process, request)
    return before + after


def _write_to(process: subprocess.Popen[bytes], data: bytes) -> None:
    if process.stdin and not process.stdin.closed:
        write_all(process.stdin.fileno(), data)


def _hint(program: str) -> str:
    if program.endswith(".py") and " " not in program:
        return f"; did you mean `python {program}`?"
    if "=" in program and program.partition("=")[0].isidentifier():
        return "; no shell runs the command, so set variables with -x NAME=VALUE"
    return "; give a command's words as separate arguments" if " " in program else ""
