"""What the collectives must give, computed in one process from every member's input."""

import contextlib

import numpy as np

import byteps_like as bps


def values(rank, shape=(7, 3), dtype=np.float32, salt=0):
    """Small whole numbers that differ by rank, so that sums and products are exact."""
    return np.random.default_rng([rank, salt]).integers(1, 4, shape).astype(dtype)


def adasum(tensors):
    if len(tensors) == 1:
        return tensors[0].astype(np.float64)
    a, b = adasum(tensors[: len(tensors) // 2]), adasum(tensors[len(tensors) // 2 :])
    dot = np.vdot(a, b)
    return sum(x * (1 - dot / (2 * np.vdot(x, x)) if x.any() else 1) for x in (a, b))


REDUCTIONS = {
    "Average": lambda tensors: np.mean(tensors, 0, np.float64),
    "Sum": lambda tensors: np.sum(tensors, 0),
    "Min": lambda tensors: np.min(tensors, 0),
    "Max": lambda tensors: np.max(tensors, 0),
    "Product": lambda tensors: np.prod(tensors, 0),
}


def splits_of(rank, members, unit=1):
    """Some are zero, and they leave rows over."""
    return [(rank + 2 * taker) % 3 * unit for taker in range(len(members))]


def block(array, splits, position):
    start = sum(splits[:position])
    return array[start : start + splits[position]]


@contextlib.contextmanager
def process_sets():
    """Those that this rank is in: the whole job, and all but rank 1, which spans any nodes."""
    subset = bps.add_process_set([rank for rank in range(bps.size()) if rank != 1])
    try:
        yield [each for each in (bps.global_process_set, subset) if each.included()]
    finally:
        bps.remove_process_set(subset)
