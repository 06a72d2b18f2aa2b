"""BytePS's `CrossBarrier`. Scripts import this module in the place of `byteps.torch`."""

from collections.abc import Iterable
from typing import Any

import byteps_like.torch as _bps
from byteps_like._exporting import export as _export
from byteps_like.torch import *
from byteps_like.torch._ops.dialect import BYTEPS
from byteps_like.torch._ops.tensors import Tensor
from byteps_like.torch._train import optimizers as _optimizers
from byteps_like.torch._train.methods import SelfClearing
from byteps_like.torch.compression import Compression


def CrossBarrier(
    model: Any,
    optimizer: Any,
    named_parameters: Iterable[tuple[str, Tensor]] | None = None,
    compression: Any = Compression.none,
    backward_passes_per_step: int = 1,
    num_steps: int = 10**6,
) -> Any:
    """`DistributedOptimizer` with `overlap_forward`, whose `step` also clears the gradients.

    It needs neither the `model` nor `num_steps`, since any use of a weight waits for its update.
    """
    arguments = named_parameters, compression, backward_passes_per_step
    return _optimizers.distribute(
        BYTEPS, optimizer, *arguments, overlap_forward=True, synchronous=SelfClearing
    )


_export(__name__, _bps)
