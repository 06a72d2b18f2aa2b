"""Moves files between rank 0, which has the folder, and the other ranks. All make each call."""

import contextlib
import io
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from byteps_like._core import collectives, job as _job
from byteps_like._core.arrays import Array
from byteps_like._core.objects import broadcast_json
from byteps_like._core.operations import Min
from byteps_like._training.backups.copies import BackupError, DamageError
from byteps_like.errors import JobError

_NAME = "backup"
# Rank 0 holds this much of the other ranks' files at a time, however many ranks there are.
_WINDOW = 16 << 20


class SharedFailure:
    """Turns an exception on any rank into the same OSError on all of them."""

    def __init__(self, title: str, remedy: str) -> None:
        self._title, self._remedy = title, remedy
        self._reason = ""
        self._cause: Exception | None = None

    @contextlib.contextmanager
    def catching(self) -> Iterator[None]:
        """Records an exception and goes on, so that all ranks make the same calls until `check`."""
        try:
            yield
        except JobError:
            raise
        except BackupError as error:
            self._reason = self._reason or str(error)
        except Exception as error:
            # Where the disk is at fault, a traceback adds nothing.
            is_plain = isinstance(error, OSError | DamageError)
            text = f"{type(error).__name__} on rank {_job.rank()}: {error}"
            self._reason = self._reason or f"{error if is_plain else text}; {self._remedy}"
            self._cause = self._cause or (None if is_plain else error)

    def check(self) -> None:
        """Raises on all ranks if any has failed. It also makes them wait until rank 0 is done."""
        size = _job.size()
        own = _job.current().index if self._reason else size
        if (first := int(collectives.push_pull(own, _NAME, Min))) < size:
            # Only rank 0's folder counts.
            text = f"{share_json(self._title)}: {share_json(self._reason, first)}"
            raise OSError(text) from self._cause

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        with self.catching():
            yield
        self.check()


def is_root() -> bool:
    return _job.current().index == 0


def share_json(value: Any, root: int = 0) -> Any:
    return broadcast_json(value, root, _NAME)


def gather_json(value: Any) -> list[Any]:
    line = np.frombuffer(f"{json.dumps(value)}\n".encode(), np.uint8)
    return list(map(json.loads, collectives.allgather(line, _NAME).tobytes().splitlines()))


def collect(own: io.BytesIO) -> Iterator[tuple[int, Array]]:
    """Gives rank 0 each rank's bytes, in order and in parts. Every rank must exhaust it."""
    data = np.frombuffer(own.getbuffer(), np.uint8)
    for spans in _windows(collectives.allgather([len(data)], _NAME).tolist()):
        part = data[slice(*spans[_job.current().index])]
        received, counts = collectives.alltoall(part, [len(part), *[0] * (len(spans) - 1)], _NAME)
        for rank, each in enumerate(np.split(received, np.cumsum(counts)[:-1])):
            if len(each):
                yield rank, each


def scatter(paths: Sequence[Path], failure: SharedFailure) -> io.BytesIO:
    """Gives each rank the file at its place in rank 0's list, or nothing."""
    own = io.BytesIO()
    for spans in _windows(_sizes_of(paths, _job.size(), failure)):
        parts = [_read(path, span, failure) for path, span in zip(paths, spans, strict=False)]
        counts = [len(each) for each in parts] + [0] * (len(spans) - len(parts))
        own.write(collectives.alltoall(_joined(parts), counts, _NAME)[0].data)
    return own


def share_file(paths: Sequence[Path], failure: SharedFailure) -> io.BytesIO:
    """Gives every rank the one file in rank 0's list."""
    shared = io.BytesIO()
    for (span,) in _windows(_sizes_of(paths, 1, failure)):
        parts = [_read(path, span, failure) for path in paths]
        shared.write(collectives.allgather(_joined(parts), _NAME).data)
    return shared


def _windows(sizes: list[int]) -> Iterator[list[tuple[int, int]]]:
    """Cuts the joined files into windows. Yields each window's start and end in every file."""
    starts = np.cumsum(sizes) - sizes
    for offset in range(0, sum(sizes), _WINDOW):
        begins, ends = (np.clip(edge - starts, 0, sizes) for edge in (offset, offset + _WINDOW))
        yield list(zip(begins.tolist(), ends.tolist(), strict=True))


def _sizes_of(paths: Sequence[Path], count: int, failure: SharedFailure) -> list[int]:
    sizes = [0] * count
    with failure.catching():
        sizes[: len(paths)] = [each.stat().st_size for each in paths]
    return list(share_json(sizes))


def _read(path: Path, span: tuple[int, int], failure: SharedFailure) -> bytes:
    if span[0] < span[1]:
        with failure.catching(), path.open("rb") as file:
            file.seek(span[0])
            return file.read(span[1] - span[0])
    return b""


def _joined(parts: list[bytes]) -> Array:
    return np.frombuffer(b"".join(parts), np.uint8)
