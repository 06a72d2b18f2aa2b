"""The means by which this package reaches into Keras, and Keras's global state.

This file and those that end in `_internals.py` have all that touches the private names of Keras.
Checked on Keras 2.15, 3.8 and 3.16, and on tf_keras 2.18 and 2.22. For Keras 3.9 to 3.15 the source
was compared.
"""

import contextlib
import functools
import importlib
import inspect
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from byteps_like._keras import keras3
from byteps_like._keras.backend import backend
from byteps_like._supported import numbers

_Function = Callable[..., Any]


def is_before(*version: int) -> bool:
    return keras3.IS_INSTALLED and numbers(keras3.VERSION) < version


@functools.cache
def private_module(name: str) -> Any:
    """A private module of Keras 3."""
    return importlib.import_module(f"keras.src.{name}")


def overrides(name: str) -> _Function:
    """Makes a mixin's method override `name`. It gets the inherited method after `self`."""

    class Override:
        def __init__(self, method: _Function) -> None:
            self._method = method

        def __set_name__(self, mixin: type, own_name: str) -> None:
            def hook(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
                stock = getattr(super(mixin, owner), name, None)
                return self._method(owner, stock, *args, **kwargs)

            delattr(mixin, own_name)
            setattr(mixin, name, backend.untraced(hook))

    return Override


def replaces(kind: Any, name: str) -> Callable[[_Function], None]:
    """Puts a function in place of a class's method. It gets that method as its first argument."""
    stock = getattr(kind, name)

    def install(function: _Function) -> None:
        def call(*args: Any, **kwargs: Any) -> Any:
            return function(stock, *args, **kwargs)

        if name == "__init__":  # Keras reads the arguments of a layer from its signature
            vars(call)["__signature__"] = inspect.signature(stock)
        setattr(kind, name, functools.wraps(stock)(call))

    return install


def global_seed_state(makes: bool) -> Any:
    """What `keras.random` draws from when it is given no seed; None until its first such draw."""
    seeds = private_module("random.seed_generator")
    if makes or private_module("backend.common.global_state").get_global_attribute(
        "global_seed_generator"
    ):
        return seeds.global_seed_generator().state
    return None


def stateless_values() -> dict[int, Any] | None:
    """In a `StatelessScope`, the variables' values by their ids. A change to it takes effect."""
    scope = private_module("backend.common.stateless_scope").get_stateless_scope()
    return None if scope is None else scope.state_mapping


@contextlib.contextmanager
def outside_stateless_scopes() -> Iterator[None]:
    state = private_module("backend.common.global_state")
    scope = state.get_global_attribute("stateless_scope")
    state.set_global_attribute("stateless_scope", None)
    try:
        yield
    finally:
        state.set_global_attribute("stateless_scope", scope)


def is_learning_shapes() -> bool:
    return bool(private_module("backend.common.symbolic_scope").in_symbolic_scope())


def locals_of(method: str, model: Any = None) -> dict[str, Any]:
    """The local variables of Keras's innermost call of that method; empty if there is none."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        is_keras = str(frame.f_globals.get("__name__")).startswith(("keras.", "tf_keras."))
        is_the_method = is_keras and frame.f_code.co_name == method
        if is_the_method and (model is None or frame.f_locals.get("self") is model):
            return dict(frame.f_locals)
    return {}


@contextlib.contextmanager
def with_attributes(owner: Any, **values: Any) -> Iterator[None]:
    state = vars(owner)
    earlier = {name: state[name] for name in values if name in state}
    state.update(values)
    try:
        yield
    finally:
        for name in values:
            del state[name]
        state.update(earlier)
