"""Horovod's optimizer for PyTorch."""

from collections.abc import Iterable
from typing import Any

from byteps_like._core.compression import Compression
from byteps_like._core.operations import Op
from byteps_like._core.process_sets import ProcessSet, global_process_set
from byteps_like.horovod._basics import Average
from byteps_like.torch._ops.dialect import HOROVOD
from byteps_like.torch._ops.tensors import Tensor
from byteps_like.torch._train.optimizers import distribute

__all__ = ["DistributedOptimizer"]


def DistributedOptimizer(
    optimizer: Any,
    named_parameters: Iterable[tuple[str, Tensor]] | None = None,
    compression: Any = Compression.none,
    backward_passes_per_step: int = 1,
    op: Op = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: Any = None,
    sparse_as_dense: bool = False,
    process_set: ProcessSet = global_process_set,
    *,
    overlap_forward: bool | str = False,
    name: str | None = None,
) -> Any:
    """Returns a copy of an optimizer, state included, that applies the ranks' average."""
    return distribute(HOROVOD, **locals())
