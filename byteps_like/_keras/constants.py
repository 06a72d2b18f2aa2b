"""What layers compute with, apart from their variables.

Some constants are derived from weights, such as `Normalization`'s mean. Others are all that a layer
has, such as a vocabulary in Keras 3; here those are its settings.
"""

import gc
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from byteps_like._keras import layer_internals
from byteps_like._keras.backend import backend
from byteps_like._keras.variables import is_local, is_variable, notes_of
from byteps_like._keras.versions import is_stock, packages, tensorflow

Settings = dict[str, Any]

_ATTRIBUTES = {
    "Discretization": ("bin_boundaries",),
    "Normalization": ("input_mean", "input_variance", "mean", "variance"),
}


def settings_of(layer: Any) -> Settings:
    """The layer's settings as NumPy values; empty for most layers."""
    state, settings = vars(layer), Settings()
    if _is_stock_lookup(layer):
        if layer.lookup_table.size() > 0:
            settings = {"tokens": layer_internals.tokens_of(layer)}
            if "idf_weights_const" in state:
                settings["idf_weights"] = np.asarray(layer.idf_weights_const)
    elif not is_stock(layer.save_own_variables):
        if not any(map(is_local, layer_internals.own_weights(layer))):
            layer.save_own_variables(settings)
    elif not layer_internals.own_weights(layer):
        names = (name for kind in stock_kinds(layer) for name in _ATTRIBUTES.get(kind, ()))
        settings = {name: state[name] for name in names if state.get(name) is not None}
    return {name: _as_array(value) for name, value in settings.items()}


def adopt(layer: Any, settings: Settings) -> bool:
    """Takes another rank's settings. Returns whether they differed."""
    if are_equal(settings_of(layer), settings):
        return False
    if _is_stock_lookup(layer):
        layer_internals.set_tokens(layer, settings["tokens"])
        if "idf_weights" in settings:
            tf = tensorflow()
            layer.idf_weights_const = tf.constant(settings["idf_weights"])
            if not layer.weights:  # tf_keras has it among them
                layer.idf_weights = tf.Variable(layer.idf_weights_const, trainable=False)
        if layer.input_vocabulary is not None:  # it is what the config has
            layer.input_vocabulary = layer.get_vocabulary()
            layer.input_idf_weights = settings.get("idf_weights")
    elif not is_stock(layer.save_own_variables):
        if not any(map(is_local, layer_internals.own_weights(layer))):
            layer.load_own_variables(settings)
    else:
        for name, value in settings.items():
            is_tensor = name in ("mean", "variance")
            setattr(layer, name, backend.as_tensor(value) if is_tensor else value.tolist())
    return True


def derive(layers: Sequence[Any]) -> list[Any]:
    """Recomputes the layers' constants from their weights. Returns those now stale in a trace."""
    changed = []
    for layer in filter(_derives, layers):
        before = dict(vars(layer))
        layer_internals.forget_vocabulary_size(layer)
        if not is_stock(layer.load_own_variables):
            layer.save_own_variables(store := Settings())
            layer.load_own_variables({name: _as_array(each) for name, each in store.items()})
        if _has_finalizer(type(layer)):
            layer.finalize_state()
        if not (backend.reads_statistics_live(layer) or are_equal(before, vars(layer))):
            changed.append(layer)
    return changed


def layers_deriving_from(weights: Sequence[Any]) -> list[Any]:
    """The layers that derive constants from these weights, found by a heap search once."""
    listed = [notes_of(each) for each in weights if is_variable(each)]
    if unknown := [notes for notes in listed if notes.layers is None]:
        for notes in unknown:
            notes.layers = []
        kinds = {kind for package in packages() for kind in _kinds_of(package.layers.Layer)}
        kinds = set(filter(_may_derive, kinds))
        new = set(unknown)
        for layer in gc.get_referrers(*kinds):  # an instance refers to its class
            own = layer_internals.own_weights(layer) if type(layer) in kinds else []
            for notes in new.intersection(map(notes_of, filter(is_variable, own))):
                notes.layers = [*(notes.layers or ()), weakref.ref(layer)]
    found = {id(each()): each() for notes in listed for each in notes.layers or ()}
    return [layer for layer in found.values() if layer is not None]


def warn_if_traced(changed: Sequence[str], variables: Sequence[Any]) -> None:
    if changed and any(notes_of(v).is_trained_in_a_graph for v in variables if is_variable(v)):
        warnings.warn(
            f"The broadcast has changed the constants of {changed[0]!r}, but a tf.function that "
            "was traced before it keeps this rank's old ones. Broadcast before the first step.",
            stacklevel=1,
        )


def retrace(model: Any) -> None:
    """Makes Keras's step functions anew. A running `fit` uses the new one from its next step."""
    backend.forget_traces()
    for layer in layer_internals.all_layers(model):
        for kind in ("train", "test", "predict"):
            if getattr(layer, f"{kind}_function", None) is not None:
                getattr(layer, f"make_{kind}_function")(force=True)


def _is_stock_lookup(layer: Any) -> bool:
    return "IndexLookup" in stock_kinds(layer)


def stock_kinds(layer: Any) -> list[str]:
    return [kind.__name__ for kind in type(layer).__mro__ if is_stock(kind)]


def _derives(layer: Any) -> bool:
    return _may_derive(type(layer)) and bool(layer_internals.own_weights(layer))


def _may_derive(kind: Any) -> bool:
    return _has_finalizer(kind) or not is_stock(kind.load_own_variables)


def _has_finalizer(kind: Any) -> bool:
    """Whether the class overrides `finalize_state`, which in tf_keras every layer inherits."""
    method: Callable[..., Any] | None = getattr(kind, "finalize_state", None)
    return method is not None and method.__qualname__ != "Layer.finalize_state"


def _kinds_of(base: type) -> Iterator[type]:
    kinds: list[type] = type.__subclasses__(base)
    for kind in kinds:
        yield kind
        yield from _kinds_of(kind)


def are_equal(first: Settings, second: Settings) -> bool:
    changed = (name for name in first if first[name] is not second[name])
    return first.keys() == second.keys() and all(
        np.array_equal(_as_array(first[name]), _as_array(second[name])) for name in changed
    )


def _as_array(value: Any) -> Any:
    """NumPy cannot itself read a tensor that PyTorch keeps on a GPU."""
    return backend.as_array(value) if backend.name == "torch" else np.asarray(value)
