"""Which samples a rank takes, and how far the job has come through them.

An epoch is one order of all samples, the same on every rank. Rank r of N takes every N-th from the
r-th on. So what all ranks have taken is a prefix of that order, from which any number can go on.
"""

import contextlib
import operator
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from byteps_like import _job
from byteps_like._arguments import whole_number
from byteps_like.errors import UsageError


class Position(NamedTuple):
    epoch: int = 0
    offset: int = 0  # the samples of that epoch which are done


@dataclass(frozen=True)
class Pass:
    """One rank's share of the rest of an epoch. Padding continues into a repeat of the order."""

    seed: int | None  # None keeps the order
    first: int
    stride: int
    length: int

    def indices(self, samples: int) -> NDArray[np.int64]:
        places = (self.first + self.stride * np.arange(self.length)) % samples
        if self.seed is None:
            return places
        # RandomState's stream is the same in every version of NumPy.
        return np.random.RandomState(self.seed).permutation(samples)[places]


# Samplers are told apart by their number of samples and their seed, which a new rank has too.
Positions = dict[tuple[int, int], Position]
_latest: dict[tuple[int, int], "Sampler"] = {}  # it outlasts the data, which may be made anew
_destinations: Positions = {}


def positions() -> Positions:
    return {key: sampler.position for key, sampler in _latest.items()} | _destinations


def go_to(wanted: Positions) -> None:
    """Each sampler does so at its next use, also one that has yet to be made."""
    _destinations.clear()
    _destinations.update(dict.fromkeys(_latest, Position()) | wanted)


class Sampler:
    def __init__(self, samples: int, seed: int, remainder: str, shuffle: bool) -> None:
        if remainder not in ("pad", "drop"):
            raise UsageError(f"remainder must be 'pad' or 'drop', not {remainder!r}")
        self.samples, self.seed = samples, whole_number("seed", seed, 0)
        self.pads, self.shuffles = remainder == "pad", shuffle
        self.is_exact = False  # while a model is evaluated: no padding, and no epochs
        # A pipeline may begin passes ahead of its consumer, so the two are counted apart.
        self._next = self._start = Position()
        self._steps = self._per_step = 0
        if self.length() == 0:
            raise UsageError(
                f"{samples} samples are too few for {_job.size()} ranks; give more, or pad them"
            )

    def length(self, offset: int = 0) -> int:
        """How many samples this rank takes from there on."""
        left, size = max(self.samples - offset, 0), _job.size()
        if not self.pads:
            return left // size
        return len(range(_job.current().index if self.is_exact else 0, left, size))

    def begin_pass(self) -> Pass:
        rank, size = _job.current().index, _job.size()
        if self.is_exact:
            return Pass(None, rank, size, self.length())
        self._take_over()
        epoch, offset = self._next
        self._next = Position(epoch + 1)
        seed = int(np.random.SeedSequence([self.seed, epoch]).generate_state(1)[0])
        return Pass(seed if self.shuffles else None, offset + rank, size, self.length(offset))

    @property
    def position(self) -> Position:
        """What the consumer has had. Without one that tells, a pass counts once it has begun."""
        if self._per_step == 0:
            return self._next
        epoch, offset = self._start
        return Position(epoch, min(offset + self._steps * self._per_step, self.samples))

    def seek(self, position: Position) -> None:
        _destinations.pop((self.samples, self.seed), None)
        _latest[self.samples, self.seed] = self
        self._next = self._start = Position(*position)
        self._steps = 0

    def set_epoch(self, epoch: int) -> None:
        """An epoch that an elastic job is about to go on with keeps its offset."""
        start = Position(whole_number("epoch", epoch, 0))
        pending = _destinations.get((self.samples, self.seed), start)
        self.seek(pending if pending.epoch == start.epoch else start)

    def follow(self, step: int, least_epoch: int = 0) -> None:
        """A consumer begins, which takes `step` samples at a time and will tell of each.

        A look at one batch does not count, since one rank alone may take it.
        """
        self._take_over()
        start = self._start if self._steps <= 1 else Position(self._start.epoch + 1)
        self.seek(max(start, Position(least_epoch)))
        self._per_step = step * _job.size()

    def _take_over(self) -> None:
        _latest[self.samples, self.seed] = self
        if (destination := _destinations.get((self.samples, self.seed))) is not None:
            self.seek(destination)

    def took(self, steps: int = 1) -> None:
        self._steps += steps

    def finish_epoch(self) -> None:
        self._start, self._steps = Position(self._start.epoch + 1), 0


class Batches:
    """This rank's batches. Each iteration over it is an epoch."""

    def __init__(self, arrays: Any, sampler: Sampler, batch_size: int) -> None:
        self._arrays, self._sampler, self._batch_size = arrays, sampler, batch_size

    def set_epoch(self, epoch: int) -> None:
        """Makes the next iteration that epoch."""
        self._sampler.set_epoch(epoch)

    def __len__(self) -> int:
        return -(-self._sampler.length() // self._batch_size)

    def __iter__(self) -> Iterator[Any]:
        sampler = self._sampler
        sampler.follow(self._batch_size)
        indices = sampler.begin_pass().indices(sampler.samples)
        for first in range(0, len(indices), self._batch_size):
            sampler.took()
            yield map_arrays(
                operator.itemgetter(indices[first : first + self._batch_size]), self._arrays
            )
        sampler.finish_epoch()


def shard_data(
    data: Any,
    seed: int = 0,
    remainder: str = "pad",
    *,
    batch_size: int = 32,
    shuffle: bool = True,
) -> Batches:
    """Gives this rank its batches of an array, or of a tuple or dict of them, in a new order for
    each epoch. Every rank gives the same arguments, and gets the same number of batches.

    Samples that do not divide among the ranks are evened out with repeats, or dropped.
    """
    arrays, samples = as_arrays(data)
    sampler = Sampler(samples, seed, remainder, shuffle)
    return Batches(arrays, sampler, whole_number("batch_size", batch_size, 1))


def as_arrays(data: Any) -> tuple[Any, int]:
    """The same structure, with NumPy arrays; and their length."""
    lengths = set[int]()

    def convert(each: Any) -> Any:
        array = np.asarray(each)  # a memory map stays one
        if array.ndim == 0:
            raise TypeError(f"cannot shard a {type(each).__name__}; give arrays, or a data set")
        lengths.add(len(array))
        return array

    arrays = map_arrays(convert, data)
    if len(lengths) != 1:
        raise UsageError(f"the arrays must have one length, not {sorted(lengths) or 'none'}")
    return arrays, lengths.pop()


def map_arrays(function: Callable[[Any], Any], data: Any) -> Any:
    """A list of arrays stands for several inputs, as in Keras. Any other list is an array."""
    if isinstance(data, Mapping):
        return {key: map_arrays(function, each) for key, each in data.items()}
    is_list = isinstance(data, list) and data and all(hasattr(x, "__array__") for x in data)
    if isinstance(data, tuple) or (is_list and np.ndim(data[0]) > 0):
        return tuple(map_arrays(function, each) for each in data)
    return function(data)


@contextlib.contextmanager
def exactly(samplers: Collection[Sampler]) -> Iterator[None]:
    for sampler in samplers:
        sampler.is_exact = True
    try:
        yield
    finally:
        for sampler in samplers:
            sampler.is_exact = False
