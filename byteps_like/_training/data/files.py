"""Finds the files that a program names, and their sizes."""

import functools
import glob
import os
import posixpath  # pathlib would spoil a URL
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from byteps_like.errors import UsageError


class File(NamedTuple):
    path: str
    size: int


@dataclass(frozen=True)
class FileSystem:
    glob: Callable[[str], list[str]]
    size: Callable[[str], int]
    is_folder: Callable[[str], bool]
    walk: Callable[[str], Iterable[tuple[str, list[str], list[str]]]]
    error: type[Exception]


_LOCAL = FileSystem(
    functools.partial(glob.glob, recursive=True), os.path.getsize, os.path.isdir, os.walk, OSError
)


def listed_files(given: Any, remote: FileSystem = _LOCAL) -> list[File]:
    """The files of one pattern, or of several paths, with their sizes. Empty ones are left out."""

    def system_of(path: str) -> FileSystem:
        return remote if "://" in path else _LOCAL

    if isinstance(given, str | bytes | os.PathLike):
        paths = _matches(os.fsdecode(given), system_of(os.fsdecode(given)))
    else:
        paths = [_path_of(each) for each in given]
    files = [File(path, _size_of(path, system_of(path))) for path in paths]
    if not any(each.size for each in files):
        reason = f"all {len(files)} are empty" if files else "the list is empty"
        raise UsageError(f"shard_data has no files to read: {reason}")
    return [each for each in files if each.size]


def _matches(pattern: str, system: FileSystem) -> list[str]:
    if system.is_folder(pattern):
        inside = posixpath.join(pattern, "*")
        raise UsageError(f"{pattern!r} is a folder; give a pattern such as {inside!r}")
    try:
        system.size(pattern)
    except system.error:
        if "**" in pattern and system is not _LOCAL:
            raise UsageError(f"** works only for local files; list those of {pattern!r}") from None
        if not (paths := set(system.glob(pattern))):
            raise UsageError(f"no file matches {pattern!r}") from None
        # `**` matches folders along with their files, which would then be read twice.
        folders = {posixpath.dirname(each.rstrip("/")) for each in paths}
        return sorted(each for each in paths if each.rstrip("/") not in folders)
    return [pattern]  # whatever characters its name has


def _path_of(given: Any) -> str:
    if not isinstance(given, str | bytes | os.PathLike):
        raise TypeError(f"with read=, give the names of files, not a {type(given).__name__}")
    return str(os.fsdecode(given))


def _size_of(path: str, system: FileSystem) -> int:
    """The size of a file, or of a folder's contents, as some formats store a file as a folder."""
    try:
        if not system.is_folder(path):
            return system.size(path)
        inside = (posixpath.join(top, n) for top, _, names in system.walk(path) for n in names)
        return sum(map(system.size, inside))
    except system.error as error:
        raise UsageError(
            f"cannot find the size of {path!r} ({error}). Every rank must see all of the files; "
            "if each has its own, use even_out"
        ) from error
