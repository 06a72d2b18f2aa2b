"""The functions that Horovod builds on its collectives."""

from typing import Any

from byteps_like._core.process_sets import ProcessSet, global_process_set
from byteps_like.horovod.torch.mpi_ops import allgather_object, broadcast_object
from byteps_like.torch._ops.dialect import HOROVOD
from byteps_like.torch._train import optimizers

__all__ = [
    "allgather_object",
    "broadcast_object",
    "broadcast_optimizer_state",
    "broadcast_parameters",
]


def broadcast_parameters(
    params: Any, root_rank: int, process_set: ProcessSet = global_process_set
) -> None:
    """Overwrites a state_dict, or any iterable of tensors or of named ones, with the root's."""
    optimizers.broadcast_parameters(HOROVOD, params, root_rank, "Parameter", process_set)


def broadcast_optimizer_state(
    optimizer: Any, root_rank: int, model: Any = None, process_set: ProcessSet = global_process_set
) -> None:
    """Gives every rank the root's state and options. It needs no `model`."""
    optimizers.broadcast_optimizer_state(HOROVOD, optimizer, root_rank, process_set)
