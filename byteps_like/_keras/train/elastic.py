"""Elastic training, with state in variables."""

from typing import Any

from byteps_like._core import job as _job
from byteps_like._core.elastic import ObjectState
from byteps_like._core.process_sets import global_process_set
from byteps_like._keras import optimizer_state as _optimizer_state
from byteps_like._keras.backend import backend
from byteps_like._keras.dialect import BYTEPS
from byteps_like._keras.model_internals import attach_state
from byteps_like._keras.optimizer_internals import places_built_for
from byteps_like._keras.train import asynchronous as _asynchronous
from byteps_like._keras.train.copying import copy_of
from byteps_like._keras.train.model_state import ModelState
from byteps_like._keras.train.reduced import take_notes
from byteps_like._keras.variables import as_variables, assign, identity_of, is_variable, value_of
from byteps_like.errors import UsageError


class VariableState(ObjectState):
    """Variables, and whatever the keywords name. A subclass says how ranks share them."""

    def __init__(self, variables: Any, session: Any = None, **kwargs: Any) -> None:
        self.variables, self.session = as_variables(variables, "variables"), session
        # A session's graph may be final by the time that it is needed.
        self._ops: dict[Any, Any] = {}
        if session is not None and _job.is_asynchronous():
            for action in (_asynchronous.settle, _asynchronous.pull):
                self._ops[action] = action(self._trained(), BYTEPS, global_process_set)
        super().__init__(**kwargs)
        self.save()

    def save(self) -> None:
        super().save()
        if self.session is None:
            self._values_saved = list(map(value_of, self.variables))
        else:
            self._values_saved = self.session.run(self.variables)

    def restore(self) -> None:
        super().restore()
        self._load(self.variables, self._values_saved)
        self._derive_constants()

    def sync(self) -> None:
        """Gives every rank the state of rank 0. Local variables keep their values."""
        self._broadcast()
        if self.session is None:
            take_notes(self.variables)  # of a step that failed
        # A rank that has just joined has none of it, and all must make the same exchanges.
        backend.clear_states(self.session)
        super().sync()
        self.save()

    def _derive_constants(self) -> None:
        raise NotImplementedError

    def _broadcast(self) -> None:
        raise NotImplementedError

    def _load(self, variables: list[Any], values: list[Any]) -> None:
        for variable, value in zip(variables, values, strict=True):
            if self.session is None:
                assign(variable, value)
            else:
                self.session.run(variable.initializer, {variable.initializer.inputs[1]: value})

    def _settle(self) -> None:
        self._ask_servers(_asynchronous.settle)

    def _pull(self) -> None:
        self._ask_servers(_asynchronous.pull)

    def _ask_servers(self, action: Any) -> None:
        if self._ops:
            self.session.run(self._ops[action])
        elif _job.is_asynchronous():
            action(self._trained(), BYTEPS, global_process_set)

    def _trained(self) -> list[Any]:
        return self.variables


class TrainingState(VariableState):
    """A built model, its optimizer, and whatever the keywords name."""

    def __init__(self, model: Any, optimizer: Any = None, **kwargs: Any) -> None:
        if not model.built:
            raise UsageError("the model must be built first; give it an Input, or call it once")
        self.model, self.optimizer = model, optimizer or getattr(model, "optimizer", None)
        if self.optimizer is not None:
            _optimizer_state.build(self.optimizer, model.trainable_variables)
        self._find_state()
        super().__init__(self.variables, self._find_session(), **kwargs)

    def save(self) -> None:
        attach_state(self.model)
        self._follow_optimizers()
        super().save()
        self._also_saved = [(each, value_of(each)) for each in self._lost_in_a_failure()]

    def restore(self) -> None:
        attach_state(self.model)
        for variable, value in self._also_saved:
            assign(variable, value)
        super().restore()
        # An optimizer that has made its slots since the commit gets those of a new one.
        weights = self._state.trainable() if self._unbuilt else {}
        for optimizer, unbuilt in self._unbuilt:
            if places := places_built_for(optimizer, weights):
                new = copy_of(unbuilt)
                _optimizer_state.build(new, [weights[place] for place in places])
                old, fresh = (_optimizer_state.variables_of(each) for each in (optimizer, new))
                saved = set(map(identity_of, self.variables))
                for variable, initial in zip(old, fresh, strict=True):
                    if identity_of(variable) not in saved:
                        assign(variable, value_of(initial))

    def _find_session(self) -> Any:
        return None

    def _lost_in_a_failure(self) -> list[Any]:
        """The rest of what JAX's step is given. A step that fails gives none of it back."""
        if backend.name != "jax":
            return []
        saved = set(map(identity_of, self.variables))
        given = [*self.model.variables, *getattr(self.optimizer, "variables", ())]
        return [each for each in given if identity_of(each) not in saved]

    def _follow_optimizers(self) -> None:
        is_recompiled = getattr(self.model, "optimizer", None) is not self._compiled_with
        if is_recompiled or any(_optimizer_state.is_built(each) for each, _ in self._unbuilt):
            self._find_state()

    def _find_state(self) -> None:
        self._compiled_with = getattr(self.model, "optimizer", None)
        state = self._state = ModelState(self.model, self.optimizer)
        unlisted = [each for group in state.unlisted().values() for each in group]
        self.variables = list(filter(is_variable, [*state.listed(), *unlisted]))
        optimizers = state.optimizers.values() if backend.is_eager() else ()
        self._unbuilt = [(e, copy_of(e)) for e in optimizers if not _optimizer_state.is_built(e)]

    def _derive_constants(self) -> None:
        self._state.derive_constants()

    def _broadcast(self) -> None:
        if self.session is None:
            ModelState(self.model, self.optimizer).broadcast(0, BYTEPS)
        else:
            super()._broadcast()

    def _own(self) -> set[object]:
        return self._state.own()

    def _trained(self) -> list[Any]:
        return list(self.model.trainable_weights)
