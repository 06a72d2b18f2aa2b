"""A backup on disk. The file `latest` names the one complete copy, and is replaced atomically."""

import contextlib
import dataclasses
import json
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

_FORMAT = 1
_COPY = re.compile(r"backup-[0-9a-f]{16}")
WEIGHTS, PROGRESS = "model.weights.h5", "progress.json"
BUILDS = "optimizers.json"  # which weights each is built for; older backups lack it


@dataclass(frozen=True)
class Progress:
    epoch: int
    step: int  # those of that epoch which are done
    size: int
    position: list[Any] | None  # of sharded data: its epoch, and the samples of that which are done
    callbacks: dict[str, dict[str, Any]]  # what EarlyStopping and its kin have seen
    format: int = _FORMAT

    def encode(self) -> bytes:
        return json.dumps(dataclasses.asdict(self)).encode()

    @classmethod
    def decode(cls, data: bytes) -> Self:
        fields = json.loads(data)
        if fields["format"] != _FORMAT:
            raise ValueError(f"it has format {fields['format']}, of a later version of byteps_like")
        return cls(**fields)


class BackupFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._latest = path / "latest"

    def latest(self) -> Path | None:
        if not self._latest.exists():
            return None
        name = self._latest.read_text().strip()
        if not _COPY.fullmatch(name):
            raise ValueError(f"{self._latest} names no backup")
        return self.path / name

    @contextlib.contextmanager
    def new_copy(self) -> Iterator[Path]:
        """An empty folder, which becomes the latest backup unless filling it fails."""
        copy = self.path / f"backup-{secrets.token_hex(8)}"
        copy.mkdir(parents=True)
        try:
            yield copy
            (copy / "latest").write_text(f"{copy.name}\n")
            for each in [*copy.iterdir(), copy, self.path]:
                _flush(each)
            (copy / "latest").replace(self._latest)
            _flush(self.path)
        finally:
            self._remove_all_but(self.latest())

    def delete(self) -> None:
        """Other files in the folder stay."""
        self._latest.unlink(missing_ok=True)
        self._remove_all_but(None)
        with contextlib.suppress(OSError):
            self.path.rmdir()

    def _remove_all_but(self, kept: Path | None) -> None:
        for each in self.path.glob("backup-*"):
            if each != kept and _COPY.fullmatch(each.name):
                shutil.rmtree(each)


def own_file(rank: int) -> str:
    return f"rank-{rank}.npz"


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
