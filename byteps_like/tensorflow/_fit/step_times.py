"""Splits the steps of `fit` into own work, waiting for peers, and transfer."""

import operator
import os
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from byteps_like._core import job as _job
from byteps_like._core.arrays import Array, begin
from byteps_like._core.handles import counts_of
from byteps_like._native import Collective, Request
from byteps_like.errors import UsageError
from byteps_like.tensorflow._fit.callbacks import Callback, Logs
from byteps_like.tensorflow._ops.dialect import Dialect

_PARTS = ("own_work", "waiting_for_peers", "exposed_transfer")
_MOST_SHOWN = 16
_NOTABLE = 0.2  # of a step


class StepTiming(Callback):
    _dialect: Dialect

    def __init__(
        self, batch_size: int, log_dir: str | os.PathLike[str] | None = None, verbose: int = 1
    ) -> None:
        super().__init__()
        if operator.index(batch_size) < 1:
            raise UsageError(f"batch_size must be this rank's samples a step, not {batch_size}")
        self.batch_size, self.log_dir, self.verbose = batch_size, log_dir, verbose
        self.summary: dict[str, Any] | None = None
        self._writer: Any = None

    def on_train_begin(self, logs: Logs = None) -> None:
        self.summary = None
        self._is_warm = False
        self._steps, self._samples, self._seconds = 0.0, 0.0, np.zeros((_job.size(), len(_PARTS)))
        if self.log_dir is not None and _job.rank() == 0:
            self._writer = tf.summary.create_file_writer(os.fspath(self.log_dir))

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._calls: list[tuple[float, ...]] = []  # steps, samples, seconds, and those exposed
        self._mark = (0, time.perf_counter(), _job.worker().exposed_seconds())

    def on_batch_begin(self, batch: int, logs: Logs = None) -> None:
        _job.current().monitor.count_steps(batch + 1)

    def on_batch_end(self, batch: int, logs: Logs = None) -> None:
        mark = (batch + 1, time.perf_counter(), _job.worker().exposed_seconds())
        steps, seconds, exposed = map(operator.sub, mark, self._mark)
        if self._is_warm:  # the first call traces
            self._calls.append((steps, steps * self.batch_size, seconds, exposed))
        self._mark, self._is_warm = mark, True

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        steps, samples, seconds, exposed = self._gather().transpose(2, 0, 1)  # by rank and call
        if not steps.size:
            return
        # The rank that comes last to a step waits for nobody, so all its wait is transfer.
        transfer = np.broadcast_to(exposed.min(axis=0), exposed.shape)
        parts = np.stack([seconds - exposed, exposed - transfer, transfer], axis=-1).sum(axis=1)
        self._steps += steps[0].sum()
        self._samples += samples.sum()
        self._seconds += parts
        self.summary = _summary(self._steps, self._samples, self._seconds)
        if self._writer is not None:
            self._log(epoch, _summary(steps[0].sum(), samples.sum(), parts))

    def on_train_end(self, logs: Logs = None) -> None:
        if self._writer is not None:
            self._writer.close()
            self._writer = None
        if self.verbose and self.summary is not None and _job.rank() == 0:
            print("\n".join(_describe(self.summary)))

    def _gather(self) -> Array:
        own = np.array(self._calls, np.float64).reshape(-1, 4)
        with self._dialect.as_tensorflow_errors(), _job.current().monitor.ending_epoch():
            rows = begin(Request(Collective.ALLGATHER), "step times", own)
            joined = rows.wait()
        by_rank = np.split(joined, np.cumsum(counts_of(rows))[:-1])
        return np.stack([each[: min(counts_of(rows))] for each in by_rank])

    def _log(self, epoch: int, summary: dict[str, Any]) -> None:
        values = {"step_time/samples_per_second": summary["samples_per_second"]}
        for part in _PARTS:
            values |= {f"{part}_ms/rank_{rank}": 1e3 * s for rank, s in enumerate(summary[part])}
        # tf.summary.scalar would need TensorBoard itself to be installed.
        event = tf.compat.v1.Summary()
        for tag, value in values.items():
            event.value.add(tag=tag, simple_value=value)
        with self._writer.as_default():
            tf.summary.experimental.write_raw_pb(event.SerializeToString(), step=epoch)
        self._writer.flush()


def _summary(steps: float, samples: float, seconds: Array) -> dict[str, Any]:
    own, waiting, transfer = parts = seconds.T / steps
    step = parts.sum(axis=0).mean()
    slowest = int(own.argmax())
    if transfer[0] >= max(waiting.max(), _NOTABLE * step):
        cause = "transfer"
    else:
        cause = "straggler" if waiting.max() >= _NOTABLE * step else "own_work"
    return {
        "samples_per_second": float(samples / steps / step),
        **dict(zip(_PARTS, parts.tolist(), strict=True)),
        "cause": cause,
        "slowest_rank": slowest,
    }


def _describe(summary: dict[str, Any]) -> Iterator[str]:
    yield f"{summary['samples_per_second']:.1f} samples/s on all ranks together. A step, in ms:"
    yield f"{'rank':>6}" + "".join(f"{part.replace('_', ' '):>20}" for part in _PARTS)
    by_work = np.argsort(summary["own_work"])[::-1]
    for rank in sorted(by_work[:_MOST_SHOWN]):
        yield f"{rank:>6}" + "".join(f"{1e3 * summary[part][rank]:20.1f}" for part in _PARTS)
    if len(by_work) > _MOST_SHOWN:
        yield f"and {len(by_work) - _MOST_SHOWN} ranks with less own work"
    yield {
        "transfer": "Transfer holds the job up. Add servers, compress, or take larger batches.",
        "straggler": f"The ranks wait for each other, and rank {summary['slowest_rank']} has the "
        "most own work. Look at its input pipeline, and at what else runs on its host.",
        "own_work": "The ranks' own work sets the pace: the input pipeline or the model.",
    }[summary["cause"]]
