"""Gives every rank the root's parameters, or its optimizer's state."""

import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from byteps_like._core import job as _job, objects
from byteps_like._core.arrays import declining
from byteps_like._core.process_sets import ProcessSet, engine_root, global_process_set, id_of
from byteps_like._native import Collective, Request
from byteps_like.errors import UsageError
from byteps_like.torch._ops import exchange, plans
from byteps_like.torch._ops.dialect import Dialect
from byteps_like.torch._ops.tensors import Tensor, map_tensors
from byteps_like.torch._ops.waiting import wait

# By storage and offset: the name of what was broadcast there, and among whom. A state_dict has the
# parameters' memory, but not the parameters.
broadcast_memory = weakref.WeakKeyDictionary[Any, dict[int, tuple[str, ProcessSet]]]()


@dataclass(frozen=True)
class _Outline:
    """Stands for a tensor in the structure of the root's state."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]  # fused optimizers need their state laid out like the parameter
    dtype: torch.dtype
    is_on_cpu: bool


def overwrite(
    dialect: Dialect,
    name: str,
    tensors: Mapping[Any, Tensor] | Iterable[Any],
    root_rank: int,
    process_set: ProcessSet = global_process_set,
) -> dict[str, Tensor]:
    """Broadcasts in place, with all tensors in flight together. Returns them by their names."""
    dialect.expect_job()
    with dialect.errors():
        with declining(name, process_set):
            named = _named(tensors)
            root, number = engine_root(root_rank, process_set), id_of(process_set)
            request = Request(Collective.BROADCAST, root=root, process_set=number)
            members = [plans.copy(request, each, in_place=True) for each in named.values()]
            handle = exchange.begin_all(name, request, members, list(named), blocking=True)
        wait(handle)
    return named


def note_broadcast(named: Mapping[str, Tensor], process_set: ProcessSet) -> None:
    _job.current().broadcasts += 1
    for name, tensor in named.items():
        places = broadcast_memory.setdefault(tensor.untyped_storage(), {})
        places[tensor.storage_offset()] = name, process_set


def copy_state(
    dialect: Dialect,
    name: str,
    optimizer: Any,
    root_rank: int,
    process_set: ProcessSet = global_process_set,
) -> None:
    """The root says what its state consists of, so the other ranks need not have made any."""
    dialect.expect_job()
    is_root = _job.current().index == root_rank
    tensors: list[Tensor] = []

    def outline(tensor: Tensor) -> Any:
        if tensor.layout is not torch.strided:
            return tensor.cpu()
        tensors.append(tensor.detach().cpu())
        strides = torch.empty_like(tensor, device="meta").stride()
        return _Outline(tuple(tensor.shape), strides, tensor.dtype, tensor.is_cpu)

    def make(each: _Outline) -> None:
        empty = torch.empty_strided(each.shape, each.strides, dtype=each.dtype, device="cpu")
        tensors.append(empty)

    groups = [[list(each.shape) for each in group["params"]] for group in optimizer.param_groups]
    own = (groups, map_tensors(outline, optimizer.state_dict())) if is_root else None
    with dialect.errors():
        roots_groups, state = objects.broadcast_object(
            own, root_rank, name, process_set=process_set
        )
    if not is_root:
        map_tensors(make, state, _Outline)
    if groups != roots_groups:
        with declining(name, process_set):  # which fails the broadcast on every rank
            raise UsageError(
                f"this rank's optimizer has other parameters than rank {root_rank}'s; "
                "build it alike"
            )
    overwrite(dialect, name, tensors, root_rank, process_set)
    received, device = iter(tensors), optimizer.param_groups[0]["params"][0].device

    def fill(each: _Outline) -> Tensor:
        return next(received) if each.is_on_cpu else next(received).to(device)

    # The root loads it too, since loading may cast the state.
    optimizer.load_state_dict(map_tensors(fill, state, _Outline))


def _named(given: Any) -> dict[str, Tensor]:
    if isinstance(given, Mapping):
        pairs = sorted(given.items(), key=lambda pair: str(pair[0]))
    elif isinstance(given, Iterable) and not isinstance(given, Tensor | str | torch.nn.Module):
        pairs = [each if isinstance(each, tuple) else (n, each) for n, each in enumerate(given)]
    else:
        raise UsageError(
            "give a state_dict, or an iterable of tensors or of (name, tensor) pairs, not a "
            f"{type(given).__name__}"
        )
    named: dict[str, Tensor] = {}
    for place, (name, tensor) in enumerate(pairs):
        if not isinstance(tensor, Tensor):
            raise UsageError(
                f"{name!r} is a {type(tensor).__name__}, which cannot be overwritten in place; "
                "leave it out, and send it with broadcast_object"
            )
        named[f"{name} ({place})" if str(name) in named else str(name)] = tensor
    return named
