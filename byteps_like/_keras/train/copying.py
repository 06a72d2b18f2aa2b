"""Copies a Keras optimizer from its attributes. Its config would lose whatever it leaves out.

The copy has its own variables, inner optimizers and containers. It shares with the original the
model's variables, its schedule, and any other object that holds none of the optimizer's state.
"""

import contextlib
import copy
import functools
import gc
import types
from collections.abc import Mapping
from typing import Any

from byteps_like._keras import keras3, optimizer_internals
from byteps_like._keras.backend import backend
from byteps_like._keras.variables import is_variable, value_of
from byteps_like._keras.versions import is_layer, is_optimizer, is_schedule

_CONTAINERS = Mapping, list, tuple, set
_FUNCTIONS = types.FunctionType, types.MethodType, functools.partial, *backend.traced_functions
_OPAQUE = type, types.ModuleType, *backend.opaque, *_FUNCTIONS
# How far into an object's own objects its variables are looked for.
_DEEPEST = 2


def copy_of(optimizer: Any) -> Any:
    """A new optimizer of the stock class, with this one's settings and state."""
    with backend.outside_graphs(), optimizer_internals.without_tracking():
        return _Copying().run(optimizer)


class _Copying:
    """Copies an optimizer. It fills in deepcopy's memo, and leaves it containers and helpers."""

    def __init__(self) -> None:
        self._memo: dict[int, Any] = {}
        self._owned: dict[int, Any] = {}  # the originals of all that is copied
        self._optimizers: list[Any] = []
        self._functions: list[Any] = []

    def run(self, optimizer: Any) -> Any:
        self._visit(optimizer)
        for function in self._functions:
            self._rebound(function)
        for each in reversed(self._optimizers):  # a list that is filled looks at its members
            state = {name: self._copied(value) for name, value in vars(each).items()}
            vars(self._memo[id(each)]).update(state)
            optimizer_internals.mend_copy(self._memo[id(each)])
        return self._memo[id(optimizer)]

    def _copied(self, value: Any) -> Any:
        return copy.deepcopy(value, self._memo)

    def _share(self, value: Any) -> None:
        self._memo[id(value)] = value

    def _visit(self, value: Any) -> None:
        if id(value) in self._memo or id(value) in self._owned:
            return
        if isinstance(value, _FUNCTIONS):
            self._functions.append(value)
        elif is_optimizer(value):
            self._visit_optimizer(value)
        elif is_variable(value):
            # A graph's variables have no value to copy.
            if value.trainable or not backend.is_eager():
                self._share(value)
            else:
                self._owned[id(value)], self._memo[id(value)] = value, _copy_of_variable(value)
        elif isinstance(value, _CONTAINERS) or _holds_state(value, _DEEPEST, set()):
            self._owned[id(value)] = value
            for part in gc.get_referents(value):
                self._visit(part)
        else:
            self._share(value)

    def _visit_optimizer(self, optimizer: Any) -> None:
        self._owned[id(optimizer)] = optimizer
        self._memo[id(optimizer)] = object.__new__(optimizer.__class__)
        self._optimizers.append(optimizer)
        shared = optimizer_internals.trained_by(optimizer)
        rate = optimizer_internals.rate_of(optimizer)
        if callable(rate) and not isinstance(rate, _FUNCTIONS):
            shared.append(rate)
        if isinstance(optimizer, keras3.MultiOptimizer):
            # It has no rate of its own, so programs set those of the optimizers that they gave it.
            shared += filter(is_variable, map(optimizer_internals.rate_of, optimizer.optimizers))
        for value in shared:
            self._share(value)
        for value in vars(optimizer).values():
            self._visit(value)

    def _rebound(self, value: Any) -> Any:
        """Rebinds to the copy a function that refers to the original, such as a bound method."""
        if id(value) in self._owned:
            return self._copied(value)
        if not isinstance(value, _FUNCTIONS):
            return value
        if id(value) not in self._memo:
            self._share(value)  # it may refer to itself
            parts = _parts_of_function(value)
            new = list(map(self._rebound, parts))
            if any(each is not old for each, old in zip(new, parts, strict=True)):
                self._memo[id(value)] = _function_from(value, new)
        return self._memo[id(value)]


def _holds_state(value: Any, depth: int, seen: set[int]) -> bool:
    if is_variable(value):
        return not value.trainable
    if is_optimizer(value):
        return True
    if id(value) in seen or isinstance(value, _OPAQUE) or is_layer(value) or is_schedule(value):
        return False
    seen.add(id(value))
    depth -= not isinstance(value, _CONTAINERS)
    return depth >= 0 and any(_holds_state(part, depth, seen) for part in gc.get_referents(value))


def _copy_of_variable(variable: Any) -> Any:
    if isinstance(variable, backend.plain_variables):
        return copy.deepcopy(variable)
    # Made anew, so that it belongs to the current strategy.
    options = {"trainable": False, "aggregation": variable.aggregation, "name": variable.name}
    result = keras3.Variable(value_of(variable), dtype=variable.dtype, **options)
    optimizer_internals.set_path(result, variable.path)
    return result


def _parts_of_function(function: Any) -> list[Any]:
    if isinstance(function, types.MethodType):
        return [function.__self__]
    if isinstance(function, functools.partial):
        return [function.func, *function.args, *function.keywords.values()]
    if not isinstance(function, types.FunctionType):
        return [function.python_function]
    with contextlib.suppress(ValueError):  # a cell that is still empty
        return [cell.cell_contents for cell in function.__closure__ or ()]
    return []


def _function_from(old: Any, parts: list[Any]) -> Any:
    if isinstance(old, types.MethodType):
        return types.MethodType(old.__func__, parts[0])
    if isinstance(old, functools.partial):
        positional = 1 + len(old.args)
        keywords = dict(zip(old.keywords, parts[positional:], strict=True))
        return functools.partial(parts[0], *parts[1:positional], **keywords)
    if not isinstance(old, types.FunctionType):
        return backend.with_python_function(old, parts[0])
    # The other cells stay shared, since the program may yet change what is in them.
    cells = tuple(
        cell if cell.cell_contents is part else types.CellType(part)
        for cell, part in zip(old.__closure__ or (), parts, strict=True)
    )
    new = types.FunctionType(old.__code__, old.__globals__, old.__name__, old.__defaults__, cells)
    new.__kwdefaults__ = old.__kwdefaults__
    return new
