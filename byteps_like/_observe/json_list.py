"""A JSON file with a list that grows, and that is valid even if its writer is killed.

Blank space is kept before the closing bracket, and items are written into it. A kill can cut a
write short only between pages, so no item crosses one. The file grows by being replaced.
"""

import contextlib
import errno
import os
from collections.abc import Iterable
from pathlib import Path

_PAGE = 4096
_LEAST_ROOM = 1 << 20


class JsonList:
    def __init__(self, path: Path, opening: bytes, closing: bytes) -> None:
        """`opening` ends with the first item. This and `extend` raise OSError."""
        self._path, self._closing = path.resolve(), closing
        if self._path.exists() and not self._path.is_file():
            raise OSError(errno.EINVAL, "it is not a regular file")
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._fd, self._used, self._capacity = -1, 0, 0
        self._replace(opening, _LEAST_ROOM)

    def extend(self, items: Iterable[bytes]) -> None:
        """Appends the items. Each must be well under 4 KiB, to fit a page."""
        data = bytearray()
        for item in items:
            room = _PAGE - (self._used + len(data)) % _PAGE
            if len(item) + 2 > room:
                data += b" " * room
            data += b",\n" + item
        if self._used + len(data) > self._capacity:
            self._replace(bytes(data), max(self._used, _LEAST_ROOM))
            return
        while data:
            written = os.pwrite(self._fd, data, self._used)
            self._used += written
            del data[:written]

    def close(self) -> None:
        with contextlib.suppress(OSError):  # then the blank space stays
            self._replace(b"", 0)
        os.close(self._fd)

    def _replace(self, more: bytes, room: int) -> None:
        draft = self._path.with_name(f".{self._path.name}.part")
        try:
            with draft.open("w+b") as file:
                for start in range(0, self._used, _LEAST_ROOM):
                    file.write(os.pread(self._fd, min(_LEAST_ROOM, self._used - start), start))
                file.write(more)
                for start in range(0, room, _LEAST_ROOM):
                    file.write(b" " * min(_LEAST_ROOM, room - start))
                file.write(self._closing)
                file.flush()
                draft.replace(self._path)
                earlier, self._fd = self._fd, os.dup(file.fileno())
        finally:
            draft.unlink(missing_ok=True)
        if earlier >= 0:
            os.close(earlier)
        self._used += len(more)
        self._capacity = self._used + room
