"""Checks the arguments of DistributedOptimizer, and chooses its method."""

import collections
import functools
from collections.abc import Iterable
from typing import Any

import torch

from byteps_like._arguments import whole_number
from byteps_like._core import job as _job
from byteps_like._core.operations import ADASUM, AVERAGE, SUM, Op, check_adasum, code_of
from byteps_like._core.process_sets import ProcessSet, global_process_set, id_of
from byteps_like._training.groups import Groups
from byteps_like.errors import UsageError
from byteps_like.torch._ops.dialect import Dialect
from byteps_like.torch._ops.tensors import Tensor
from byteps_like.torch._train import broadcasts, trackers, weight_check, weight_methods, wrapper
from byteps_like.torch._train.methods import Synchronous
from byteps_like.torch._train.reducer import Options


def distribute(
    dialect: Dialect,
    optimizer: Any,
    named_parameters: Iterable[tuple[str, Tensor]] | None,
    compression: Any,
    backward_passes_per_step: int,
    op: Op = AVERAGE,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: Any = None,
    sparse_as_dense: bool = False,
    process_set: ProcessSet = global_process_set,
    overlap_forward: bool | str = False,
    name: str | None = None,
    synchronous: type[Synchronous] = Synchronous,
) -> Any:
    names = names_of(optimizer, named_parameters)
    passes = whole_number("backward_passes_per_step", backward_passes_per_step, 1)
    code, factor = code_of(op), float(gradient_predivide_factor)
    if code not in (AVERAGE, SUM, ADASUM):
        raise UsageError("an optimizer's op must be Average, Sum or Adasum")
    if factor != 1 and code != AVERAGE:
        raise UsageError("gradient_predivide_factor needs op=Average")
    if not 0 < factor < float("inf"):
        raise UsageError(f"gradient_predivide_factor must be positive, not {factor}")
    if overlap_forward not in (False, True, "trusted"):
        raise UsageError(f'overlap_forward must be a bool or "trusted", not {overlap_forward!r}')
    if not hasattr(compression, "compress"):
        raise TypeError(f"compression must be one of Compression's choices, not {compression!r}")
    _check_groups(groups, num_groups)
    subset = process_set if id_of(process_set) else None
    options = Options(dialect, code, compression, factor, sparse_as_dense, subset)

    _job.current()
    if overlap_forward and (code == ADASUM or _job.is_asynchronous()):
        raise UsageError("overlap_forward works neither with Adasum nor in asynchronous mode")
    method: wrapper.MakeMethod
    if _job.is_asynchronous():
        method = functools.partial(weight_methods.Asynchronous, options=options, name=name or "")
    elif code == ADASUM:
        check_adasum(id_of(process_set), _job.size())
        method = functools.partial(weight_methods.Adasum, options=options)
    else:
        method = functools.partial(
            synchronous, options=options, passes=passes, overlaps=overlap_forward
        )
    return wrapper.wrap(optimizer, names, method)


def names_of(optimizer: Any, named_parameters: Any) -> dict[Tensor, str]:
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"give a torch.optim.Optimizer, not {type(optimizer).__name__}")
    if named_parameters is None:
        return dict(getattr(optimizer, "_parameter_names", {}))
    pairs = list(named_parameters)
    if not all(isinstance(each, tuple) and len(each) == 2 for each in pairs):
        raise UsageError(
            "named_parameters should be a sequence of tuples (name, parameter), usually produced "
            "by model.named_parameters()"
        )
    counts = collections.Counter(name for name, _ in pairs)
    if repeated := [str(name) for name, count in counts.items() if count > 1]:
        raise UsageError(
            f"Parameter names in named_parameters must be unique. Found duplicates: "
            f"{', '.join(repeated)}. Put a prefix before each model's names"
        )
    names = {parameter: str(name) for name, parameter in reversed(pairs)}
    held = [each for group in optimizer.param_groups for each in group["params"]]
    if unnamed := sum(each not in names for each in held):
        raise UsageError(
            f"named_parameters was specified, but {unnamed} of the optimizer's parameters were not "
            "named. Name them all, or leave the argument out"
        )
    return {each: names[each] for each in held} | names


def broadcast_parameters(
    dialect: Dialect, params: Any, root_rank: int, prefix: str, process_set: ProcessSet
) -> None:
    named = broadcasts.overwrite(dialect, prefix.rstrip("."), params, root_rank, process_set)
    broadcasts.note_broadcast(named, process_set)
    weight_check.follow_optimizers()


def broadcast_optimizer_state(
    dialect: Dialect, optimizer: Any, root_rank: int, process_set: ProcessSet
) -> None:
    if isinstance(optimizer, torch.optim.LBFGS):
        raise UsageError("cannot broadcast torch.optim.LBFGS state; load it on every rank")
    broadcasts.copy_state(dialect, "optimizer", optimizer, root_rank, process_set)
    if not optimizer.state:
        give_zero_gradients(optimizer)


def give_zero_gradients(optimizer: Any) -> None:
    method = wrapper.method_of(optimizer)
    if isinstance(method, Synchronous) and method.options.communicates():
        for parameter in method.reduced_parameters().values():
            trackers.give_placeholder(parameter)


def _check_groups(groups: Any, num_groups: int) -> None:
    """Groups would only hold a gradient back, since the engine packs small ones by itself."""
    Groups(groups, num_groups, id)
    listed = (
        [each for group in groups for each in group] if isinstance(groups, list | tuple) else []
    )
    if not all(isinstance(each, Tensor) for each in listed):
        raise UsageError("groups must be lists of parameters")
    if len(set(listed)) < len(listed):
        raise UsageError("a parameter can appear only once in groups")
