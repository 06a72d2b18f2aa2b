"""Merges the output of many processes, line by line, each line behind its process's name."""

import os
import select
from dataclasses import dataclass

_LONGEST_LINE = 1 << 20
_ERASE_LINE = b"\r\x1b[2K"
# Without wrapping, so that erasing one row always erases all of it.
_LIVE_LINE = b"\x1b[?7l%b\x1b[0m\x1b[?7h"


@dataclass
class Stream:
    """One process's stdout or stderr."""

    prefix: bytes
    target: int
    unfinished: bytes = b""


class Console:
    """A progress bar redraws its line after a carriage return. A log gets only its last state;
    a terminal also shows the first unfinished line, live, below the finished ones."""

    def __init__(self) -> None:
        self._terminals = {target for target in (1, 2) if os.isatty(target)}
        self._live_streams: list[Stream] = []
        self._live_target: int | None = None

    def stream(self, name: str, target: int) -> Stream:
        stream = Stream(f"[{name}] ".encode(), target)
        if target in self._terminals:
            self._live_streams.append(stream)
        return stream

    def feed(self, stream: Stream, data: bytes) -> None:
        *lines, rest = (stream.unfinished + data).split(b"\n")
        rest = rest[max(rest.rstrip(b"\r").rfind(b"\r"), 0) :]
        if len(rest) > _LONGEST_LINE:
            lines, rest = [*lines, rest], b""
        stream.unfinished = rest
        self._show(stream.target, b"".join(stream.prefix + _shown(line) + b"\n" for line in lines))

    def finish(self, stream: Stream) -> None:
        if stream.unfinished:
            self.feed(stream, b"\n")

    def say(self, text: str) -> None:
        self._show(2, f"bpslaunch: {text}\n".encode(errors="backslashreplace"))

    def _show(self, target: int, lines: bytes) -> None:
        if self._live_target is not None:
            _write(self._live_target, _ERASE_LINE)
        _write(target, lines)
        live = next((stream for stream in self._live_streams if stream.unfinished), None)
        self._live_target = None if live is None else live.target
        if live is not None:
            _write(live.target, _LIVE_LINE % (live.prefix + _shown(live.unfinished)))


def _shown(line: bytes) -> bytes:
    return line.rstrip(b"\r").rpartition(b"\r")[2].rstrip(b"\b")


def _write(target: int, data: bytes) -> None:
    while data:
        try:
            data = data[os.write(target, data) :]
        except BlockingIOError:
            select.select([], [target], [])
        except OSError:
            return  # nobody reads any more, which is no reason to stop training
