"""One rank's requests to the shards of one table."""

import contextlib
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from byteps_like import _native
from byteps_like._core import job as _job
from byteps_like._core.tables import definitions, records
from byteps_like._core.tables.definitions import Definition
from byteps_like._core.tables.placement import Placement
from byteps_like._log import logger
from byteps_like._native import TableAction, TableCall, TableOutcome, TableRequest
from byteps_like.errors import MismatchError, UsageError

Buckets = NDArray[np.uint16]
ALL_BUCKETS: Buckets = np.arange(_native.BUCKETS, dtype=np.uint16)

_NOTHING = np.empty(0, np.uint8)
_PART = _native.TABLE_MESSAGE_BYTES
_MEMORY_REMEDY = "Give the table max_bytes, min_count or steps_to_live, or the job more servers"
_copy_numbers = itertools.count()


def buckets_by_shard(placement: Placement) -> dict[int, Buckets]:
    shards = np.unique(placement).tolist()
    return {shard: ALL_BUCKETS[(placement == shard).any(axis=0)] for shard in shards}


class Client:
    def __init__(self, name: str, definition: Definition, job: _job.Job) -> None:
        self.name, self.definition = name, definition
        # Jobs that init(comm=...) has made share their servers.
        is_whole = len(job.launched) == job.member.roster.workers
        self.full_name = name if is_whole else f"{name} of rank {min(job.launched)}"
        # In asynchronous mode a shard counts each rank's push as a step.
        first_size = job.member.agreed.min_workers if job.settings.is_elastic else len(job.launched)
        self._pushes_a_step = (first_size or 1) if job.member.agreed.asynchronous else 1
        self.native = definition.native(self._pushes_a_step)
        self._warned_of: set[str] = set()

    def new_call(self) -> TableCall:
        return TableCall(_job.worker(), self.full_name)

    def request(self, action: TableAction, **fields: Any) -> TableRequest:
        return TableRequest(self.native, action, **fields)

    def begin(
        self,
        request: TableRequest,
        bodies: Iterable[tuple[int, NDArray[Any]]],
        blocking: bool = True,
    ) -> TableCall:
        """Sends the request to each of those shards, with its body. Most bodies list buckets."""
        call = self.new_call()
        for shard, body in bodies:
            call.add(shard, request, body.view(np.uint8), 0)
        call.submit(blocking)
        return call

    def finish(self, call: TableCall) -> int:
        """Waits for the answers, and raises if one is a refusal. Returns their largest number."""
        call.wait()
        answers = call.answers()
        for shard, answer in answers:
            if answer.outcome != TableOutcome.DONE:
                raise self._refusal(shard, answer)
            if answer.is_low_on_memory:
                self._warn_once("memory", f"{self._shortage(shard, answer)}. {_MEMORY_REMEDY}.")
            if answer.has_evicted and self.definition.max_bytes and _job.current().index == 0:
                self._warn_once(
                    "cap",
                    f"table {self.name!r} has reached its max_bytes, so the rows that were pushed "
                    "longest ago now make room for new ones. `bpsctl status` counts them.",
                )
        return max((answer.number for _, answer in answers), default=0)

    def tell(self, request: TableRequest, buckets: Mapping[int, Buckets], waves: int = 1) -> None:
        """Long work goes in several waves, between which the shards can send their heartbeats."""
        for wave in range(waves):
            parts = ((shard, own[wave::waves].copy()) for shard, own in buckets.items())
            self.finish(self.begin(request, parts))

    def survey(self, buckets: Mapping[int, Buckets], is_strict: bool = False) -> NDArray[Any]:
        """The states of those buckets, shard after shard.

        Unless `is_strict`, a table whose name another definition has taken counts as empty.
        """
        call, request = self.new_call(), self.request(TableAction.SURVEY)
        for shard, own in buckets.items():
            call.add(shard, request, own.view(np.uint8), len(own) * records.STATE.itemsize)
        states = np.zeros(sum(map(len, buckets.values())), records.STATE)
        with contextlib.suppress(*() if is_strict else (MismatchError,)):
            self._run(call, states.view(np.uint8))
        return states

    def fetch(
        self, shard: int, bucket: int, since: int = 0, moves: bool = False
    ) -> NDArray[np.uint8]:
        """A copy of the bucket, with the rows that were pushed after step `since`."""
        number = next(_copy_numbers)
        snapshot = self.request(TableAction.SNAPSHOT, copy=number, since=since, moves=moves)
        size = self.finish(self.begin(snapshot, [(shard, ALL_BUCKETS[bucket : bucket + 1])]))
        call, copy = self.new_call(), np.empty(size, np.uint8)
        for offset in range(0, size, _PART):
            read = self.request(TableAction.READ, copy=number, offset=offset)
            call.add(shard, read, _NOTHING, min(_PART, size - offset))
        self._run(call, copy)
        return copy

    def install(
        self, shards: Sequence[int], bucket: int, copy: NDArray[np.uint8], **fields: Any
    ) -> None:
        number, offsets = next(_copy_numbers), range(0, len(copy), _PART)
        for wave in offsets[:1], offsets[1:]:  # the first part makes room for the others
            call = self.new_call()
            for offset, shard in itertools.product(wave, shards):
                write = self.request(TableAction.WRITE, copy=number, offset=offset, size=len(copy))
                call.add(shard, write, copy[offset : offset + _PART], 0)
            self._run(call, _NOTHING)
        install = self.request(TableAction.INSTALL, copy=number, **fields)
        self.tell(install, dict.fromkeys(shards, ALL_BUCKETS[bucket : bucket + 1]))

    def _run(self, call: TableCall, bodies: NDArray[np.uint8]) -> None:
        call.submit(True)
        self.finish(call)
        call.write_bodies(bodies)

    def _refusal(self, shard: int, answer: _native.TableAnswer) -> Exception:
        if answer.outcome == TableOutcome.NO_MEMORY:
            return MemoryError(
                f"{self._shortage(shard, answer)}, so it takes no new rows. {_MEMORY_REMEDY}"
            )
        if answer.outcome == TableOutcome.BAD_COPY:
            return UsageError(f"the rows for table {self.name!r} are not as a save leaves them")
        other = definitions.from_native(answer.definition, self._pushes_a_step)
        return MismatchError(
            f"table {self.name!r} was made with {other}, but here it has {self.definition}; "
            "define it alike on every rank, or give this one another name"
        )

    def _shortage(self, shard: int, answer: _native.TableAnswer) -> str:
        holder = _job.current().member.roster.labels[shard]
        return (
            f"table {self.name!r} is running out of memory: the host of {holder} has only "
            f"{answer.number / 2**20:.0f} MiB left"
        )

    def _warn_once(self, topic: str, text: str) -> None:
        if topic not in self._warned_of:
            self._warned_of.add(topic)
            logger.warning("%s", text)
