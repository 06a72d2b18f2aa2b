"""Named arrays in a NumPy `.npz` file, which holds no pickles."""

import functools
import json
import zipfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
import xxhash

from byteps_like._core.arrays import Array

_INDEX = "index.json"
_LENGTH = np.dtype("<u8")


@dataclass(frozen=True)
class Entry:
    """An array in an archive, which is not read until it is needed."""

    dtype: str
    shape: tuple[int, ...]
    read: Callable[[], Array]


class Archive:
    def __init__(self, file: IO[bytes]) -> None:
        self._zip = zipfile.ZipFile(file)
        index = json.loads(self._zip.read(_INDEX))
        self.lacks: list[str] = index["lacks"]
        self.entries = {
            key: Entry(dtype, tuple(shape), functools.partial(self._read, key, dtype, shape))
            for key, (dtype, shape) in index["arrays"].items()
        }

    def _read(self, key: str, dtype: str, shape: list[int]) -> Array:
        with self._zip.open(f"{key}.npy") as member:
            return _decoded(np.lib.format.read_array(member, allow_pickle=False), dtype, shape)


def write_archive(
    file: Any, arrays: Iterable[tuple[str, Array]], lacks: Sequence[str] = ()
) -> None:
    """Writes the arrays one at a time. `lacks` are keys that rank 0 has, and this rank has not."""
    index = {}
    with zipfile.ZipFile(file, "w") as archive:
        for key, array in arrays:
            dtype, plain = _encoded(array)
            index[key] = dtype, array.shape
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, plain, allow_pickle=False)
        with archive.open(_INDEX, "w") as member:
            member.write(json.dumps({"arrays": index, "lacks": list(lacks)}).encode())


def digest_of(array: Array) -> str:
    dtype, plain = _encoded(array)
    digest = xxhash.xxh3_128(f"{dtype} {array.shape}".encode())
    digest.update(np.ascontiguousarray(plain).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def _encoded(array: Array) -> tuple[str, Array]:
    """The name of its type, and an array of a type that NumPy itself has."""
    if array.dtype.kind in "OSU":
        items = array.ravel().tolist()
        is_text = any(isinstance(each, str) for each in items)
        parts = [each.encode() for each in items] if is_text else items
        joined = np.array(list(map(len, parts)), _LENGTH).tobytes() + b"".join(parts)
        return "text" if is_text else "bytes", np.frombuffer(joined, np.uint8)
    if array.dtype.type.__module__ != "numpy":  # such as bfloat16
        return array.dtype.name, array.view(f"u{array.dtype.itemsize}")
    return array.dtype.name, array


def _decoded(plain: Array, dtype: str, shape: list[int]) -> Array:
    if dtype not in ("text", "bytes"):
        return plain if plain.dtype.name == dtype else plain.view(dtype)
    data, count = plain.tobytes(), int(np.prod(shape))
    edges = np.cumsum([count * _LENGTH.itemsize, *np.frombuffer(data, _LENGTH, count).tolist()])
    parts = [data[edges[place] : edges[place + 1]] for place in range(count)]
    items = [each.decode() for each in parts] if dtype == "text" else parts
    return np.array(items, object).reshape(shape)
