"""The optimizer, the broadcasts and the layer, with BytePS's argument order."""

from collections.abc import Iterable
from typing import Any

from byteps_like._core.compression import Compression
from byteps_like._core.operations import Average, Op
from byteps_like._core.process_sets import ProcessSet, global_process_set
from byteps_like.torch._ops.dialect import BYTEPS
from byteps_like.torch._ops.tensors import Tensor
from byteps_like.torch._train import optimizers
from byteps_like.torch._train.batch_norm import SynchronizedBatchNorm


def DistributedOptimizer(
    optimizer: Any,
    named_parameters: Iterable[tuple[str, Tensor]] | None = None,
    compression: Any = Compression.none,
    backward_passes_per_step: int = 1,
    *,
    op: Op = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: Any = None,
    sparse_as_dense: bool = False,
    process_set: ProcessSet = global_process_set,
    overlap_forward: bool | str = False,
    name: str | None = None,
) -> Any:
    """Returns a copy of an optimizer, state included, that applies the ranks' average.

    The gradients are averaged when `backward` returns. With `overlap_forward`, their exchange goes
    on during the next forward pass instead. `name` identifies the weights in asynchronous mode.
    """
    wrapped = optimizers.distribute(BYTEPS, **locals())
    optimizers.give_zero_gradients(wrapped)
    return wrapped


def broadcast_parameters(
    params: Any,
    root_rank: int,
    prefix: str = "Parameter.",
    *,
    process_set: ProcessSet = global_process_set,
) -> None:
    """Overwrites a state_dict, or any iterable of tensors or of named ones, with the root's."""
    optimizers.broadcast_parameters(BYTEPS, params, root_rank, prefix, process_set)


def broadcast_optimizer_state(
    optimizer: Any,
    root_rank: int,
    prefix: str = "Parameter.",
    *,
    process_set: ProcessSet = global_process_set,
) -> None:
    """Gives every rank the root's state and options. Only the root need have any state."""
    optimizers.broadcast_optimizer_state(BYTEPS, optimizer, root_rank, process_set)


class SyncBatchNorm(SynchronizedBatchNorm):
    """Batch normalization over all ranks' samples, on any device. Batches may differ in size."""

    _dialect = BYTEPS
