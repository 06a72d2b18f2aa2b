"""Warns of a loss that each rank divides by a count of its own, such as of unmasked items."""

import warnings

from byteps_like._core import job as _job
from byteps_like._keras import layer_internals
from byteps_like._keras.backend import backend
from byteps_like._keras.versions import with_each_keras

_MESSAGE = (
    "A loss is a mean over a batch's unmasked items, or over its sample weights, so each rank "
    "divides by a count of its own. Where those differ, the gradients and the reported loss are "
    "not those of one process on the combined batch. To count every item alike, train with the "
    "loss's reduction='sum' and DistributedOptimizer's op=Sum, at a learning rate that suits a "
    "sum, and judge the model by a metric instead of the loss."
)

_has_warned = False


def follow_losses() -> None:
    warn = backend.untraced(_warn)

    def note() -> None:
        if not _has_warned and _job.has_peers():  # first, so that Dynamo's graph stays whole
            warn()

    with_each_keras(lambda package: layer_internals.on_own_divisor(package, note))


def _warn() -> None:
    global _has_warned
    _has_warned = True
    warnings.warn(_MESSAGE, stacklevel=1)
