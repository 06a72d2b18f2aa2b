"""Finds the end of a backward pass, and finishes the exchanges of its gradients there."""

import functools
import itertools
from collections.abc import Iterable
from typing import Protocol

from byteps_like.torch._ops.torch_internals import (
    after_backward,
    backward_id,
    running_node,
    untraced,
)

serials = itertools.count()


class Listener(Protocol):
    serial: int  # from `serials`; the ranks serve their listeners in its order

    def begin_round_if_due(self) -> bool: ...

    def send_missing(self) -> None: ...

    def end_backward(self) -> None: ...


_reached: dict[int, set[Listener]] = {}  # by pass


def call_at_end(listener: Listener) -> None:
    if (number := backward_id()) not in _reached:
        _reached[number] = set()
        after_backward(functools.partial(_end, number))
    _reached[number].add(listener)


@untraced
def _end(number: int) -> None:
    listeners = sorted(_reached.pop(number), key=lambda each: each.serial)
    if (outer := running_node()) is not None:
        _hand_to_outer_pass(listeners, outer.next_functions)
        return
    # Each phase waits for the other ranks' earlier phase, in whichever order they began theirs.
    due = [each for each in listeners if each.begin_round_if_due()]
    errors = []
    for phase in ("send_missing", "end_backward"):
        for each in due:
            try:
                getattr(each, phase)()
            except Exception as error:
                errors.append(error)
    if errors:
        raise errors[0]


def _hand_to_outer_pass(listeners: list[Listener], following: Iterable[tuple[object, int]]) -> None:
    """A reentrant checkpoint runs a pass within a pass. Only the outermost one's end counts."""

    def resume(_: object) -> None:
        for hook in hooks:
            hook.remove()
        for listener in listeners:
            call_at_end(listener)

    nodes = (node for node, _ in following if node is not None)
    hooks = [node.register_prehook(resume) for node in nodes]  # type: ignore[attr-defined]
