"""The files of a saved table. docs/tables.md describes them."""

import contextlib
import itertools
import os
import secrets
import zipfile
from collections.abc import Generator, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Annotated, Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from byteps_like._core.tables import records
from byteps_like._core.tables.definitions import Definition
from byteps_like._core.tables.records import Contents, Version
from byteps_like._files import sync_folder
from byteps_like._native import BUCKETS
from byteps_like.errors import UsageError

FORMAT = 2
MANIFEST = "table.json"
ID_PATTERN = r"[0-9a-f]{24}"

_BUCKETS_OF_A_PART = 16
_PROGRESS = np.dtype(
    [(name, "<i8") for name in ("step", "updates", "evicted", "oldest_step", "oldest_id")]
)
_Id = Annotated[str, msgspec.Meta(pattern=f"^{ID_PATTERN}$")]


Layout = tuple[tuple[int, ...], ...]  # the buckets of each part


def in_parts(buckets: Sequence[int]) -> Layout:
    starts = range(0, len(buckets), _BUCKETS_OF_A_PART)
    return tuple(tuple(buckets[start : start + _BUCKETS_OF_A_PART]) for start in starts)


_IN_FORMAT_1 = in_parts(range(BUCKETS))


def part_name(number: int) -> str:
    return f"part-{number:02}.npz"


class Base(msgspec.Struct, frozen=True):
    folder: str  # relative to the later save's
    id: _Id


class Manifest(msgspec.Struct, frozen=True):
    format: int
    id: _Id
    name: str
    definition: Definition
    base: Base | None = None
    parts: Layout = _IN_FORMAT_1

    def __post_init__(self) -> None:
        if sorted(itertools.chain(*self.parts)) != list(range(BUCKETS)):
            raise ValueError("its parts do not have each bucket once")

    @property
    def folder_of_parts(self) -> str:
        return self.id if self.base is None else f"{self.id}-since-{self.base.id}"


class Save(NamedTuple):
    folder: Path
    manifest: Manifest

    def part(self, number: int) -> Path:
        return self.folder / self.manifest.folder_of_parts / part_name(number)


class Part(NamedTuple):
    """A file that is to be written."""

    save: str  # its id
    number: int
    buckets: tuple[int, ...]
    since: tuple[int, ...]  # for each bucket: only the rows that were pushed after this step
    version: Version | None  # that every bucket must have

    @property
    def name(self) -> str:
        return part_name(self.number)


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
    sync_folder(save.part(0).parent)
    with _replacing(save.folder / MANIFEST) as file:
        file.write(msgspec.json.format(msgspec.json.encode(save.manifest)) + b"\n")
    sync_folder(save.folder)


def write_part(
    part: Part, table: str, buckets: Iterable[Contents], folder: Path, staging: Path | None = None
) -> None:
    """It holds one bucket in memory at a time. Until the file is whole, it lies in `staging`."""
    with _replacing(folder / part.name, staging) as file, zipfile.ZipFile(file, "w") as archive:

        def write(name: str, array: NDArray[Any]) -> None:
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.save(entry, array, allow_pickle=False)

        progress = []
        for bucket, (state, rows, counts) in zip(part.buckets, buckets, strict=True):
            if part.version not in (None, state["now"]["version"].item()):
                raise UsageError(
                    f"table {table!r} has changed while it was saved; save it between two pushes, "
                    "and not on a rank that has joined"
                )
            progress.append((*state["now"].item()[1:], *state["oldest"].tolist()))
            for kind, array in ("rows", rows), ("counts", counts):
                if len(array) > 0:
                    write(f"{kind}_{bucket:04}", array)
        write("buckets", np.array(part.buckets, "<i8"))
        listed = [name.removesuffix(".npy") for name in archive.namelist()]
        write("progress", np.array(progress, _PROGRESS))
        write("names", np.array([part.save, part.name, *listed]))


def steps_in(save: Save) -> dict[int, int]:
    """By bucket."""
    steps: dict[int, int] = {}
    for number, buckets in enumerate(save.manifest.parts):
        with _open_part(save, number) as part:
            steps.update(zip(buckets, part["progress"]["step"].tolist(), strict=True))
    return steps


def read_part(chain: list[Save], number: int) -> Iterator[tuple[int, Contents]]:
    """Its buckets, as they were at the chain's first save. Reading checks every checksum."""
    buckets = chain[0].manifest.parts[number]
    with _open_part(chain[0], number) as part, contextlib.ExitStack() as stack:
        readers = [stack.enter_context(contextlib.closing(_rows(each, buckets))) for each in chain]
        for bucket, (*now, oldest_step, oldest_id) in zip(
            buckets, part["progress"].tolist(), strict=True
        ):
            rows, *earlier = map(next, readers)
            if earlier:
                rows = np.concatenate([rows, *earlier])
                rows = rows[np.unique(rows["id"], return_index=True)[1]]  # the newest of each
                is_as_old = (rows["step"] == oldest_step) & (rows["id"] >= oldest_id)
                rows = rows[(rows["step"] > oldest_step) | is_as_old]
            state = np.zeros((), records.STATE)
            state["now"] = records.EMPTY, *now
            counts = _entry(chain[0].part(number), part, f"counts_{bucket:04}", records.COUNT)
            yield bucket, Contents(state, rows, counts)


def _rows(save: Save, buckets: Sequence[int]) -> Generator[NDArray[Any], None, None]:
    """Those of each bucket in turn, from whichever parts have them in this save."""
    row = records.row_dtype(save.manifest.definition)
    numbers = {each: number for number, own in enumerate(save.manifest.parts) for each in own}
    for number, own in itertools.groupby(buckets, numbers.__getitem__):
        with _open_part(save, number) as part:
            for bucket in own:
                yield _entry(save.part(number), part, f"rows_{bucket:04}", row)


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
            is_listed = "buckets" in part.files
            buckets = _checked(part, "buckets").tolist() if is_listed else _IN_FORMAT_1[number]
            if tuple(buckets) != save.manifest.parts[number]:
                raise ValueError(f"it has other buckets than {MANIFEST} says")
            progress = _checked(part, "progress")
            if (progress.dtype, progress.shape) != (_PROGRESS, (len(buckets),)):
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
def _replacing(path: Path, staging: Path | None = None) -> Iterator[IO[bytes]]:
    temporary = (staging or path.parent) / f".{path.name}.{secrets.token_hex(8)}"
    try:
        with temporary.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
