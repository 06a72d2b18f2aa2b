"""One copy of a backup: its files, and the checks that tell whether it is whole."""

import contextlib
import dataclasses
import json
import os
import re
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import xxhash

FORMAT = 2
PROGRESS, STATE = "progress.json", "state.npz"
# Format 1 has these two instead of STATE. Its oldest copies lack the second.
WEIGHTS, BUILDS = "model.weights.h5", "optimizers.json"
NAME_IN_FORMAT_1 = re.compile(r"backup-[0-9a-f]{16}")

_BLOCK = 1 << 20


class BackupError(Exception):
    """A backup cannot be used. The text gives the cause and the remedy."""


class DamageError(Exception):
    """A copy is damaged. The text names a file, and says what is wrong with it."""


class LaterFormatError(DamageError):
    pass


@dataclass(frozen=True)
class Progress:
    epoch: int
    step: int  # those of that epoch which are done
    size: int
    position: list[Any] | None  # in sharded data
    # By an optimizer's path, the keys of the variables that it is built for.
    optimizers: dict[str, list[str]] = field(default_factory=dict)
    nodes: list[list[int]] = field(default_factory=list)  # their ranks
    compressed: list[dict[str, Any]] = field(default_factory=list)  # see compressors.py
    backend: str = "tensorflow"  # that Keras ran on


@dataclass(frozen=True)
class Copy:
    """A copy of a backup that has passed its check."""

    path: Path
    format: int
    progress: Progress
    files: list[str]


def own_file(rank: int) -> str:
    return f"rank-{rank}.npz"


def checked(path: Path) -> Copy:
    """Reads all of a copy's files. Raises DamageError unless they are as they were written."""
    if NAME_IN_FORMAT_1.fullmatch(path.name):
        return _checked_in_format_1(path)
    with _reading(path / PROGRESS) as file:
        data = file.read()
        record = json.loads(data)
        del record["checksum"]
        if data != _sealed(record):
            raise DamageError(f"{path / PROGRESS} does not match its checksum")
        if (version := record.pop("format")) != FORMAT:
            raise LaterFormatError(f"{path / PROGRESS} has format {version}")
        files = record.pop("files")
        progress = Progress(**record)
    for name, expected in files.items():
        checksum = _checksum_of(path / name)
        if checksum.length != expected["bytes"]:
            raise DamageError(
                f"{path / name} has {checksum.length} bytes instead of {expected['bytes']}"
            )
        if checksum.record() != expected:
            raise DamageError(f"{path / name} does not match its checksum")
    return Copy(path, FORMAT, progress, [PROGRESS, *files])


class Draft:
    """A copy that is being written."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._files: dict[str, dict[str, Any]] = {}

    @contextlib.contextmanager
    def creating(self, name: str) -> Iterator["_Writer"]:
        with creating(self.path / name) as file:
            writer = _Writer(file)
            yield writer
        self._files[name] = writer.checksum.record()

    def adopt(self, folder: str) -> None:
        """Makes the files that have been written into that folder a part of the copy."""
        found = (self.path / folder).rglob("[!.]*")  # the others are unfinished
        for path in sorted(filter(Path.is_file, found)):
            self._files[path.relative_to(self.path).as_posix()] = _checksum_of(path).record()

    def finish(self, progress: Progress) -> None:
        record = {"format": FORMAT, **dataclasses.asdict(progress), "files": self._files}
        with creating(self.path / PROGRESS) as file:
            file.write(_sealed(record))
        checked(self.path)


@contextlib.contextmanager
def creating(path: Path) -> Iterator[IO[bytes]]:
    """Opens a new file, and then syncs it and drops it from the cache, so checks read the disk."""
    try:
        with path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
            with contextlib.suppress(OSError):
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    except OSError as error:
        error.filename = error.filename or os.fspath(path)
        raise


class _Checksum:
    def __init__(self) -> None:
        self.length, self._digest = 0, xxhash.xxh3_128()

    def update(self, data: Any) -> None:
        self.length += memoryview(data).nbytes
        self._digest.update(data)

    def record(self) -> dict[str, Any]:
        return {"bytes": self.length, "xxh3_128": self._digest.hexdigest()}


class _Writer:
    """Checksums the bytes as they are written. It cannot seek, so none is rewritten unseen."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.checksum = file, _Checksum()

    def write(self, data: Any) -> int:
        self.checksum.update(data)
        return self._file.write(data)

    def flush(self) -> None:
        self._file.flush()


def _checksum_of(path: Path) -> _Checksum:
    checksum = _Checksum()
    with _reading(path) as file:
        while block := file.read(_BLOCK):
            checksum.update(block)
    return checksum


def _sealed(record: dict[str, Any]) -> bytes:
    checksum = xxhash.xxh3_128_hexdigest(json.dumps(record).encode())
    return json.dumps({**record, "checksum": checksum}).encode()


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[IO[bytes]]:
    try:
        with path.open("rb") as file:
            if not file.peek(1):
                raise DamageError(f"{path} is empty")
            yield file
    except (DamageError, ImportError, MemoryError):
        raise
    except FileNotFoundError:
        raise DamageError(f"{path} is missing") from None
    except Exception as error:  # each parser has its own ways to fail
        raise DamageError(f"{path} cannot be read ({type(error).__name__}: {error})") from None


def _checked_in_format_1(path: Path) -> Copy:
    """Checks a copy in format 1, whose only checksums are those of its zip files."""
    import h5py  # which comes with Keras

    with _reading(path / PROGRESS) as file:
        record = json.load(file)
        if record.keys() != {"epoch", "step", "size", "position", "callbacks", "format"}:
            raise ValueError("it has other fields than those of format 1")
        if record["format"] != 1:
            raise LaterFormatError(f"{path / PROGRESS} has format {record['format']}")
        progress = Progress(*(record[name] for name in ("epoch", "step", "size", "position")))
        archives = list(map(own_file, range(progress.size)))
    if (path / BUILDS).exists():
        with _reading(path / BUILDS) as file:
            progress = dataclasses.replace(progress, optimizers=dict(json.load(file)))
    for name in archives:
        with _reading(path / name) as file, zipfile.ZipFile(file) as archive:
            if archive.testzip() is not None:
                raise DamageError(f"{path / name} does not match its checksum")
    with _reading(path / WEIGHTS) as file, h5py.File(file) as weights:
        weights.visit(lambda _: None)
    return Copy(path, 1, progress, [PROGRESS, WEIGHTS, BUILDS, *archives])
