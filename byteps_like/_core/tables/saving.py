"""Saves a table, and loads it."""

import contextlib
import hashlib
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from byteps_like._core import job as _job, objects
from byteps_like._core.tables import pushing, save_format, shard_saving
from byteps_like._core.tables.client import buckets_by_shard
from byteps_like._core.tables.definitions import Definition
from byteps_like._core.tables.records import EMPTY, Contents, Version
from byteps_like._core.tables.save_format import (
    FORMAT,
    Base,
    Layout,
    Manifest,
    Part,
    Save,
    in_parts,
)
from byteps_like._core.tables.shared import SharedTable, generation
from byteps_like._log import logger
from byteps_like.errors import JobError, MismatchError, UsageError

_T = TypeVar("_T")


def save(table: SharedTable, folder: Path, since: Path | None) -> None:
    """The shards write their own parts if they can, and this rank writes the others.

    Ranks that call this at the same step share those, though none waits for another. Each begins
    at another part. A part's folder says which version it is of, so any rank's file will do.
    """
    with generation().lock:
        by_shard = buckets_by_shard(table.placement()[:1])
        held = [(shard, own) for shard in by_shard for own in in_parts(by_shard[shard].tolist())]
        shards, layout = zip(*held, strict=True)
        version = None if _job.is_asynchronous() else table.current_version()
        _refuse_to_replace_another(table, folder)
        earlier, base, steps = _earlier_save(table, folder, since), None, {}
        if earlier is not None:
            path = os.path.relpath(earlier.folder.resolve(), folder.resolve())
            base, steps = Base(path, earlier.manifest.id), save_format.steps_in(earlier)
        own_id = _id_of(table, version, layout)
        new = Save(folder, Manifest(FORMAT, own_id, table.name, table.definition, base, layout))
        parts = [
            Part(own_id, number, buckets, tuple(steps.get(each, 0) for each in buckets), version)
            for number, buckets in enumerate(layout)
        ]
        (inner := new.part(0).parent).mkdir(parents=True, exist_ok=True)
        shard_saving.ask_to_write(table.client, inner, list(zip(shards, parts, strict=True)))
        first = len(parts) * _job.current().index // _job.size()
        for part in parts[first:] + parts[:first]:
            if not (inner / part.name).exists():
                fetched = map(table.contents, part.buckets, part.since)
                save_format.write_part(part, table.name, fetched, inner)
        _make_current(table, new)
        table.saves, table.last_folder = table.saves | {own_id}, os.fspath(folder.absolute())


def load(table: SharedTable, folder: Path) -> None:
    """Every rank calls this. Those that can see rank 0's save share the work."""
    with generation().lock:
        (*_, count), index = generation().next_version(), _job.current().index
        table.finish_push()
        table.finish_pulls()
        chain, failure = _attempt(lambda: _open_for(table, folder))
        own = table.name, table.definition, table.replicas
        seen = objects.allgather_object(
            (own, chain and chain[0].manifest, failure, count), pushing.VOTE
        )
        generation().catch_up(count := max(each[3] for each in seen))
        version = generation().version_of(count)
        if odd := [rank for rank, each in enumerate(seen) if each[0] != seen[0][0]]:
            first, other = (
                f"table {seen[each][0][0]!r} with {seen[each][0][1]}" for each in (0, odd[0])
            )
            raise MismatchError(f"rank 0 loads {first}, but rank {odd[0]} loads {other}")
        if seen[0][2] is not None:
            raise failure if index == 0 and failure else seen[0][2]
        readers = [rank for rank, each in enumerate(seen) if each[1] == seen[0][1]]
        numbers = range(len(seen[0][1].parts))
        parts = numbers[readers.index(index) :: len(readers)] if index in readers else ()

        def buckets() -> Iterator[tuple[int, Contents]]:
            for number in parts:
                yield from save_format.read_part(chain or [], number)

        def install() -> None:
            for bucket, contents in buckets():
                contents.state["now"]["version"] = version
                shards = table.placement()[:, bucket].tolist()
                table.client.install(shards, bucket, contents.as_bytes(), kept=table.kept)

        _on_every_rank(lambda: sum(1 for _ in buckets()))  # a damaged save changes nothing
        generation().loads[table.name] += 1
        try:
            _on_every_rank(install)
        except (MemoryError, OSError, UsageError) as error:
            table.roll_back_on(table.buckets(), EMPTY)
            table.advance(EMPTY, 0)
            table.saves = frozenset()
            raise type(error)(f"{error}. The table is now empty") from error
        table.advance(version, None)
        table.saves, table.last_folder = frozenset([seen[0][1].id]), os.fspath(folder.absolute())


def _id_of(table: SharedTable, version: Version | None, layout: Layout) -> str:
    """It begins with the table's history, so that ranks recognise each other's saves."""
    if version is None:
        return table.history() + secrets.token_hex(6)
    own = hashlib.blake2b(ascii((version, layout)).encode(), digest_size=6)
    return table.history() + own.hexdigest()


def _refuse_to_replace_another(table: SharedTable, folder: Path) -> None:
    there, _ = _attempt(lambda: save_format.open_save(folder).manifest)
    if there is not None and there.name != table.name and there.id not in table.saves:
        raise UsageError(
            f"{str(folder)!r} holds a save of table {there.name!r}; give table {table.name!r} a "
            "folder of its own, or delete that save"
        )


def _earlier_save(table: SharedTable, folder: Path, since: Path | None) -> Save | None:
    if since is None:
        return None
    chain = save_format.open_chain(since)
    if any(each.folder.resolve() == folder.resolve() for each in chain):
        raise UsageError(
            f"the changes since {str(since)!r} need the save in {str(folder)!r}, and so cannot "
            "replace it; give another folder"
        )
    if chain[0].manifest.id in table.saves or chain[0].manifest.id.startswith(table.history()):
        return chain[0]
    logger.warning(
        "saving all of table %r, since it has not grown from the save in %r", table.name, str(since)
    )
    return None


def _make_current(table: SharedTable, new: Save) -> None:
    """Removes the parts of other saves only once the manifest no longer names them."""
    replaced = None
    with contextlib.suppress(OSError, UsageError):
        replaced = save_format.open_save(new.folder).manifest.folder_of_parts
    save_format.write_manifest(new)
    pattern = f"({save_format.ID_PATTERN})(-since-{save_format.ID_PATTERN})?"
    for path in new.folder.iterdir():
        name = re.fullmatch(pattern, path.name)
        if not name or name[1].endswith(new.manifest.id[12:]):  # that is of the same version
            continue
        # In asynchronous mode another rank may be writing a save of its own there.
        may_be_unfinished = _job.is_asynchronous() and name[1].startswith(table.history())
        if not may_be_unfinished or name[1] in table.saves or path.name == replaced:
            shutil.rmtree(path, ignore_errors=True)  # another rank may be at it too


def _open_for(table: SharedTable, folder: Path) -> list[Save]:
    table.check_that_it_can_change()
    chain = save_format.open_chain(folder)
    saved = chain[0].manifest.definition
    for name in Definition.ESSENTIAL:
        if getattr(saved, name) != getattr(table.definition, name):
            raise UsageError(
                f"the table in {str(folder)!r} has the {name} {getattr(saved, name)}, but table "
                f"{table.name!r} has {getattr(table.definition, name)}; define it alike, or fill "
                "it from the other's to_arrays()"
            )
    return chain


def _attempt(action: Callable[[], _T]) -> tuple[_T | None, Exception | None]:
    """Only a failure of the job itself is raised at once."""
    try:
        return action(), None
    except Exception as error:
        if isinstance(error, JobError) and not isinstance(error, MismatchError):
            raise
        return None, error


def _on_every_rank(action: Callable[[], object]) -> None:
    """If it fails on any rank, it raises that error on all."""
    _, own = _attempt(action)
    failures = objects.allgather_object(own, pushing.VOTE)
    if failure := own or next(filter(None, failures), None):
        raise failure
