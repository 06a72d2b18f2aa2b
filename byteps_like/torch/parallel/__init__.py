"""BytePS's module wrapper. For PyTorch's own, use the backend "byteps" of torch.distributed."""

from byteps_like.torch.parallel.distributed import DistributedDataParallel

__all__ = ["DistributedDataParallel"]
