"""Tells the comparison of weights about the steps of every optimizer, wrapped or not."""

import functools
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import xxhash
from torch.optim.optimizer import register_optimizer_step_pre_hook

from byteps_like._core import job as _job
from byteps_like._core.process_sets import ProcessSet
from byteps_like._training import weight_check
from byteps_like._training.notes import Notes
from byteps_like.torch._ops.tensors import Tensor, dense, flat
from byteps_like.torch._ops.torch_internals import untraced
from byteps_like.torch._train.backend import notes_of
from byteps_like.torch._train.broadcasts import broadcast_memory

_REMEDY = (
    "Broadcast the initial state, with broadcast_parameters and broadcast_optimizer_state, and "
    "make every update through DistributedOptimizer or DistributedDataParallel. If the weights are "
    "meant to differ, set BYTEPS_CHECK_WEIGHTS=off"
)

# By optimizer: what its list was made from, and the notes of its watched parameters.
_listed = weakref.WeakKeyDictionary[Any, tuple[object, list[Notes]]]()
_changes = 0


@functools.cache
def follow_optimizers() -> None:
    register_optimizer_step_pre_hook(_on_step)


def watch(named: Mapping[str, Tensor], among: ProcessSet | None) -> None:
    """Records that a wrapper keeps them equal `among` these ranks; None if they differ."""
    global _changes
    follow_optimizers()
    _changes += 1
    for name, parameter in named.items():
        notes_of(parameter).label = name
    weight_check.share(list(map(notes_of, named.values())), among)


@untraced
def _on_step(optimizer: Any, *_: object) -> None:
    if (job := _job.running) is None or not job.comparison.is_on:
        return
    groups = optimizer.param_groups
    source = job.broadcasts, _changes, [len(group["params"]) for group in groups]
    if optimizer not in _listed or _listed[optimizer][0] != source:
        found = (_watched(each) for group in groups for each in group["params"])
        _listed[optimizer] = source, [notes for notes in found if notes is not None]
    if listed := _listed[optimizer][1]:
        weight_check.count_update(listed, _digests, _REMEDY)


def _watched(parameter: Tensor) -> Notes | None:
    notes = notes_of(parameter)
    if not notes.is_watched and type(parameter) in (Tensor, torch.nn.Parameter):
        places = (
            {} if parameter.is_sparse else broadcast_memory.get(parameter.untyped_storage(), {})
        )
        if places and parameter.storage_offset() in places:
            notes.label, among = places[parameter.storage_offset()]
            weight_check.share([notes], among)
    return notes if notes.is_watched else None


def _digests(listed: Sequence[Notes]) -> list[str]:
    values = (flat(dense(notes.variable())).cpu().view(torch.uint8) for notes in listed)
    return [xxhash.xxh3_64_hexdigest(np.from_dlpack(each).data) for each in values]
