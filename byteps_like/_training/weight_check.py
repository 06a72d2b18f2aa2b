"""Counts updates, and has the ranks' weights compared when that is due.

Each function takes the notes of a model's shared variables. The first one's hold the count for all.
"""

import threading
from collections.abc import Callable, Sequence

from byteps_like._core import job as _job
from byteps_like._core.arrays import summary
from byteps_like._core.process_sets import ProcessSet, serial_of
from byteps_like._observe.divergence import is_due
from byteps_like._training.notes import Notes, Origin

Digester = Callable[[Sequence[Notes]], list[str]]  # hashes the variables' present values

_AFTER_A_JOIN = (
    "A rank that waits in join() misses the others' updates. After it, broadcast the model's "
    "weights and the optimizer's variables from the rank that join() returns"
)
_OTHERWISE = (
    "Broadcast the initial state, with BroadcastGlobalVariablesCallback or broadcast_variables, "
    "and make every update through DistributedOptimizer or DistributedGradientTape. Register a "
    "variable that is meant to differ as local, or set BYTEPS_CHECK_WEIGHTS=off"
)


def note_broadcast(listed: Sequence[Notes], process_set: ProcessSet) -> None:
    """Restarts the count of updates, since a broadcast has given the members the same values."""
    job = _job.current()
    share(listed, process_set)
    era = job.era()
    for place, notes in enumerate(listed):
        notes.era, notes.updates = era, 0
        notes.is_known_to_differ = notes.follows_a_join = notes.has_optimizer = False
        notes.last_broadcast = f"variable {job.broadcasts}.{place}"
        title = notes.last_broadcast if job.broadcasts or place else ""
        notes.origin = notes.origin or Origin(threading.current_thread(), title)
    job.broadcasts += process_set.process_set_id == 0


def share(listed: Sequence[Notes], among: ProcessSet | None) -> None:
    for notes in listed:
        if notes.shared_among is None and among is not None:
            notes.updates = min(notes.updates, 1)
        notes.is_watched, notes.shared_among = True, among


def count_update(listed: Sequence[Notes], digest: Digester, remedy: str = _OTHERWISE) -> None:
    first = listed[0]
    if not first.has_optimizer:
        first.has_optimizer, first.updates = True, 0
    if is_due(_advance(first)):
        compare(listed, _when(first, "update"), digest, remedy)


def count_step(listed: Sequence[Notes], digest: Digester) -> None:
    """Compares only once the first weight has changed: several steps may make one update, and
    programs may broadcast after their first update."""
    first = listed[0]
    if first.has_optimizer or first.shared_among is None:
        return
    if (step := _advance(first)) == 1:
        first.first_digest = "".join(digest([first]))
    elif is_due(step) and "".join(digest([first])) != first.first_digest:
        compare(listed, _when(first, "step"), digest)


def _when(first: Notes, unit: str) -> str:
    if first.follows_a_join:
        return f"before {unit} {first.updates - 1} after join()"
    return f"before {unit} {first.updates}"


def _advance(first: Notes) -> int:
    """Returns the update's number, or 0 if nothing is compared in this job."""
    job = _job.running
    if job is None or not job.comparison.is_on:
        return 0
    job.comparison.raise_if_failed()
    if first.era != (era := job.era()):
        # The ranks' counts have drifted apart. After a join, this very update is looked at.
        first.follows_a_join = first.era is not None and first.era[0] is job.token
        first.era, first.updates = era, int(first.follows_a_join)
    first.updates += 1
    return first.updates


def compare(
    listed: Sequence[Notes], when: str, digest: Digester, remedy: str = _OTHERWISE
) -> list[str]:
    job, all_digests = _job.current(), []
    follows_a_join = any(notes.follows_a_join for notes in listed)
    for process_set, shared in by_process_set(listed).items():
        all_digests += (digests := digest(shared))
        if job.comparison.is_on:
            job.comparison.submit(
                (process_set.process_set_id or 0, serial_of(process_set)),
                [job.launched[rank] for rank in process_set.ranks],
                kind_of(shared),
                shared,
                digests,
                when,
                _AFTER_A_JOIN if follows_a_join else remedy,
            )
    return all_digests


def kind_of(listed: Sequence[Notes]) -> str:
    shapes = summary([tuple(notes.variable().shape) for notes in listed])
    return f"{listed[0].last_broadcast} {listed[0].prefix or ''} {shapes}"


def by_process_set(listed: Sequence[Notes]) -> dict[ProcessSet, list[Notes]]:
    groups: dict[ProcessSet, list[Notes]] = {}
    for notes in listed:
        if notes.shared_among is not None and not notes.is_local and notes.variable() is not None:
            groups.setdefault(notes.shared_among, []).append(notes)
    usable = (each for each in groups if each.size() is not None and each.included())
    return {each: groups[each] for each in usable}
