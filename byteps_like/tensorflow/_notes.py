"""Remembers which variables' gradients are reduced already, so that no update reduces them again.

A note holds until the variable's next update, in the graph in which it was made.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from byteps_like.tensorflow._graphs import Tensor, current_scope, may_have_run
from byteps_like.tensorflow._variables import identity_of, is_variable

BY_TAPE = "a distributed tape"

# What any wrapper or callback was told is local, and what a tape was: the optimizer may not know.
known_local: set[object] = set()
local_to_a_tape: set[object] = set()


@dataclass
class _Note:
    by: object
    taken_in: list[Any] = field(default_factory=list)  # graphs


def note_reduced(gradients: Sequence[Tensor], sources: Sequence[Any], by: object) -> None:
    notes = current_scope().reduced
    for gradient, source in zip(gradients, sources, strict=True):
        if gradient is not None and is_variable(source):
            notes[identity_of(source)] = _Note(by)


def take_notes(variables: Sequence[Any]) -> list[object]:
    """What has reduced each variable's gradient already, or None. It is asked once an update."""
    notes = current_scope().reduced
    if not notes:
        return [None] * len(variables)
    if tf.executing_eagerly():
        return [getattr(notes.pop(identity_of(each), None), "by", None) for each in variables]
    return [_take_while_tracing(notes.get(identity_of(each))) for each in variables]


def _take_while_tracing(note: _Note | None) -> object:
    """Each branch of a conditional gets to take it."""
    if note is None or any(map(may_have_run, note.taken_in)):
        return None
    note.taken_in.append(tf.compat.v1.get_default_graph())
    return note.by
