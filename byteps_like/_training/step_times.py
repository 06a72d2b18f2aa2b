"""Splits a training loop's steps into own work, waiting for peers, and transfer."""

import operator
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from byteps_like._core import job as _job
from byteps_like._core.arrays import Array
from byteps_like._core.collectives import allgather

PARTS = ("own_work", "waiting_for_peers", "exposed_transfer")
_MOST_SHOWN = 16
_NOTABLE = 0.2  # of a step

Summary = dict[str, Any]


class StepTimer:
    """Times one training run. `batch_size` is this rank's.

    `waited` gives the seconds that the rank has waited for exchanges, by default as the engine
    has counted them.
    """

    def __init__(self, batch_size: int, waited: Callable[[], float] | None = None) -> None:
        self._batch_size, self._is_warm = batch_size, False
        self._waited = waited or (lambda: _job.worker().exposed_seconds())
        self._steps, self._samples, self._seconds = 0.0, 0.0, np.zeros((_job.size(), len(PARTS)))
        self.summary: Summary | None = None  # of all epochs so far

    def begin_epoch(self) -> None:
        self._calls: list[tuple[float, ...]] = []  # steps, samples, seconds, and those exposed
        self._mark = (0, time.perf_counter(), self._waited())

    def end_steps(self, done: int) -> None:
        """Times the steps since the last call. `done` counts the epoch's steps so far."""
        mark = (done, time.perf_counter(), self._waited())
        steps, seconds, exposed = map(operator.sub, mark, self._mark)
        if self._is_warm:  # the first call traces
            self._calls.append((steps, steps * self._batch_size, seconds, exposed))
        self._mark, self._is_warm = mark, True

    def end_epoch(self) -> Summary | None:
        """Every rank calls this. Returns the epoch's summary, unless no step was timed."""
        steps, samples, seconds, exposed = self._gather().transpose(2, 0, 1)  # by rank and call
        if not steps.size:
            return None
        # The rank that comes last to a step waits for nobody, so all its wait is transfer.
        transfer = np.broadcast_to(exposed.min(axis=0), exposed.shape)
        parts = np.stack([seconds - exposed, exposed - transfer, transfer], axis=-1).sum(axis=1)
        self._steps += steps[0].sum()
        self._samples += samples.sum()
        self._seconds += parts
        self.summary = _summary(self._steps, self._samples, self._seconds)
        return _summary(steps[0].sum(), samples.sum(), parts)

    def _gather(self) -> Array:
        rank = _job.current().index
        own = np.array([(rank, *each) for each in self._calls], np.float64).reshape(-1, 5)
        with _job.current().monitor.ending_epoch():
            joined = allgather(own, "step times")
        by_rank = np.split(joined[:, 1:], np.searchsorted(joined[:, 0], range(1, _job.size())))
        fewest = min(map(len, by_rank))
        return np.stack([each[:fewest] for each in by_rank])


class TimedSteps:
    """The elements of `data`. Each is a step, and each iteration over it an epoch."""

    def __init__(self, data: Iterable[Any], timer: StepTimer, verbose: int) -> None:
        self._data, self._timer, self._verbose = data, timer, verbose

    @property
    def summary(self) -> Summary | None:
        """Of all epochs so far."""
        return self._timer.summary

    def __len__(self) -> int:
        return len(self._data)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        self._timer.begin_epoch()
        for step, element in enumerate(self._data, 1):
            yield element
            self._timer.end_steps(step)
        of_epoch = self._timer.end_epoch()
        if self._verbose and of_epoch is not None and _job.rank() == 0:
            print("\n".join(describe(of_epoch)))


def _summary(steps: float, samples: float, seconds: Array) -> Summary:
    own, waiting, transfer = parts = seconds.T / steps
    step = parts.sum(axis=0).mean()
    slowest = int(own.argmax())
    if transfer[0] >= max(waiting.max(), _NOTABLE * step):
        cause = "transfer"
    else:
        cause = "straggler" if waiting.max() >= _NOTABLE * step else "own_work"
    return {
        "samples_per_second": float(samples / steps / step),
        **dict(zip(PARTS, parts.tolist(), strict=True)),
        "cause": cause,
        "slowest_rank": slowest,
    }


def describe(summary: Summary) -> Iterator[str]:
    yield f"{summary['samples_per_second']:.1f} samples/s on all ranks together. A step, in ms:"
    yield f"{'rank':>6}" + "".join(f"{part.replace('_', ' '):>20}" for part in PARTS)
    by_work = np.argsort(summary["own_work"])[::-1]
    for rank in sorted(by_work[:_MOST_SHOWN]):
        yield f"{rank:>6}" + "".join(f"{1e3 * summary[part][rank]:20.1f}" for part in PARTS)
    if len(by_work) > _MOST_SHOWN:
        yield f"and {len(by_work) - _MOST_SHOWN} ranks with less own work"
    yield {
        "transfer": "Transfer holds the job up. Add servers, compress, or take larger batches.",
        "straggler": f"The ranks wait for each other, and rank {summary['slowest_rank']} has the "
        "most own work. Look at its input pipeline, and at what else runs on its host.",
        "own_work": "The ranks' own work sets the pace: the input pipeline or the model.",
    }[summary["cause"]]
