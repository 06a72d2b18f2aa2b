"""Batch normalisation over all ranks, with Horovod's errors."""

from byteps_like.tensorflow import _batch_norm
from byteps_like.tensorflow._dialect import HOROVOD

__all__ = ["SyncBatchNormalization"]

SyncBatchNormalization = _batch_norm.layer_class(HOROVOD)
