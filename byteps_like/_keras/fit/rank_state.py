"""All of one rank's `fit` that later steps depend on, under keys that no back end changes."""

import functools
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from byteps_like._core import job as _job
from byteps_like._core.arrays import Array, summary
from byteps_like._keras import callback_state, constants, internals, optimizer_internals
from byteps_like._keras.backend import backend
from byteps_like._keras.reductions import streams
from byteps_like._keras.train.accumulation import SUM_PREFIXES
from byteps_like._keras.train.model_state import ModelState
from byteps_like._keras.train.subclassing import Distributed
from byteps_like._keras.train.updates import Updates
from byteps_like._keras.variables import array_of, assign, identity_of, is_local, label_of
from byteps_like._training.backups import compressors
from byteps_like._training.backups.archive import Entry
from byteps_like._training.backups.copies import BackupError, Progress
from byteps_like._training.backups.store import Saved

_WEIGHTS, _SEEDS, _METRICS, _LAYERS = "weights/", "seeds/", "metrics/", "layers/"
_GLOBAL_SEED, _GENERATORS = f"{_SEEDS}global", "generators/"


class RankState:
    def __init__(self, model: Any, callbacks: Sequence[Any]) -> None:
        self.model_state, self._callbacks = ModelState(model), callbacks

    def variables(self) -> dict[str, Any]:
        return {key: each for group in self._groups().values() for key, each in group.items()}

    def arrays(self, with_metrics: bool) -> dict[str, Callable[[], Array]]:
        """By key, a function that reads each array of the state."""
        readers: dict[str, Callable[[], Array]] = {
            key: functools.partial(array_of, variable)
            for key, variable in self.variables().items()
            if with_metrics or not key.startswith(_METRICS)
        }
        others = callback_state.arrays_of(self._callbacks)
        others |= {_GENERATORS + name: each for name, each in backend.random_state().items()}
        for place, layer in enumerate(self.model_state.layers):
            settings = constants.settings_of(layer)
            others |= {f"{_LAYERS}{place}/{name}": each for name, each in settings.items()}
        return readers | {key: functools.partial(np.asarray, each) for key, each in others.items()}

    def streams(self, wanted: Iterable[str] = ()) -> dict[str, int]:
        """The compressors' numbers for the variables that have one, and for those `wanted`."""
        variables = self.model_state.trainable()
        for key in filter(variables.__contains__, wanted):
            streams.of(variables[key])
        return {key: streams.of(each) for key, each in variables.items() if streams.has(each)}

    def unsaved_parts(self) -> list[str]:
        """What the model trains or trains with, but a backup cannot hold."""
        state = self.model_state
        known = set(map(identity_of, state.trainable().values()))
        trained = (
            v for each in state.optimizers.values() for v in optimizer_internals.trained_by(each)
        )
        outside = {repr(label_of(each)) for each in trained if identity_of(each) not in known}
        return sorted(outside) + [f"the tf.compat.v1 optimizer {path!r}" for path in state.v1_paths]

    def prepare(self, progress: Progress, saved: Saved) -> tuple[dict[str, Entry], list[str]]:
        """Makes the variables that the first steps would, and changes no value.

        Returns what this rank is to be given, and the keys of all that has no counterpart.
        """
        state, layout = self.model_state, saved.roots if saved.own is None else saved.own
        count, weights = sum(key.startswith(_WEIGHTS) for key in layout), state.model.weights
        if count != len(weights):
            raise BackupError(
                f"it has {count} weights, but the model of rank {_job.rank()} has {len(weights)}. "
                f"{_remedy(progress.size)}. If only train_step builds some layers, build them "
                "before fit"
            )
        state.build_like(progress.optimizers)
        for path, updates in wrappers_in(state).items():
            dtypes = {name: each.dtype for name, each in _under(f"updates/{path}/", layout).items()}
            updates.make_state(dtypes, state.trainable())
        if _GLOBAL_SEED in layout:
            internals.global_seed_state(makes=True)

        chosen, local = self._chosen(progress, saved), self._local_keys(layout)
        unmatched, placed = list[str](), set[str]()
        for prefix, group in self._groups().items():
            for key in (key for key in group if key in chosen):
                if key in local or prefix == _WEIGHTS:
                    check_shape(group[key], chosen[key].shape, progress.size, key in local)
            found = [key for key in group if key in layout]
            fits = all(
                backend.fits(group[key], chosen[key].shape) for key in found if key in chosen
            )
            # A group is in order, so one with more members or fewer would be assigned wrongly.
            if fits and f"{prefix}{len(group)}" not in layout:
                may_grow = prefix.startswith((_SEEDS, _METRICS))
                if len(found) == len(group) or may_grow or self._was_unbuilt(prefix, progress):
                    placed.update(found)
                    continue
            unmatched += group
        others = callback_state.PREFIX, _LAYERS, _GENERATORS, compressors.PREFIX
        placed.update(key for key in chosen if key.startswith(others))
        unmatched += (key for key in chosen if key not in placed and key not in unmatched)
        return {key: each for key, each in chosen.items() if key in placed}, unmatched

    def load(self, chosen: Mapping[str, Entry]) -> None:
        state, is_changed = self.model_state, False
        for key, variable in self.variables().items():
            if key in chosen:
                assign(variable, chosen[key].read())
        settings: dict[int, constants.Settings] = defaultdict(dict)
        for key, entry in _under(_LAYERS, chosen).items():
            number, _, name = key.partition("/")
            settings[int(number)][name] = entry.read()
        for place, layer in enumerate(state.layers):
            is_changed |= place in settings and constants.adopt(layer, settings[place])
        state.derive_constants(is_changed)
        callback_state.adopt(self._callbacks, chosen, state.model.weights)
        backend.set_random_state({k: e.read() for k, e in _under(_GENERATORS, chosen).items()})

    def lost_at_another_size(self, progress: Progress, saved: Saved) -> list[str]:
        """On rank 0: what each rank had for itself, and a job of this size has no place for."""
        variables, local = self.variables(), self._local_keys(saved.roots)
        differing = (saved.differing & variables.keys()) - local
        replicas = any(key.startswith(_WEIGHTS) and variables[key].trainable for key in differing)
        losses = {
            f"the local variables of the ranks from {_job.size()} on": bool(local)
            and progress.size > _job.size(),
            "the exact sums of an unfinished accumulation": bool(differing & self._sum_keys()),
            "the other ranks' replicas of the weights": replicas and not _job.is_asynchronous(),
        }
        return [loss for loss, applies in losses.items() if applies]

    def _groups(self) -> dict[str, dict[str, Any]]:
        """The variables by key. Those of a group share a prefix, and are restored all or none."""
        state, model = self.model_state, self.model_state.model
        weights = set(map(identity_of, model.weights))
        lists = {
            _WEIGHTS: model.weights,
            "optimizer/": state.listed()[len(model.weights) :],
            _SEEDS: [each for each in model.variables if identity_of(each) not in weights],
            **{f"{_SEEDS}{path}/": each for path, each in state.generators().items()},
            _METRICS: model.metrics_variables,
            **{f"held/{path}/": each for path, each in state.unlisted().items()},
        }
        groups = {
            prefix: {f"{prefix}{place}": each for place, each in enumerate(variables)}
            for prefix, variables in lists.items()
        }
        if (seed := internals.global_seed_state(makes=False)) is not None:
            groups[_GLOBAL_SEED] = {_GLOBAL_SEED: seed}
        for path, updates in wrappers_in(state).items():
            prefix, own = f"updates/{path}/", updates.state(state.trainable())
            groups[prefix] = {prefix + name: each for name, each in own.items()}
        return groups

    def _chosen(self, progress: Progress, saved: Saved) -> dict[str, Entry]:
        """The entries for this rank. At another size: rank 0's, and its own where of use."""
        own = saved.own or {}
        if progress.size == _job.size():
            return own
        personal = self._local_keys(saved.roots)
        personal |= {key for key in saved.roots if key.startswith((_SEEDS, _GENERATORS))}
        shared = {key: each for key, each in saved.roots.items() if key not in personal}
        kept = {key: own[key] for key in personal | self._sum_keys() if key in own}
        return {key: each for key, each in (shared | kept).items() if not key.startswith(_METRICS)}

    def _local_keys(self, saved: Iterable[str]) -> set[str]:
        """The keys of the local variables, their slots, accumulations and best values."""
        state, identities = self.model_state, self.model_state.local()
        if not identities:
            return set()
        own = [key for key, each in state.trainable().items() if is_local(each)]
        endings = tuple(f"/{kind}{key}" for key in own for kind in (_WEIGHTS, *SUM_PREFIXES))
        found = {key for key, each in self.variables().items() if identity_of(each) in identities}
        return found | {key for key in saved if key.endswith(endings)}

    def _sum_keys(self) -> set[str]:
        state = self.model_state
        of_keras = (
            v for e in state.optimizers.values() for v in optimizer_internals.accumulators_of(e)
        )
        identities = set(map(identity_of, of_keras))
        prefixes = tuple(f"updates/{p}/{kind}" for p in wrappers_in(state) for kind in SUM_PREFIXES)
        return {
            key
            for key, each in self.variables().items()
            if key.startswith(prefixes) or identity_of(each) in identities
        }

    def _was_unbuilt(self, prefix: str, progress: Progress) -> bool:
        """Whether the group is of an optimizer that had no slots yet."""
        path = "own/0" if prefix == "optimizer/" else prefix.removeprefix("held/").rstrip("/")
        return path in self.model_state.optimizers and path not in progress.optimizers


def wrappers_in(state: ModelState) -> dict[str, Updates]:
    """Each wrapper's `Updates`, by its first optimizer's path. A loss scaler shares them."""
    found: dict[Updates, str] = {}
    for path, optimizer in state.optimizers.items():
        if isinstance(optimizer, Distributed):
            found.setdefault(optimizer._updates, path)
    return {path: updates for updates, path in found.items()}


def check_shape(variable: Any, shape: tuple[int, ...], saved_size: int, is_own: bool) -> None:
    if not backend.fits(variable, shape):
        raise BackupError(
            f"{label_of(variable)} has the shape {tuple(variable.shape)} on rank {_job.rank()}, "
            f"but {shape} in the backup. {_remedy(saved_size, is_own)}"
        )


def warn_of_new_ranks(saved_size: int) -> None:
    """Warns, on the first rank that the backup lacks, that local variables begin afresh."""
    if _job.current().index == saved_size:
        warnings.warn(
            f"The backup is of {saved_size} ranks, so the local variables of the ranks from "
            f"{saved_size} on begin afresh. Resume with {saved_size} workers to go on exactly.",
            stacklevel=1,
        )


def warn_of_unmatched(keys: list[str]) -> None:
    warnings.warn(
        f"The backup and the model differ in {summary(keys)}, so that part of the state begins "
        "afresh. Resume with the same optimizers, and make the model's variables before fit.",
        stacklevel=1,
    )


def _remedy(saved_size: int, is_own: bool = False) -> str:
    if saved_size == _job.size():
        return "Resume with the same model"
    needs = f"resume with {saved_size} workers, not {_job.size()}"
    if is_own:
        return f"Local variables need a job of the size that wrote them: {needs}"
    return f"Keep the same model, and if that depends on the job's size, {needs}"


def _under(prefix: str, entries: Mapping[str, Entry]) -> dict[str, Entry]:
    return {key.removeprefix(prefix): e for key, e in entries.items() if key.startswith(prefix)}
