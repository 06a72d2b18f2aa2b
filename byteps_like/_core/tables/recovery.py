"""Tables in an elastic job: they go back to the last commit, and move to the remaining shards."""

import contextlib
from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from byteps_like._core import collectives, job as _job, objects
from byteps_like._core.tables import placement as _placement
from byteps_like._core.tables.client import ALL_BUCKETS
from byteps_like._core.tables.definitions import Definition
from byteps_like._core.tables.placement import Placement
from byteps_like._core.tables.records import EMPTY, Version
from byteps_like._core.tables.shared import WAVES, SharedTable, generation, shared_table
from byteps_like._native import BUCKETS, TableAction
from byteps_like.errors import JobError

Marks = Mapping[object, tuple[Version, frozenset[str]]]
NO_MARKS: Marks = MappingProxyType({})

_NAME = "the recovery of tables"
_UNMARKED = EMPTY, frozenset[str]()
_is_recovering = False


class _Plan(NamedTuple):
    key: tuple[str, Definition, int]
    version: Version
    saves: frozenset[str]
    last_folder: str
    placement: Placement
    moves: list[tuple[int, int, list[int]]]  # a bucket, a shard that has it, and those that need it


def keep() -> Marks:
    """Has the shards keep what they need to come back here, from the next push on."""
    if _job.running is None or _job.is_asynchronous():
        return NO_MARKS
    for table in _job.running.tables.values():
        table.kept = table.current_version()
    return {key: (table.kept, table.saves) for key, table in _job.running.tables.items()}


def go_back(marks: Marks) -> None:
    """For a program's own `restore`. No rank may still be reading, so they wait for each other."""
    if _is_recovering or _job.running is None or _job.is_asynchronous():
        return
    tables = _job.running.tables
    versions = {key: each.current_version() for key, each in tables.items()}  # it ends their pushes
    if any(version != marks.get(key, _UNMARKED)[0] for key, version in versions.items()):
        _mark(marks)
        with contextlib.suppress(JobError):  # the job has failed; the next one recovers the tables
            collectives.push_pull(0, "the restoring of tables")
            for each in tables.values():
                each.placement()


@contextlib.contextmanager
def going_back(marks: Marks) -> Iterator[None]:
    """For `elastic.run`, whose job may have failed. `recover` does the rest."""
    global _is_recovering
    _mark(marks)
    _is_recovering = True
    try:
        yield
    finally:
        _is_recovering = False


def _mark(marks: Marks) -> None:
    if _job.running is not None and not _job.is_asynchronous():
        generation().restores += 1
        for key, table in _job.running.tables.items():
            table.go_back(*marks.get(key, _UNMARKED))


def recover() -> None:
    """Gives every rank the tables as rank 0 has them. Every rank calls this."""
    job = _job.current()
    if not job.settings.is_elastic:
        return
    found: list[_Plan | str] = [_plan(each) for each in job.tables.values() if job.index == 0]
    found = objects.broadcast_object(found, 0, _NAME)
    if losses := [each for each in found if isinstance(each, str)]:
        raise JobError("; ".join(losses))
    plans = [(shared_table(*each.key), each) for each in found if isinstance(each, _Plan)]
    if not plans:
        return
    for table, plan in plans:
        for bucket, source, takers in plan.moves[job.index :: _job.size()]:
            table.client.install(
                takers, bucket, table.client.fetch(source, bucket, moves=True), moves=True
            )
    collectives.push_pull(0, _NAME)  # only now does every bucket have its new copies
    for table, plan in plans:
        table.saves, table.last_folder = plan.saves, table.last_folder or plan.last_folder
        table.place(plan.placement, plan.version)
        if job.index == 0:
            _drop_old_copies(table, plan.placement)


def _plan(table: SharedTable) -> _Plan | str:
    """Rolls the buckets back, and deals them anew. A text says that some are lost."""
    shards, version = generation().shards, table.current_version()
    is_held = _roll_back(table, version)
    if version != EMPTY and (lost := int((~is_held.any(axis=0)).sum())):
        remedy = f"resume from {table.last_folder!r}" if table.last_folder else "begin anew"
        return (
            f"table {table.name!r} has lost {lost} of its {BUCKETS} buckets, or about "
            f"{lost / BUCKETS:.0%} of its rows, with the processes that held them. Run the job "
            f"again, and {remedy}. With replicas={table.replicas + 1} it outlives one more host"
        )
    holders = [[shards[each] for each in np.flatnonzero(column)] for column in is_held.T]
    held = [{each.process for each in own} for own in holders]
    placement = _placement.deal(generation().candidates(table.replicas), table.replicas, held)
    process_of, moves = {each.peer: each.process for each in shards}, []
    for bucket, chosen in enumerate(placement.T.tolist()):
        takers = [each for each in chosen if process_of[each] not in held[bucket]]
        if takers and (sources := holders[bucket]):
            moves.append((bucket, sources[bucket % len(sources)].peer, takers))
    key = table.name, table.definition, table.replicas
    return _Plan(key, version, table.saves, table.last_folder, placement, moves)


def _roll_back(table: SharedTable, version: Version) -> NDArray[np.bool_]:
    """Returns for each shard and bucket whether the shard now has it, at that version."""
    shards = generation().shards
    if _job.is_asynchronous():  # no commit is common to the ranks, so the newest copy counts
        progress = table.survey_everywhere()["now"]
        is_held: NDArray[np.bool_] = progress["step"] > 0
        for age in progress["version"]["generation"], progress["step"]:
            is_held &= age == np.where(is_held, age, 0).max(axis=0)
        return is_held
    table.roll_back_on(dict.fromkeys(_one_for_each_process(), ALL_BUCKETS), version)
    if version == EMPTY:
        return np.zeros((len(shards), BUCKETS), bool)
    reached = table.survey_everywhere()["now"]["version"]
    return np.asarray(reached == np.array(version, reached.dtype))


def _drop_old_copies(table: SharedTable, placement: Placement) -> None:
    shards, unused = generation().shards, {}
    for index, process in _one_for_each_process().items():
        threads = [each.peer for each in shards if each.process == process]
        unused[index] = ALL_BUCKETS[~np.isin(placement, threads).any(axis=0)]
    table.client.tell(table.client.request(TableAction.DROP), unused, WAVES)


def _one_for_each_process() -> dict[int, str]:
    last = {each.process: each.peer for each in generation().shards}
    return {index: process for process, index in last.items()}
