"""The files of a saved table. docs/tables.md describes them."""

import contextlib
import os
import secrets
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Annotated, Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from byteps_like._core.tables import records
from byteps_like._core.tables.definitions import Definition
from byteps_like._core.tables.records import Contents
from byteps_like._native import BUCKETS
from byteps_like.errors import UsageError

FORMAT = 1
MANIFEST = "table.json"
PARTS = 64
ID_PATTERN = r"[0-9a-f]{24}"

_BUCKETS_OF_A_PART = BUCKETS // PARTS
_PROGRESS = np.dtype(
    [(name, "<i8") for name in ("step", "updates", "evicted", "oldest_step", "oldest_id")]
)
_Id = Annotated[str, msgspec.Meta(pattern=f"^{ID_PATTERN}$")]


class Base(msgspec.Struct, frozen=True):
    folder: str  # relative to the later save's
    id: _Id


class Manifest(msgspec.Struct, frozen=True):
    format: int
    id: _Id
    name: str
    definition: Definition
    base: Base | None = None

    @property
    def parts(self) -> str:
        """The name of the folder that has them."""
        return self.id if self.base is None else f"{self.id}-since-{self.base.id}"


class Save(NamedTuple):
    folder: Path
    manifest: Manifest

    def part(self, number: int) -> Path:
        return self.folder / self.manifest.parts / f"part-{number:02}.npz"


def buckets_of(part: int) -> range:
    return range(part * _BUCKETS_OF_A_PART, (part + 1) * _BUCKETS_OF_A_PART)


def open_save(folder: Path) -> Save:
    path = folder / MANIFEST
    if not path.exists():
        raise FileNotFoundError(f"{str(folder)!r} holds no saved table: it has no {MANIFEST}")
    with _reading(path):
        fields = msgspec.json.decode(path.read_text("utf-8-sig"), type=dict)
        is_later = isinstance(fields.get("format"), int) and fields["format"] > FORMAT
        if not is_later:
            return Save(folder, msgspec.convert(fields, Manifest))
    raise UsageError(f"{str(folder)!r} has format {fields['format']}; upgrade byteps_like")


def open_chain(folder: Path) -> list[Save]:
    """The save, and then those that it has only the changes from, back to a whole one."""
    chain = [open_save(folder)]
    while (base := chain[-1].manifest.base) is not None:
        later = chain[-1].folder
        where = Path(os.path.normpath(later.resolve() / base.folder))
        earlier = open_save(where) if (where / MANIFEST).exists() else None
        if earlier is None or earlier.manifest.id != base.id or earlier in chain:
            raise UsageError(
                f"{str(later)!r} has only the changes since the save in {str(where)!r}, which is "
                "gone or has been replaced; put that save back"
            )
        chain.append(earlier)
    return chain


def write_manifest(save: Save) -> None:
    _sync_folder(save.part(0).parent)
    with _replacing(save.folder / MANIFEST) as file:
        file.write(msgspec.json.format(msgspec.json.encode(save.manifest)) + b"\n")
    _sync_folder(save.folder)


def write_part(save: Save, number: int, buckets: Iterable[Contents]) -> None:
    """It holds one bucket in memory at a time."""
    with _replacing(save.part(number)) as file, zipfile.ZipFile(file, "w") as archive:

        def write(name: str, array: NDArray[Any]) -> None:
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.save(entry, array, allow_pickle=False)

        progress = []
        for bucket, (state, rows, counts) in zip(buckets_of(number), buckets, strict=True):
            progress.append((*state["now"].item()[1:], *state["oldest"].tolist()))
            for kind, array in ("rows", rows), ("counts", counts):
                if len(array) > 0:
                    write(f"{kind}_{bucket:04}", array)
        listed = [name.removesuffix(".npy") for name in archive.namelist()]
        write("progress", np.array(progress, _PROGRESS))
        write("names", np.array([save.manifest.id, save.part(number).name, *listed]))


def steps_in(save: Save, number: int) -> list[int]:
    with _open_part(save, number) as part:
        return list(part["progress"]["step"].tolist())


def read_part(chain: list[Save], number: int) -> Iterator[Contents]:
    """Its buckets, as they were at the chain's first save. Reading checks every checksum."""
    row = records.row_dtype(chain[0].manifest.definition)
    with contextlib.ExitStack() as stack:
        parts = [
            (save.part(number), stack.enter_context(_open_part(save, number))) for save in chain
        ]
        progress = parts[0][1]["progress"].tolist()
        for bucket, (*now, oldest_step, oldest_id) in zip(
            buckets_of(number), progress, strict=True
        ):
            rows, *earlier = (_entry(*each, f"rows_{bucket:04}", row) for each in parts)
            if earlier:
                rows = np.concatenate([rows, *earlier])
                rows = rows[np.unique(rows["id"], return_index=True)[1]]  # the newest of each
                is_as_old = (rows["step"] == oldest_step) & (rows["id"] >= oldest_id)
                rows = rows[(rows["step"] > oldest_step) | is_as_old]
            state = np.zeros((), records.STATE)
            state["now"] = records.EMPTY, *now
            yield Contents(state, rows, _entry(*parts[0], f"counts_{bucket:04}", records.COUNT))


@contextlib.contextmanager
def _open_part(save: Save, number: int) -> Iterator[Any]:
    path = save.part(number)
    with contextlib.ExitStack() as stack:
        with _reading(path):
            part = stack.enter_context(np.lib.npyio.NpzFile(stack.enter_context(path.open("rb"))))
            # A zip file has no checksum of its own list of entries.
            expected = [save.manifest.id, path.name, *part.files[:-2]]
            if _checked(part, "names").tolist() != expected:
                raise ValueError("it is not that part of this save, or lacks some of its arrays")
            progress = _checked(part, "progress")
            if (progress.dtype, progress.shape) != (_PROGRESS, (_BUCKETS_OF_A_PART,)):
                raise ValueError("its progress has another type")
        yield part


def _entry(path: Path, part: Any, name: str, dtype: np.dtype[Any]) -> NDArray[Any]:
    with _reading(path):
        array = _checked(part, name) if name in part.files else np.empty(0, dtype)
        if (array.dtype, array.ndim) != (dtype, 1):
            raise ValueError(f"its {name} has another type")
        return array


def _checked(part: Any, name: str) -> NDArray[Any]:
    with part.zip.open(f"{name}.npy") as entry:
        array: NDArray[Any] = np.lib.format.read_array(entry)
        if entry.read(1):  # zipfile compares the checksum only at the end
            raise ValueError(f"its {name} is longer than it says")
        return array


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except PermissionError:
        raise
    except Exception as error:  # zipfile and NumPy raise many kinds
        raise UsageError(
            f"the saved table's file {str(path)!r} is damaged or missing ({error}); load an "
            "earlier save"
        ) from error


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[IO[bytes]]:
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(8)}")
    try:
        with temporary.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
