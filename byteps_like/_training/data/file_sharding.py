"""Assigns files to the ranks by size, anew in each epoch, and keeps the place in them.

A rank reads its split in groups of a few files, whose records are mixed. A job that resumes at the
same size repeats the assignment, and skips the steps that are done. At another size, the groups
that every rank had finished are left out and the other files are assigned again. So a position has
the history of an epoch's assignments: for each the number of ranks, and of finished groups.
"""

import bisect
import heapq
import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

import numpy as np

from byteps_like._core import job as _job, objects
from byteps_like._core.arrays import decline
from byteps_like._core.positions import Position
from byteps_like._old_python import add_note
from byteps_like._training.data.equal_steps import NOBODY, EvenPass, Opener, Policy, Reader
from byteps_like._training.data.files import File
from byteps_like._training.data.order_check import Fingerprints, hash_of
from byteps_like._training.data.sharding import Cursor
from byteps_like.errors import UsageError

GROUP = 8
_JITTER = 0.2  # files whose sizes differ by less are assigned in random order
_HEADER_BYTES = 4096  # a file of no more may hold no record
_REMEDY = "Write more files, or files of more even sizes."


@dataclass
class Split:
    """What one rank reads in one pass: every `parts`-th record of its files, from `part` on."""

    paths: list[str]
    seed: int | None  # None keeps the order
    part: int = 0
    parts: int = 1
    records: int = 0  # whoever reads it counts them here
    open_paths: Sequence[str] = ()
    _ends: list[int] = field(default_factory=list)  # that count, after each group

    def groups(self) -> Iterator[tuple[Sequence[str], int | None]]:
        """Yields groups of paths with their seeds. Count a group's records before the next."""
        for first in range(0, len(self.paths), GROUP):
            seed = None if self.seed is None else (self.seed + first) % 2**32
            self.open_paths = self.paths[first : first + GROUP]
            yield self.open_paths, seed
            self._ends.append(self.records)

    def groups_within(self, records: int) -> int:
        """The number of groups that the first `records` records complete; NOBODY if all."""
        groups = bisect.bisect_right(self._ends, records)
        return NOBODY if groups * GROUP >= len(self.paths) else groups


SplitReader = Callable[[Split], Iterator[Any]]


class FileSharder(Cursor):
    def __init__(
        self,
        files: Sequence[File],
        records: Callable[[str], Iterator[Any]],
        examine: Callable[[str], Fingerprints],
        seed: int,
        remainder: str,
        shuffle: bool,
    ) -> None:
        """`records` and `examine` read one file, which is needed only in doubt."""
        # Hosts may list a folder in different orders, and mount it in different places.
        self._given, self._sorted = list(files), sorted(files)
        self._files = self._sorted if shuffle else self._given
        super().__init__(-_fingerprint(self._files), seed, remainder, shuffle)
        self.policy = Policy("shard_data", self.pads, self._key, _REMEDY)
        self._records, self._examine = records, examine
        self._fingerprints: Fingerprints | None = None
        self._has_records: dict[str, bool] = {}
        self._history: Sequence[int] = ()

    @property
    def position(self) -> Position:
        epoch, offset, history = self._start
        return Position(epoch, offset + self._steps, self._history if self._steps else history)

    def steps_done(self) -> int:
        """The number of steps that the next pass will skip."""
        return self._resumed().offset

    def first_paths(self) -> list[str]:
        """All paths, beginning with those that this rank reads first anyway."""
        own = self._assign(self._files, _job.size(), 0, 0)[_job.current().index].paths
        return list(dict.fromkeys([*own, *(each.path for each in self._files)]))

    def evened(
        self,
        read: SplitReader,
        records_a_step: int | None,
        copy: Callable[[Any], Any] = lambda x: x,
    ) -> Iterator[Any]:
        """The rest of an epoch. `records_a_step` is None if the steps do not tell the records."""
        self.begin_epoch()
        self.seek(self._resumed())
        epoch, offset, history = self._start
        if files := self._left_after(epoch, history[:-2]):
            splits = self._assign(files, _job.size(), epoch, len(history) // 2 - 1)
            split, seeds = splits[_job.current().index], itertools.count()

            def again() -> Iterator[Any]:
                seed = self.seed_for(epoch, _job.current().index, next(seeds), 1)
                paths = split.paths if even_pass.own_steps else self.first_paths()
                return _naming_files(read, Split(paths, seed))

            reader = Reader(_naming_files(read, split), copy)
            even_pass = EvenPass(reader, self.policy, again, self._topic(epoch))
            if records_a_step is not None:
                even_pass.progress = lambda: split.groups_within(
                    even_pass.own_steps * records_a_step
                )
            shared = next((each.paths[0] for each in splits if each.parts > 1), None)
            steps = self._steps_of(even_pass, reader, again, shared)
            for element in itertools.islice(steps, offset, None):
                self._steps += 1
                self._history = (*history[:-1], max(history[-1], even_pass.least_progress))
                yield element
        self.finish_epoch()

    def as_it_is(self, read: SplitReader) -> Iterator[Any]:
        """Each record once. The ranks take runs of the files, in the order that rank 0 has them."""
        places = {each: place for place, each in enumerate(self._sorted)}
        own = _fingerprint(self._sorted), [places[each] for each in self._given]
        prints, orders = zip(*objects.allgather_object(own, self.policy.call), strict=True)
        if len(set(prints)) > 1:
            raise UsageError("the ranks' files differ in their names or sizes; give all the same")
        files = [self._sorted[place] for place in orders[0]]
        sizes = np.array([each.size for each in files], np.float64)
        ranks = ((np.cumsum(sizes) - sizes / 2) * _job.size() / sizes.sum()).astype(int)
        is_own = ranks == _job.current().index
        paths = [each.path for each in itertools.compress(files, is_own)]
        return _naming_files(read, Split(paths, None))

    def _steps_of(
        self, even_pass: EvenPass, reader: Reader, again: Opener, shared: str | None
    ) -> Iterator[Any]:
        """Yields a pass's elements. The first needs no exchange, so one rank alone may take it."""
        if not reader.has_more():
            if reader.failure is not None:
                decline(self.policy.name, None, reader.failure)  # the others' next vote fails
                raise reader.failure
            reader.tail = list(itertools.islice(again(), 1))
            if not reader.tail:
                raise UsageError("the files that shard_data was given do not fill one batch")
            if not self.pads:
                warnings.warn(
                    f"The files of rank {_job.rank()} do not fill one batch, so it repeats another "
                    f"rank's, in spite of remainder='drop'. {_REMEDY}",
                    stacklevel=1,
                )
        yield even_pass.take()
        if shared is not None:  # the ranks that share a file must find its records in one order
            self._fingerprints = self._fingerprints or self._examine(shared)
            self._fingerprints.check_ranks({})
        yield from even_pass.elements()

    def _resumed(self) -> Position:
        """The start of the next pass, with an assignment for this many ranks as its last."""
        epoch, offset, history = self._start
        if history and history[-2] == _job.size():
            return Position(epoch, offset, history)
        earlier = history if history and history[-1] else history[:-2]
        return Position(epoch, 0, (*earlier, _job.size(), 0))

    def _left_after(self, epoch: int, history: Sequence[int]) -> list[File]:
        files = self._files
        for number, (size, groups) in enumerate(zip(history[::2], history[1::2], strict=True)):
            splits = self._assign(files, size, epoch, number)
            left = {path for split in splits for path in split.paths[groups * GROUP :]}
            files = [each for each in files if each.path in left]
        return files

    def _assign(self, files: list[File], size: int, epoch: int, number: int) -> list[Split]:
        seed = self.seed_for(epoch, number)
        splits = _by_size(files, size, seed)
        # A split of nothing but headers would leave its rank without a step.
        least = min(_HEADER_BYTES, sum(each.size for each in files) / size / 10)
        slight = [each for split in splits if sum(f.size for f in split) < least for each in split]
        if empty := {each for each in slight if not self._holds_records(each.path)}:
            return self._assign([each for each in files if each not in empty], size, epoch, number)
        seeds = [self.seed_for(epoch, number, rank, 2) for rank in range(size)]
        if len(files) >= size:
            return [Split([f.path for f in own], s) for own, s in zip(splits, seeds, strict=True)]
        cut = [(f.path, part, parts) for f, parts in _parts(files, size) for part in range(parts)]
        turn = epoch % size if self.shuffles else 0
        pairs = zip(cut[turn:] + cut[:turn], seeds, strict=True)
        return [Split([path], own_seed, part, parts) for (path, part, parts), own_seed in pairs]

    def _holds_records(self, path: str) -> bool:
        if path not in self._has_records:
            self._has_records[path] = any(True for _ in self._records(path))
        return self._has_records[path]

    def _topic(self, epoch: int) -> str:
        order = f"seed={self.seed}" if self.shuffles else "shuffle=False"
        return (
            f"epoch {epoch + 1} with {order} and remainder={'pad' if self.pads else 'drop'}, from "
            f"{len(self._files)} files whose names and sizes hash to {-self._key[0] % 2**32:x}"
        )


def _naming_files(read: SplitReader, split: Split) -> Iterator[Any]:
    """Reads the split, and adds the open files' names to an error, which seldom has them."""
    try:
        yield from read(split)
    except Exception as error:
        add_note(error, f"shard_data was reading {' or '.join(map(repr, split.open_paths))}")
        raise


def _fingerprint(files: Sequence[File]) -> int:
    return hash_of([f"{PurePath(each.path).name} {each.size}" for each in files])


def _by_size(files: list[File], size: int, seed: int | None) -> list[list[File]]:
    """Assigns the files to the ranks: the largest first, each to the rank with fewest bytes."""
    # RandomState's stream is the same in every version of NumPy.
    random = None if seed is None else np.random.RandomState(seed)
    weights = np.array([each.size for each in files], np.float64)
    places, ranks = np.arange(len(files)), np.arange(size)
    if random is not None:
        weights *= random.uniform(1 - _JITTER / 2, 1 + _JITTER / 2, len(files))
        places, ranks = random.permutation(places), random.permutation(ranks)
    loads, owners = [(0, slot) for slot in range(size)], np.empty(len(files), int)
    for place in np.argsort(-weights, kind="stable"):
        load, slot = loads[0]
        owners[place] = ranks[slot]
        heapq.heapreplace(loads, (load + files[place].size, slot))
    splits: list[list[File]] = [[] for _ in range(size)]
    for place in places:
        splits[owners[place]].append(files[place])
    return splits


def _parts(files: list[File], size: int) -> list[tuple[File, int]]:
    """Into how many parts each of too few files is cut, so that the largest part is least."""
    parts = [(-float(each.size), place, 1) for place, each in enumerate(files)]
    heapq.heapify(parts)
    for _ in range(size - len(files)):
        _, place, count = parts[0]
        heapq.heapreplace(parts, (-files[place].size / (count + 1), place, count + 1))
    return [(files[place], count) for _, place, count in sorted(parts, key=lambda part: part[1])]
