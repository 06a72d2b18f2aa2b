"""What the callbacks of a `fit` have seen, as far as their later decisions depend on it."""

import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from byteps_like._core.arrays import Array
from byteps_like._keras.model_internals import CHECKPOINT_COUNTS, HAS_SWAPPED
from byteps_like._keras.variables import is_variable
from byteps_like._training.backups.archive import Entry

PREFIX = "callbacks/"

# Any callback that has such a number gets it back. Its other attributes may be the script's
# settings, which a rerun is free to change.
_FIGURES = (
    *("best", "best_epoch", "wait", "cooldown_counter", "stopped_epoch"),  # EarlyStopping and kin
    *CHECKPOINT_COUNTS,
    HAS_SWAPPED,
    *("_has_set_rate", "_last_multiplier"),  # of fit/rate_callbacks.py
)


def title_of(callback: Any) -> str:
    return f"{type(callback).__name__} of {getattr(callback, 'monitor', None)}"


def figures_of(callback: Any) -> dict[str, Any]:
    values = ((name, vars(callback).get(name)) for name in _FIGURES)
    return {name: np.asarray(each).item() for name, each in values if _is_number(each)}


def arrays_of(callbacks: Sequence[Any]) -> dict[str, Array]:
    arrays: dict[str, Array] = {}
    for key, callback in _by_key(callbacks).items():
        arrays |= {f"{key}/{name}": np.asarray(each) for name, each in figures_of(callback).items()}
        best = vars(callback).get("best_weights")
        if isinstance(best, list) and all(isinstance(e, np.ndarray | np.generic) for e in best):
            arrays |= {f"{key}/weights/{place}": np.asarray(e) for place, e in enumerate(best)}
    return arrays


def adopt(callbacks: Sequence[Any], saved: Mapping[str, Entry], weights: Sequence[Any]) -> None:
    """Restores the callbacks' state. Best weights that `saved` lacks are taken from `weights`."""
    for key, callback in _by_key(callbacks).items():
        found = {name: saved.get(f"{key}/{name}") for name in _FIGURES}
        vars(callback).update({name: each.read().item() for name, each in found.items() if each})
        best = [saved.get(f"{key}/weights/{place}") for place in range(len(weights))]
        if any(best):
            pairs = zip(best, weights, strict=True)
            callback.best_weights = [each.read() if each else now.numpy() for each, now in pairs]


def has_stopped(callbacks: Sequence[Any]) -> bool:
    """Whether early stopping had ended the `fit`, and would with the patience that it has now."""
    return any(
        figures.get("stopped_epoch") and figures.get("wait", -1) >= getattr(each, "patience", 0)
        for each, figures in zip(callbacks, map(figures_of, callbacks), strict=True)
    )


def warn_of_lost_best_weights(callbacks: Sequence[Any]) -> None:
    for each in callbacks:
        state = vars(each)
        has_best = state.get("restore_best_weights") and state.get("best") is not None
        if has_best and state.get("best_weights") is None:
            warnings.warn(
                f"The backup lacks the best weights of {type(each).__name__}. Unless a later epoch "
                "is better still, it will restore those of the first epoch from here, and not the "
                "best. Load the best from a ModelCheckpoint.",
                stacklevel=1,
            )


def _by_key(callbacks: Sequence[Any]) -> dict[str, Any]:
    """The callbacks by their keys in a backup. Two with one title are numbered in order."""
    counts, found = Counter[str](), {}
    for callback in callbacks:
        counts[title := title_of(callback)] += 1
        found[f"{PREFIX}{title} {counts[title]}"] = callback
    return found


def _is_number(value: Any) -> bool:
    is_scalar = isinstance(value, int | float) or getattr(value, "shape", None) == ()
    return is_scalar and not is_variable(value) and np.asarray(value).dtype.kind in "biuf"
