"""A push, in three steps: the shards take the rows in, the ranks vote, and the shards apply them.

The vote is an ordinary exchange. So a push that any rank gets wrong fails on all of them and
changes nothing, and a rank that is late, stuck or gone is reported like in any other exchange.
"""

import contextlib
import hashlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from byteps_like._core import job as _job
from byteps_like._core.arrays import as_array, begin, declining
from byteps_like._core.operations import MAX
from byteps_like._core.tables.client import Buckets
from byteps_like._core.tables.definitions import Rate, checked_number
from byteps_like._core.tables.records import Version
from byteps_like._core.tables.shared import SharedTable, generation
from byteps_like._native import Collective, Request, TableAction, TableCall
from byteps_like.errors import JobError, MismatchError, UsageError

VOTE = "tables"

_MOST_COUNT = 2**62
# A shard's work on one message, so that its threads share a push; and between two heartbeats.
_FLOATS_FOR_A_MESSAGE, _MOST_MESSAGES = 1 << 17, 8
_FLOATS_FOR_A_WAVE, _FLOATS_FOR_AN_ID = 1 << 26, 32


class Rows(NamedTuple):
    """Gradients for a table, or without a rate its new values."""

    table: SharedTable
    ids: ArrayLike
    rows: ArrayLike
    rate: Rate | None
    factor: float = 1.0  # for each row


def checked_ids(ids: ArrayLike, table: str) -> NDArray[np.int64]:
    try:
        array = as_array(ids)
    except ValueError as error:
        raise UsageError(f"the ids for table {table!r} are no array: {error}") from error
    if array.dtype.kind not in "iu" and array.size > 0:
        raise UsageError(
            f"the ids for table {table!r} must be integers of at most 64 bits, not {array.dtype}; "
            "give them as an array of int64 or uint64"
        )
    return array.astype(np.int64, copy=False)


def push(
    make: Callable[[], Sequence[Rows]], divisor: float | None = None, overlaps: bool = False
) -> None:
    """Updates several tables in one step. If `make` raises, the push fails on every rank.

    If it `overlaps`, it may return while the shards are still applying the push. In an elastic job
    it does not, since the state must not get ahead of a push that can still fail.
    """
    if _job.is_asynchronous():
        _push_alone(make())
    else:
        waits = _job.is_elastic() or not overlaps
        change_together(make, _job.size() if divisor is None else divisor, waits)


def change_together(
    make: Callable[[], Sequence[Rows]], divisor: float = 1, waits: bool = True
) -> None:
    with generation().lock:
        with declining(VOTE):
            changes = [_with_todays_rate(each) for each in make()]
        while True:  # twice, if the ranks have counted their pushes differently
            version = generation().next_version()
            with declining(VOTE):
                floats = _stage(changes, version)
            if (most_floats := _vote(changes, version, floats, divisor)) is not None:
                return _apply(changes, most_floats * _job.size(), version, waits, divisor=divisor)


def _vote(changes: Sequence[Rows], version: Version, floats: int, divisor: float) -> int | None:
    """Returns the most work that a rank has staged, or None if the ranks' versions differ.

    A rank that had joined also learns here of the commits that it has missed.
    """
    job, *_, count = version
    for each in changes:
        each.table.finish_pulls()
    commits = [each.table.kept[3] * (each.table.kept[0] == job) for each in changes]
    own = np.array([floats, count, _MOST_COUNT - count, *commits], np.int64)
    request = Request(Collective.ALLREDUCE, MAX, detail=_describe(changes, divisor))
    try:
        most_floats, highest, to_lowest, *commits = begin(request, VOTE, own).wait().tolist()
    except MismatchError:
        _discard(changes)
        raise
    generation().catch_up(highest)
    for each, commit in zip(changes, commits, strict=True):
        each.table.kept = generation().version_of(commit) if commit else each.table.kept
    return most_floats if highest == _MOST_COUNT - to_lowest else None


def _discard(changes: Sequence[Rows]) -> None:
    """Frees the memory that a refused push has taken or reserved."""
    for table, *_ in changes:
        with contextlib.suppress(JobError):
            request = table.client.request(TableAction.DISCARD, position=_job.current().index)
            table.client.tell(request, table.buckets())


def _push_alone(given: Sequence[Rows]) -> None:
    with generation().lock:
        version = generation().next_version(is_alone=True)
        changes = [_with_todays_rate(each) for each in given]
        floats = _stage(changes, version)
        for each in changes:
            each.table.finish_pulls()
            if _job.current().member.agreed.max_staleness is not None:
                # The servers hold this update back for as long as the rank is too far ahead.
                counter = f"pushes to table {each.table.name}"
                begin(Request(Collective.UPDATE), counter, np.ones(1, np.int64)).wait()
        _apply(changes, floats, version, waits=True, alone=True)


def _with_todays_rate(change: Rows) -> Rows:
    if not callable(change.rate):
        return change
    value: Any = change.rate(change.table.updates())
    rate = checked_number(f"the rate of table {change.table.name!r}", float(value))
    return change._replace(rate=rate)


def _stage(changes: Sequence[Rows], version: Version) -> int:
    """Returns a measure of the work that they are."""
    calls, floats = [], 0
    for table, given, rows, rate, factor in changes:
        table.check_that_it_can_change()
        ids, values = checked_ids(given, table.name), as_array(rows)
        what, shape = "values" if rate is None else "gradients", (*ids.shape, table.definition.dim)
        if values.shape != shape and (ids.size or values.size):
            raise UsageError(
                f"the {what} for table {table.name!r} have the shape {list(values.shape)}, but "
                f"those ids need {list(shape)}"
            )
        if values.dtype.kind not in "fiuV":  # bfloat16's kind is V
            raise UsageError(
                f"the {what} for table {table.name!r} must be real, not {values.dtype}"
            )
        calls.append(call := table.client.new_call())
        stage = table.client.request(
            TableAction.STAGE, version=version, position=_job.current().index
        )
        rows = values.astype(np.float32, copy=False)
        distinct = call.add_rows(stage, ids.reshape(-1), rows, factor, table.placement())
        if rate is None and distinct < ids.size:
            raise UsageError(f"the ids that fill table {table.name!r} have repeats; give each once")
        floats += distinct * (table.definition.dim + _FLOATS_FOR_AN_ID)
    for call in calls:
        call.submit(True)
    for call in calls:  # all of them, so that none can arrive after those of the next push
        call.wait()
    try:
        for change, call in zip(changes, calls, strict=True):
            change.table.client.finish(call)
    except (MemoryError, MismatchError):
        _discard(changes)
        raise
    return floats


def _describe(changes: Sequence[Rows], divisor: float) -> str:
    parts = [
        f"{'a fill of' if rate is None else f'a push at rate {rate} to'} table {table.name!r} with "
        f"{table.definition}, replicas {table.replicas}"
        for table, _, _, rate, _ in changes
    ]
    text = ascii(f"{'; '.join(parts)}; divided by {divisor:g}")
    if len(text) <= 1000:
        return text[1:-1]
    return f"{text[1:900]}... #{hashlib.blake2b(text.encode(), digest_size=8).hexdigest()}"


def _apply(
    changes: Sequence[Rows], floats: int, version: Version, waits: bool, **fields: Any
) -> None:
    waves, index = 1 + floats // _FLOATS_FOR_A_WAVE, _job.current().index
    calls: list[TableCall] = []
    for wave in range(waves):
        for each, call in zip(changes, calls, strict=False):  # those of the wave before
            each.table.client.finish(call)
        calls = []
        for table, _, _, rate, _ in changes:
            request = table.client.request(
                TableAction.APPLY,
                version=version,
                kept=table.kept,
                rate=rate or 0,
                assigns=rate is None,
                position=index,
                **fields,
            )
            by_shard = table.buckets()
            share = floats // len(by_shard) // len(changes)
            count = min(1 + share // _FLOATS_FOR_A_MESSAGE, _MOST_MESSAGES)
            messages = [
                (shard, part)
                for shard, own in by_shard.items()
                for part in _parts(own[wave::waves], count, index)
            ]
            calls.append(table.client.begin(request, messages, blocking=waits))
    for each, call in zip(changes, calls, strict=True):
        each.table.advance_by(call, version, waits)


def _parts(buckets: Buckets, count: int, index: int) -> list[Buckets]:
    """Each rank begins with another part, so that their messages do not wait for each other."""
    return [buckets[(index + turn) % count :: count].copy() for turn in range(count)]
