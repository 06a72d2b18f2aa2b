"""What a rank knows of one of its job's tables: where the buckets are, and how far it has come."""

import contextlib
import functools
import hashlib
import math
import secrets
import threading
import weakref
from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from byteps_like._core import job as _job
from byteps_like._core.handles import Handle
from byteps_like._core.tables import placement as _placement, shard_saving
from byteps_like._core.tables.client import ALL_BUCKETS, Buckets, Client, buckets_by_shard
from byteps_like._core.tables.definitions import Definition
from byteps_like._core.tables.placement import Placement, Shard
from byteps_like._core.tables.records import EMPTY, Contents, Version
from byteps_like._log import logger
from byteps_like._native import TableAction, TableCall
from byteps_like.errors import JobError, UsageError

WAVES = 32  # of work that may touch every row
_ALIGNMENT = 64  # TensorFlow and JAX would copy an array that has less


class Generation:
    """What all tables share in one membership."""

    def __init__(self, job: _job.Job) -> None:
        roster, machines = job.member.roster, job.member.plan.machines
        token = roster.token if len(roster.labels) > 1 else secrets.token_bytes(16)
        self.identity = int.from_bytes(hashlib.blake2b(token, digest_size=8).digest(), "big")
        self.lock = threading.RLock()  # keeps a rank's pulls out of its pushes
        self._number, self._together, self._alone = roster.generation, 0, 0
        self.restores, self.loads = 0, Counter[str]()  # the latter by table
        everyone = [
            Shard(*each) for each in zip(range(len(machines)), roster.labels, machines, strict=True)
        ]
        self._workers = [everyone[rank] for rank in sorted(job.launched)]
        self._servers, self._leaving = everyone[roster.workers :], set(roster.leaving)
        self.shards = self._workers + self._servers

    def candidates(self, replicas: int) -> tuple[Shard, ...]:
        workers, servers = (
            [each for each in shards if each.peer not in self._leaving]
            for shards in (self._workers, self._servers)
        )
        return tuple(_placement.candidates(workers or self._workers, servers, replicas))

    def next_version(self, is_alone: bool = False) -> Version:
        if is_alone:
            self._alone += 1
            return self.identity, self._number, 1, self._alone
        self._together += 1
        return self.version_of(self._together)

    def version_of(self, count: int) -> Version:
        return self.identity, self._number, 0, count

    def catch_up(self, count: int) -> None:
        """A rank falls behind in counting when it joins, or when its step fails before a push."""
        self._together = count


_generations = weakref.WeakKeyDictionary[_job.Job, Generation]()
_creation = threading.Lock()
_first_placement = functools.lru_cache(maxsize=8)(_placement.deal)


def generation() -> Generation:
    job = _job.current()
    if job not in _generations:
        with _creation:
            _generations.setdefault(job, Generation(job))
    return _generations[job]


def shared_table(name: str, definition: Definition, replicas: int) -> "SharedTable":
    job, key = _job.current(), (name, definition)
    if key not in job.tables:
        job.tables.setdefault(key, SharedTable(name, definition, replicas))
    table: SharedTable = job.tables[key]
    if table.replicas != replicas:
        raise UsageError(f"table {name!r} was made with replicas={table.replicas}; give the same")
    job.holds_tables |= any(
        each.peer == job.engine_rank for each in generation().candidates(replicas)
    )
    return table


def _warn_of_idle_servers(table: str) -> None:
    job = _job.current()
    if job.index == 0 and job.settings.servers > 0 and not job.settings.distributed:
        logger.warning(
            "table %r lies in the workers, since a job with one worker machine leaves its servers "
            "out. Set BYTEPS_FORCE_DISTRIBUTED=1 for all processes to put it on the servers.",
            table,
        )


def _aligned_floats(shape: tuple[int, ...]) -> NDArray[np.float32]:
    room = np.empty(4 * math.prod(shape) + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, np.float32, room, -room.ctypes.data % _ALIGNMENT)


class SharedTable:
    def __init__(self, name: str, definition: Definition, replicas: int) -> None:
        if replicas > 1 and _job.is_asynchronous():
            raise UsageError(
                f"table {name!r} has replicas, which would apply asynchronous pushes in different "
                "orders; leave replicas at 1, or train synchronously"
            )
        _warn_of_idle_servers(name)
        shard_saving.start_writer()
        self.name, self.definition, self.replicas = name, definition, replicas
        self.client = Client(name, definition, _job.current())
        self.kept = EMPTY  # the version at the last commit
        self.saves = frozenset[str]()  # the ids of some that the table has grown from
        self.last_folder = ""  # of a save or a load
        self.version = EMPTY
        self._updates: int | None = 0
        self._joins = 0  # the uneven ones, when those two were last known
        self._must_roll_back = self._is_settled = self._has_warned = False
        self._generation: Generation | None = None  # of the placement
        self._placement: Placement = np.empty(0, np.uint32)
        self._buckets: dict[int, Buckets] = {}
        self._pulls: list[TableCall] = []
        self._applying: TableCall | None = None  # the end of the latest push

    def placement(self) -> Placement:
        """Also ends a push or a roll-back that is due, so every use of the table calls it first."""
        now = generation()
        self.finish_push()
        if self._generation is not now or (self._must_roll_back and self._is_settled):
            with now.lock:
                if self._generation is not now:
                    self._find_buckets(now)
                if self._must_roll_back and self._is_settled:
                    self._roll_back()
        return self._placement

    def buckets(self) -> dict[int, Buckets]:
        self.placement()
        return self._buckets

    def place(self, placement: Placement, version: Version, is_settled: bool = True) -> None:
        job = _job.current()
        self._generation, self._is_settled = generation(), is_settled
        self._placement, self._buckets = placement, buckets_by_shard(placement)
        self._must_roll_back &= not is_settled
        self.advance(version, None)
        job.holds_tables |= job.engine_rank in self._buckets
        if is_settled and job.index == 0 and not self._has_warned:
            self._warn_of_few_hosts()

    def advance(self, version: Version, updates: int | None) -> None:
        self.version, self._updates, self._joins = version, updates, _job.worker().uneven_joins()

    def advance_by(self, applying: TableCall, version: Version, waits: bool) -> None:
        """Unless it `waits` for the shards, the table's next use does. The caller has the lock."""
        if waits:
            return self.advance(version, self.client.finish(applying))
        self._applying = applying
        return self.advance(version, None)

    def finish_push(self) -> None:
        if self._applying is None:
            return
        with generation().lock:
            if self._applying is not None:  # unless another thread has finished it meanwhile
                try:
                    self._updates = self.client.finish(self._applying)
                finally:
                    self._applying = None

    def current_version(self) -> Version:
        """The same on every rank. A rank that has joined asks what it has missed."""
        self.finish_push()
        is_placed = _job.running is not None and self._generation is generation()
        if is_placed and not self._must_roll_back and self._joins != _job.worker().uneven_joins():
            self._ask_for_progress()
        return self.version

    def updates(self) -> int:
        self.placement()
        self.current_version()
        return self._ask_for_progress() if self._updates is None else self._updates

    def go_back(self, version: Version, saves: frozenset[str]) -> None:
        """It takes effect at the table's next use, or when an elastic job has formed again."""
        self.version = self.kept = version
        self.saves, self._updates, self._must_roll_back = saves, None, True

    def history(self) -> str:
        """Names the time in which the table has had only pushes and fills, alike on every rank."""
        self.placement()
        now, table = generation(), (self.client.full_name, self.definition, self._is_settled)
        text = ascii((table, now.identity, now.restores, now.loads[self.name]))
        return hashlib.blake2b(text.encode(), digest_size=6).hexdigest()

    def pull(self, ids: NDArray[np.int64], blocking: bool) -> Handle[NDArray[np.float32]]:
        call, shape = self.client.new_call(), (*ids.shape, self.definition.dim)
        call.add_pull(self.client.native, ids.reshape(-1), self.placement())
        with generation().lock:
            self.finish_push()  # another thread may have pushed meanwhile
            call.submit(blocking)
            self._pulls = [*(each for each in self._pulls if not each.done()), call]

        def rows() -> NDArray[np.float32]:
            self.client.finish(call)
            call.write_pulled(result := _aligned_floats(shape))
            return result

        return Handle(call, None, rows)

    def finish_pulls(self) -> None:
        """They must not see the change that comes next. The caller holds the lock."""
        while self._pulls:
            with contextlib.suppress(JobError, UsageError):  # their handles raise it
                self._pulls.pop().wait()

    def states(self) -> NDArray[Any]:
        """Of all buckets, in no order."""
        return self.client.survey(buckets_by_shard(self.placement()[:1]), is_strict=True)

    def contents(self, bucket: int, since: int = 0) -> Contents:
        copy = self.client.fetch(int(self.placement()[0, bucket]), bucket, since)
        return Contents.of_bytes(copy, self.definition)

    def survey_everywhere(self) -> NDArray[Any]:
        """The states of all buckets, for each of the generation's shards."""
        shards = [each.peer for each in generation().shards]
        return self.client.survey(dict.fromkeys(shards, ALL_BUCKETS)).reshape(len(shards), -1)

    def roll_back_on(self, buckets: dict[int, Buckets], version: Version) -> None:
        if version == EMPTY:
            self.client.tell(self.client.request(TableAction.DROP), buckets, WAVES)
        else:
            request = self.client.request(TableAction.ROLL_BACK, version=version)
            self.client.tell(request, buckets, WAVES)

    def _find_buckets(self, now: Generation) -> None:
        """In an elastic job they stay where they are, until the ranks recover the table."""
        usual = _first_placement(now.candidates(self.replicas), self.replicas)
        if _job.is_elastic():
            progress = self.survey_everywhere()["now"]
            ages = progress["version"]["generation"].astype(np.int64) * 2**40 + progress["step"]
            # Rows of this generation lie where the ranks have put them.
            if 0 < ages.max() >> 40 < _job.current().member.roster.generation:
                shards = np.array([each.peer for each in now.shards], np.uint32)
                return self.place(shards[ages.argmax(axis=0)][None], self.version, False)
        return self.place(usual, self.version)

    def check_that_it_can_change(self) -> None:
        self.placement()
        if not self._is_settled:
            raise UsageError(
                f"table {self.name!r} is from an earlier membership of this elastic job; change it "
                "only inside the function that `elastic.run` wraps"
            )

    def _roll_back(self) -> None:
        self.finish_pulls()
        self.roll_back_on(self._buckets, self.version)
        reached = self.client.survey(self._buckets)["now"]["version"]
        if set(reached.tolist()) != {self.version}:
            raise UsageError(
                f"table {self.name!r} can go back only to the latest commit; keep one elastic state"
            )
        self._must_roll_back = False

    def _ask_for_progress(self) -> int:
        first = {int(self._placement[0, 0]): ALL_BUCKETS[:1]}
        (progress,) = self.client.survey(first)["now"]
        version = self.version if _job.is_asynchronous() else progress["version"].item()
        self.advance(version, updates := int(progress["updates"]))
        return updates

    def _warn_of_few_hosts(self) -> None:
        hosts = {each.host for each in generation().shards if each.peer in self._buckets}
        if len(hosts) < self.replicas:
            self._has_warned = True
            logger.warning(
                "table %r has replicas=%d, but its shards are on only %d host(s), so losing a host "
                "can lose rows",
                *(self.name, self.replicas, len(hosts)),
            )
