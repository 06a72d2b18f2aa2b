"""A NumPy model of how a job's nodes and shards compress."""

import numpy as np

import byteps_like as bps
from byteps_like._core import job as _job

PARTITION = 65_536
SIZE = 2 * PARTITION + 1001


def signs(values):
    return np.where(values < 0, -1, 1) * np.abs(values).mean()


def largest(share):
    def keep(values):
        places = np.argsort(-np.abs(values), kind="stable")[: int(share * len(values))]
        return np.where(np.isin(np.arange(len(values)), places), values, 0)

    return keep


class Stage:
    """A node, or the shards."""

    def __init__(self, compress, feedback=True, momentum=0):
        self.compress, self.feedback, self.momentum = compress, feedback, momentum
        self.error = self.velocity = 0

    def __call__(self, values):
        self.velocity = self.momentum * self.velocity + values
        values = values + self.momentum * self.velocity + self.error
        parts = np.split(values, range(PARTITION, len(values), PARTITION))
        sent = np.concatenate(list(map(self.compress, parts)))
        self.error = values - sent if self.feedback else 0
        return sent


def model_of_job(compress, feedback=True, momentum=0):
    """A function from all ranks' tensors to their compressed average."""
    nodes = _job.current().member.plan.nodes
    stages, shards = [Stage(compress, feedback, momentum) for _ in nodes], Stage(compress, feedback)
    return lambda given: shards(
        sum(s(given[node].sum(0) / len(given)) for s, node in zip(stages, nodes, strict=True))
    )


def tensors(step, size=SIZE):
    return np.random.default_rng(step).normal(size=(bps.size(), size)).astype(np.float32)


def assert_nearly_all_close(result, expected):
    """Rounding may tip a value that lies at a threshold."""
    assert np.mean(np.abs(result - expected) > 1e-4) < 1e-4
