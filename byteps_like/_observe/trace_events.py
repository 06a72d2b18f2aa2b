"""Turns the engines' lines (csrc/transport/tracer.h) into Chrome trace events on one clock."""

import contextlib
import itertools
import math
import time
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import Any

Event = dict[str, Any]

_DRIFT = 1e-4  # the most by which two clocks' rates differ
_MOST_HELD = 1 << 17
_SHORTEST_WAIT = 5000  # µs; less may be a round trip, or the jitter of the operating system
_LONGEST_NAME = 300  # with every character escaped, an event still fits a page


class _Offset:
    """How far a process's clock is ahead of rank 0's. Each round trip narrows that down."""

    def __init__(self) -> None:
        self._least, self._most, self._as_of = -math.inf, math.inf, 0

    def narrow(self, asked: int, answered: int, heard: int) -> None:
        slack = (heard - self._as_of) * _DRIFT
        self._least = max(self._least - slack, answered - heard)
        self._most = min(self._most + slack, answered - asked)
        self._as_of = heard

    def value(self) -> int:
        """The best estimate. It is 0 if the bounds allow that, as they do on rank 0's host."""
        return 0 if self._least <= 0 <= self._most else round((self._least + self._most) / 2)


class Translator:
    def __init__(self, labels: Sequence[str]) -> None:
        self._labels = labels
        self._epoch = time.time_ns() - time.monotonic_ns()
        self._offsets: dict[int, _Offset] = {}
        self._held_lines: defaultdict[int, deque[str]] = defaultdict(
            lambda: deque(maxlen=_MOST_HELD)
        )
        # A shard knows only keys, so its sums wait here until some rank has named their tensor.
        self._unnamed: OrderedDict[str, list[tuple[int, list[str]]]] = OrderedDict()
        self._titles: OrderedDict[str, str] = OrderedDict()
        self._tracks: defaultdict[tuple[int, str], list[list[int]]] = defaultdict(list)
        self._track_ids = itertools.count(len(labels) + 1)  # viewers mix up equal pids and tids

    def processes(self) -> Iterator[Event]:
        for index, label in enumerate(self._labels):
            common = {"ph": "M", "pid": index + 1}
            yield common | {"name": "process_name", "args": {"name": label[:_LONGEST_NAME]}}
            yield common | {"name": "process_sort_index", "args": {"sort_index": index}}

    def translate(self, process: int, heard: int, lines: list[str]) -> Iterator[Event]:
        held = self._held_lines[process]
        for line in lines:
            with contextlib.suppress(ValueError):  # a peer's bytes
                if line.startswith("clock "):
                    asked, answered = map(int, line.split()[1:])
                    self._offsets.setdefault(process, _Offset()).narrow(asked, answered, heard)
                elif line == "lost":
                    name = "rank 0 fell behind, and some events are missing"
                    yield {"ph": "i", "s": "g", "name": name, "pid": 1, "ts": self._time(0, heard)}
                else:
                    held.append(line)
        while held and process in self._offsets:
            kind, *fields = held.popleft().split(" ", 10)
            with contextlib.suppress(ValueError):
                if kind == "op":
                    yield from self._op(process, fields)
                elif kind == "sum" and fields:
                    self._unnamed.setdefault(fields[0], []).append((process, fields))
                    if fields[0] in self._titles:
                        yield from self._sums(fields[0])
        while len(self._unnamed) > _MOST_HELD:
            yield from self._sums(next(iter(self._unnamed)))

    def finish(self) -> Iterator[Event]:
        for key in list(self._unnamed):
            yield from self._sums(key)

    def _time(self, process: int, nanoseconds: int) -> int:
        """Converts a process's time to rank 0's clock, in microseconds since 1970."""
        offset = self._offsets[process].value() if process else 0
        return (nanoseconds - offset + self._epoch) // 1000

    def _op(self, process: int, fields: list[str]) -> Iterator[Event]:
        key, *stamps, succeeded, size, latest, title = fields
        began, approved, first_push, last_push, ended = (
            self._time(process, stamp) if stamp else 0 for stamp in map(int, stamps)
        )
        title = self._titles[key] = title[:_LONGEST_NAME]
        if len(self._titles) > _MOST_HELD:
            self._titles.popitem(last=False)
        details = {"step": _step(key), "bytes": int(size)}
        details["µs until all ranks had come"] = (approved or ended) - began
        spans = [(title if succeeded == "1" else f"{title} (failed)", began, ended, details)]
        waiting = self._waiting(process, int(latest) - 1, bool(approved), succeeded == "1")
        phases = _phases(began, first_push, last_push, ended, waiting, approved or ended)
        spans += [(label, start, end, {}) for label, start, end in phases]
        yield from self._on_a_track(process, title, spans)
        yield from self._sums(key)

    def _waiting(self, process: int, latest: int, is_approved: bool, succeeded: bool) -> str:
        """The name of the span until all ranks had come, if this one was not the last."""
        if not is_approved:
            return "" if succeeded else "waiting for other ranks"
        if latest == process or not 0 <= latest < len(self._labels):
            return ""
        return f"waiting for {self._labels[latest].partition(' (')[0]}"

    def _sums(self, key: str) -> Iterator[Event]:
        title = self._titles.get(key, "an unknown tensor")
        for process, fields in self._unnamed.pop(key, []):
            with contextlib.suppress(ValueError):
                began, ended, busy, size = map(int, fields[1:])
                details = {"step": _step(key), "bytes": size, "µs of summing": busy // 1000}
                span = ("sum", self._time(process, began), self._time(process, ended), details)
                yield from self._on_a_track(process, f"sum of {title}", [span])

    def _on_a_track(
        self, process: int, name: str, spans: list[tuple[str, int, int, dict[str, int]]]
    ) -> Iterator[Event]:
        """Puts the spans on a free track, where spans may only nest. The first holds the rest."""
        _, began, ended, _ = spans[0]
        tracks = self._tracks[process, name]
        track = next((each for each in tracks if each[1] <= began), None)
        if track is None:
            tracks.append(track := [next(self._track_ids), 0])
            named = {"name": "thread_name", "args": {"name": name}}
            yield {"ph": "M", "pid": process + 1, "tid": track[0]} | named
        track[1] = ended
        for label, start, end, details in spans:
            event = {"ph": "X", "cat": "Comm", "name": label, "pid": process + 1, "tid": track[0]}
            yield event | {"ts": start, "dur": end - start, "args": details}


def _phases(
    began: int, first_push: int, last_push: int, ended: int, waiting: str, all_came: int
) -> list[tuple[str, int, int]]:
    """Splits an exchange into queue, push and pull, and fits in any wait for a late rank."""
    phases = [("queue", began, first_push), ("push", first_push, last_push)] if first_push else []
    phases.append(("pull", last_push or began, ended))
    # The wait takes the place of the beginning of the last phase that it covers for long.
    for place, (label, start, end) in reversed(list(enumerate(phases if waiting else []))):
        if (resumed := min(end, all_came)) - start >= _SHORTEST_WAIT:
            phases[place : place + 1] = [(waiting, start, resumed), (label, resumed, end)]
            break
    return phases


def _step(key: str) -> int:
    return int(key.rpartition("/")[2]) + 1
