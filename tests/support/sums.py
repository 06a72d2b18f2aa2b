"""A seeded property test: random tensors, submitted in another order on each rank."""

import functools
import hashlib
import os

import ml_dtypes
import numpy as np

import byteps_like as bps

FLOATS = [np.float16, ml_dtypes.bfloat16, np.float32, np.float64]
INTEGERS = [np.dtype(f"{kind}{size}").type for kind in "iu" for size in (1, 2, 4, 8)]


def random_shape(random, most):
    shape = [int(extent) for extent in random.integers(0, 6, random.integers(0, 4))]
    if random.random() < 0.8:
        shape.append(max(1, int(most ** random.random()) // max(1, int(np.prod(shape)))))
    return tuple(shape)


def values(seed, rank, shape, dtype):
    random = np.random.default_rng([*seed, rank])
    if dtype in INTEGERS:
        return random.integers(
            np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True
        )
    real, imaginary = random.standard_normal((2, *shape))
    return np.asarray(real + 1j * imaginary if dtype is np.complex64 else real).astype(dtype)


def reference(inputs, op, nodes):
    """Adds in rank order, first within each node, as the engine promises to."""
    dtype = inputs[0].dtype
    if dtype.kind == "c":  # NumPy divides complex numbers by multiplying
        parts = [each.reshape(-1).view(np.float32) for each in inputs]
        return reference(parts, op, nodes).view(dtype).reshape(inputs[0].shape)
    wide = np.dtype(np.float32) if dtype.type in FLOATS[:2] else dtype

    def add(arrays, divisor):
        total = functools.reduce(np.add, [each.astype(wide) for each in arrays])
        return np.asarray(total if divisor == 1 else total / wide.type(divisor)).astype(dtype)

    divisor = len(inputs) if op == bps.Average else 1
    early = len(nodes[0]) if op == bps.Average and dtype == np.float16 else 1
    return add([add([inputs[rank] for rank in node], early) for node in nodes], divisor / early)


def check_random_sums(seed, most_elements, count=60):
    """Runs on a worker, and returns a digest of all results."""
    ranks = np.arange(bps.size())
    has_servers = os.environ["DMLC_NUM_SERVER"] != "0"
    flat = bps.local_size() == bps.size() and not has_servers
    nodes = ranks.reshape(-1, 1 if flat else bps.local_size())

    random = np.random.default_rng(seed)
    cases = []
    for index in range(count):
        dtype = (FLOATS * 2 + INTEGERS + [np.complex64])[index % 17]
        op = bps.Sum if dtype in INTEGERS or random.random() < 0.5 else bps.Average
        cases.append(((seed, index), random_shape(random, most_elements), dtype, op))

    handles = {}
    for index in np.random.default_rng([seed, bps.rank(), 0]).permutation(count):
        key, shape, dtype, op = cases[index]
        own = values(key, bps.rank(), shape, dtype)
        out = np.empty_like(own) if (index + bps.rank()) % 3 == 0 else None
        handles[index] = bps.push_pull_async(own, f"case {index}", op, out)

    digest = hashlib.sha256()
    for index, (key, shape, dtype, op) in enumerate(cases):
        expected = reference([values(key, rank, shape, dtype) for rank in ranks], op, nodes)
        result = handles[index].wait()
        assert (result.shape, result.dtype) == (shape, dtype), cases[index]
        assert result.tobytes() == expected.tobytes(), cases[index]
        digest.update(result.tobytes())
    return digest.hexdigest()
