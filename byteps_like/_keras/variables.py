"""Treats Keras's variables and the framework's own alike."""

import itertools
import weakref
from collections.abc import Iterable
from typing import Any, cast

from byteps_like._keras import keras3
from byteps_like._keras.backend import backend
from byteps_like._keras.optimizer_internals import core_of
from byteps_like._training.notes import Notes
from byteps_like.errors import UsageError

_NOTES = "_byteps_like_notes"


def is_variable(value: Any) -> bool:
    return isinstance(value, (keras3.Variable, *backend.plain_variables))


def backing(variable: Any) -> Any:
    return backend.backing(variable)


def notes_of(variable: Any) -> Notes:
    """The variable's notes. They are kept on it, so they go with it and no graphs share them."""
    inner = backing(variable)
    if (notes := vars(inner).get(_NOTES)) is None:
        core = core_of(inner)
        notes = vars(core).get(_NOTES) or Notes(weakref.ref(core), label_of(variable))
        vars(inner)[_NOTES] = vars(core)[_NOTES] = notes
    return cast(Notes, notes)


def identity_of(source: Any) -> object:
    """A key that is the same for a variable and for whatever wraps it."""
    return notes_of(source) if is_variable(source) else id(source)


def is_local(variable: Any) -> bool:
    """Whether any wrapper or callback was told that it is a rank's own."""
    return is_variable(variable) and notes_of(variable).is_local


def is_overwritten(variable: Any) -> bool:
    """Whether Keras assigns the variable its "gradient", as for the scales of float8 training."""
    return bool(getattr(variable, "overwrite_with_gradient", False))


def label_of(source: Any) -> str:
    """The name of a variable or tensor in messages; empty for an eager tensor."""
    return str(getattr(source, "path", None) or getattr(source, "name", None) or "")


def value_of(variable: Any) -> Any:
    return backend.value_of(variable)


def array_of(variable: Any) -> Any:
    return backend.as_array(backend.value_of(variable))


def assign(variable: Any, value: Any) -> Any:
    return backend.assign(variable, value)


def as_variables(given: Any, argument: str) -> list[Any]:
    """Makes a list of None, of one variable, or of an iterable of variables."""
    if given is None:
        return []
    listed = [given] if is_variable(given) or not isinstance(given, Iterable) else list(given)
    if not all(map(is_variable, listed)):
        raise UsageError(f"{argument} must be a variable or a list of variables, not {given!r}")
    return listed


def weights_of_layers(layers: Any) -> list[Any]:
    """The trainable weights that one layer, or an iterable of them, has now."""
    if layers is None:
        return []
    single = hasattr(layers, "trainable_weights") or not isinstance(layers, Iterable)
    listed = [layers] if single else list(layers)
    if not all(hasattr(layer, "trainable_weights") for layer in listed):
        raise UsageError(f"local_layers must be a layer or a list of layers, not {layers!r}")
    return [weight for layer in listed for weight in layer.trainable_weights]


class Serials:
    """Numbers variables from 1, as they are first asked about."""

    def __init__(self, purpose: str) -> None:
        self._purpose, self._next = purpose, itertools.count(1)

    def of(self, variable: Any) -> int:
        serials = notes_of(variable).serials
        if self._purpose not in serials:
            serials[self._purpose] = next(self._next)
        return serials[self._purpose]

    def has(self, variable: Any) -> bool:
        return self._purpose in notes_of(variable).serials
