"""Horovod's synchronized batch normalization for PyTorch."""

from byteps_like.torch._ops.dialect import HOROVOD
from byteps_like.torch._train.batch_norm import SynchronizedBatchNorm

__all__ = ["SyncBatchNorm"]


class SyncBatchNorm(SynchronizedBatchNorm):
    """Batch normalization over all ranks' samples, on any device. Batches may differ in size."""

    _dialect = HOROVOD
