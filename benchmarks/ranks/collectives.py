"""Times each of Horovod's collectives in `tf.function`, and checks every result."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.ranks.exchange import WARM_UP, timed
from benchmarks.ranks.systems import Array, Horovod

_Expected = Callable[[list[Array]], Any]  # from every rank's input
_TABLE_ROWS = 10**9  # far too many to make dense


def _cases(system: Horovod) -> dict[str, tuple[Callable[[Any], Any], _Expected]]:
    import tensorflow as tf

    hvd, rank, size = system.hvd, system.rank, system.size

    def own_block(array: Array) -> Any:
        return np.array_split(array, size)[rank]

    def total(inputs: list[Array]) -> Any:
        return np.sum(inputs, 0)

    def in_parts(grouped: Any, **options: Any) -> Callable[[Any], Any]:
        return lambda x: grouped([x] * 4, **options)[-1]

    def sparse(x: Any) -> Any:
        rows = tf.reshape(x, [-1, 256])
        slices = tf.IndexedSlices(rows, tf.range(tf.shape(rows)[0]), [_TABLE_ROWS, 256])
        return tf.reshape(hvd.allreduce(slices, op=hvd.Sum).values, [-1])

    def reduction(op: int, **options: Any) -> Callable[[Any], Any]:
        return functools.partial(hvd.allreduce, op=op, **options)

    return {
        "Min": (reduction(hvd.Min), lambda xs: np.min(xs, 0)),
        "Max": (reduction(hvd.Max), lambda xs: np.max(xs, 0)),
        "Product": (reduction(hvd.Product), lambda xs: np.prod(xs, 0)),
        "scaled": (reduction(hvd.Sum, prescale_factor=0.5, postscale_factor=2), total),
        "sparse": (sparse, np.concatenate),
        "broadcast": (lambda x: hvd.broadcast(x, 0), lambda xs: xs[0]),
        "allgather": (hvd.allgather, np.concatenate),
        "alltoall": (hvd.alltoall, lambda xs: np.concatenate(list(map(own_block, xs)))),
        "reducescatter": (
            functools.partial(hvd.reducescatter, op=hvd.Sum),
            lambda xs: own_block(total(xs)),
        ),
        "grouped_allreduce": (in_parts(hvd.grouped_allreduce, op=hvd.Sum), total),
        "grouped_allgather": (in_parts(hvd.grouped_allgather), np.concatenate),
        "grouped_reducescatter": (
            in_parts(hvd.grouped_reducescatter, op=hvd.Sum),
            lambda xs: own_block(total(xs)),
        ),
    }


def time_collectives(
    system: Horovod, lengths: dict[str, int], steps: int, with_small: bool = False
) -> dict[str, list[float]]:
    cases = _cases(system)
    times = {
        label: _time_case(system, *cases[label], length, steps) for label, length in lengths.items()
    }
    hvd, ranks = system.hvd, list(range(system.size))
    small = {
        "join": lambda: int(hvd.join()) in ranks,
        "broadcast_object": lambda: hvd.broadcast_object([system.rank]) == [0],
        "allgather_object": lambda: hvd.allgather_object(system.rank) == ranks,
    }
    for label, action in small.items() if with_small else ():
        samples = [timed(system, action) for _ in range(WARM_UP + steps)]
        if not all(is_right for _, is_right in samples):
            raise SystemExit(f"rank {system.rank} got a wrong result from {label}")
        times[label] = [seconds for seconds, _ in samples[WARM_UP:]]
    return times


def _time_case(
    system: Horovod, collective: Callable[[Any], Any], expected: _Expected, length: int, steps: int
) -> list[float]:
    import tensorflow as tf

    ramp = (np.arange(length) % 7).astype(np.float32)
    variable = tf.Variable(ramp)
    step = tf.function(lambda: collective(variable.value()), autograph=False)
    times = []
    for number in range(WARM_UP + steps):
        inputs = [ramp + rank + number % 5 for rank in range(system.size)]
        variable.assign(inputs[system.rank])
        seconds, result = timed(system, step)
        if not np.array_equal(result, expected(inputs)):
            raise SystemExit(f"rank {system.rank} got a wrong result")
        del result
        times.append(seconds)
    return times[WARM_UP:]
