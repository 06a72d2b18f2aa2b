"""A backup's folder: which copy to resume from, and which copies may be deleted.

A copy gets its name only when it has been verified, and loses it before it is deleted. So whatever
ends in `.partial` is unfinished, and a copy that fails its check has been damaged since.
"""

import contextlib
import os
import re
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path

from byteps_like._files import sync_folder
from byteps_like._training.backups.copies import (
    NAME_IN_FORMAT_1,
    BackupError,
    Copy,
    DamageError,
    Draft,
    LaterFormatError,
    checked,
    creating,
)

_LATEST, _PARTIAL = "latest", ".partial"
_SET_ASIDE = "set-aside.txt"  # in a copy that is neither used nor deleted
_NAME = re.compile(r"backup-(\d{6,15})")
_COPIES_KEPT = 2


class BackupFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._latest = path / _LATEST
        self._reported: set[Path] = set()  # damaged copies

    def last_whole_copy(self) -> Copy | None:
        """The newest undamaged copy; None if there is no backup. It warns of those it skips."""
        faults, named = [], None
        try:
            named = self._named()
        except DamageError as damage:
            faults.append(str(damage))
        copies = [each for each in self._copies() if each == named or not _is_set_aside(each)]
        if not (faults or named):
            if not copies:
                self._mention_leftovers()
                return None
            faults.append(f"{self._latest} is missing")
        if named and named not in copies:
            faults.append(f"{named}, which {self._latest} names, is missing")
        for path in sorted(copies, key=lambda each: _age_of(each, named)):
            try:
                copy = checked(path)
            except LaterFormatError as later:
                raise BackupError(f"{later}, of a later byteps_like; upgrade to that") from None
            except DamageError as damage:
                faults.append(str(damage))
                self._reported.add(path)
                continue
            if named != path and not faults:
                faults.append(f"{self._latest} names an earlier copy")
            if faults:
                warnings.warn(
                    f"{'; '.join(faults)}. Training resumes from the last whole copy, {path}, "
                    f"after {copy.progress.step} steps of epoch {copy.progress.epoch + 1}.",
                    stacklevel=1,
                )
            return copy
        raise BackupError(
            f"{'; '.join(faults)}. No copy is whole, and nothing has been deleted. Put back what "
            "is damaged, or give another backup_dir to begin afresh"
        )

    @contextlib.contextmanager
    def drafting(self) -> Iterator[Draft]:
        """A new copy, which leaves no trace unless it is published."""
        self.path.mkdir(parents=True, exist_ok=True)
        self._remove_partial_copies()
        names = (_NAME.fullmatch(each.stem) for each in self.path.iterdir())
        number = max((int(name[1]) for name in names if name), default=0) + 1
        draft = Draft(self.path / f"backup-{number:06}{_PARTIAL}")
        draft.path.mkdir()
        try:
            yield draft
        finally:
            self._remove_partial_copies()

    def publish(self, draft: Draft) -> None:
        """Makes a finished draft the latest copy, and keeps one whole copy before it."""
        named, path = None, draft.path.with_suffix("")
        with contextlib.suppress(DamageError):
            named = self._named()
        with creating(draft.path / _LATEST) as file:  # now, since the disk may be full
            file.write(f"{path.name}\n".encode())
        sync_folder(draft.path)
        draft.path.rename(path)
        sync_folder(self.path)
        (path / _LATEST).replace(self._latest)
        sync_folder(self.path)
        earlier = [each for each in self._copies() if each != path]
        self._prune(sorted(earlier, key=lambda each: _age_of(each, named)), _COPIES_KEPT - 1)

    def delete(self) -> None:
        """Deletes the whole copies. Damaged copies and other files stay."""
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            self._latest.unlink()
        self._prune(sorted(self._copies(), key=_age_of), 0)
        with contextlib.suppress(OSError):
            self.path.rmdir()

    def _named(self) -> Path | None:
        try:
            name = self._latest.read_bytes().decode(errors="replace").strip()
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise DamageError(f"{self._latest} cannot be read ({error.strerror})") from None
        if not _is_name(name):
            raise DamageError(f"{self._latest} names no copy")
        return self.path / name

    def _copies(self) -> list[Path]:
        return [
            each for each in self.path.glob("backup-*") if _is_name(each.name) and each.is_dir()
        ]

    def _prune(self, copies: list[Path], kept: int) -> None:
        """Keeps the first `kept` whole copies, deletes the others, and sets damaged ones aside."""
        whole = []
        for path in (each for each in copies if not _is_set_aside(each)):
            try:
                known = {name.partition("/")[0] for name in (*checked(path).files, _LATEST)}
                if foreign := [each for each in path.iterdir() if each.name not in known]:
                    raise DamageError(f"{foreign[0]} is no part of a backup")
                whole.append(path)
            except DamageError as damage:
                self._set_aside(path, damage)
        for path in reversed(whole[kept:]):
            path.rename(path.with_suffix(_PARTIAL))
        self._remove_partial_copies()

    def _set_aside(self, path: Path, damage: DamageError) -> None:
        note = (
            f"{damage}.\nWhile this file is here, this copy is neither resumed from nor deleted.\n"
        )
        with contextlib.suppress(OSError):
            (path / _SET_ASIDE).write_text(note, errors="replace")
        if path not in self._reported:
            self._reported.add(path)
            warnings.warn(f"{damage}, so that copy is set aside, and never deleted.", stacklevel=1)

    def _remove_partial_copies(self) -> None:
        for each in self.path.glob(f"backup-*{_PARTIAL}"):
            if _is_name(each.stem):
                shutil.rmtree(each, ignore_errors=True)

    def _mention_leftovers(self) -> None:
        if leftovers := sorted(map(str, self._copies())):
            warnings.warn(
                f"Training begins afresh. An earlier run has set {', '.join(leftovers)} aside; "
                f"{_SET_ASIDE} in there says why. Delete it when you no longer need it.",
                stacklevel=1,
            )


def _is_name(name: str) -> bool:
    return bool(_NAME.fullmatch(name) or NAME_IN_FORMAT_1.fullmatch(name))


def _age_of(path: Path, named: Path | None = None) -> tuple[float, ...]:
    """A sort key that puts the newest copy first, and the unnumbered ones of format 1 last."""
    if numbered := _NAME.fullmatch(path.name):
        return 0, -int(numbered[1])
    return 1, path != named, -path.stat().st_mtime


def _is_set_aside(path: Path) -> bool:
    return os.path.exists(path / _SET_ASIDE)  # noqa: PTH110 (it never raises)
