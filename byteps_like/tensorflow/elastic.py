"""Elastic training, with state in TensorFlow's variables."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from byteps_like import _collectives, _job
from byteps_like._elastic import ObjectState, run
from byteps_like._process_sets import global_process_set
from byteps_like.errors import UsageError
from byteps_like.tensorflow import _asynchronous, _optimizer_state
from byteps_like.tensorflow._collectives import Collectives
from byteps_like.tensorflow._dialect import BYTEPS
from byteps_like.tensorflow._grafting import legacy_keras
from byteps_like.tensorflow._graphs import current_scope, exchange_name
from byteps_like.tensorflow._notes import known_local
from byteps_like.tensorflow._variables import State as WrapperState
from byteps_like.tensorflow._variables import as_variables, assign, identity_of, value_of

__all__ = ["ObjectState", "TensorFlowKerasState", "TensorFlowState", "run"]


class TensorFlowState(ObjectState):
    """Variables, by default a v1 graph's global ones, and whatever the keywords name."""

    def __init__(
        self, variables: Iterable[Any] | None = None, session: Any = None, **kwargs: Any
    ) -> None:
        if tf.executing_eagerly() and session is None:
            if variables is None:
                raise UsageError("outside a v1 graph, give TensorFlowState its variables")
        elif (session := session or tf.compat.v1.get_default_session()) is None:
            raise UsageError("in a v1 graph, give TensorFlowState the session")
        listed = tf.compat.v1.global_variables() if variables is None else variables
        self.variables, self.session = as_variables(listed, "variables"), session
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
            self._values_saved = list(map(value_of, self.variables))  # copied at their next write
        else:
            self._values_saved = self.session.run(self.variables)

    def restore(self) -> None:
        super().restore()
        self._load(self.variables, self._values_saved)

    def sync(self) -> None:
        """Local variables keep their values."""
        own = set(map(identity_of, self._local()))
        shared = [each for each in self.variables if identity_of(each) not in own]
        if self.session is None:
            name = exchange_name("elastic state", global_process_set)
            Collectives(BYTEPS).overwrite(shared, 0, name, global_process_set)
            current_scope().reduced.clear()
        else:
            values = [np.array(each) for each in self.session.run(shared)]
            self._load(shared, _collectives.broadcast_(values, 0, "elastic state"))
        # A rank that has just joined has none of it, and all must make the same exchanges.
        WrapperState.clear_all(self.session)
        super().sync()
        self.save()

    def _local(self) -> list[Any]:
        return [each for each in self.variables if identity_of(each) in known_local]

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


class TensorFlowKerasState(TensorFlowState):
    """A built model, its optimizer, and whatever the keywords name."""

    def __init__(
        self, model: Any, optimizer: Any = None, backend: Any = None, **kwargs: Any
    ) -> None:
        if not model.built:
            raise UsageError("the model must be built first; give it an Input, or call it once")
        self.model, self.optimizer = model, optimizer or getattr(model, "optimizer", None)
        variables = list(model.weights)
        if self.optimizer is not None:
            # Slots that came later could not be restored, and a rank that joins would lack them.
            _optimizer_state.build(self.optimizer, model.trainable_variables)
            variables += _optimizer_state.variables_of(self.optimizer)
        session = None
        if not tf.executing_eagerly() and (backend or legacy_keras()):
            session = (backend or tf.compat.v1.keras.backend).get_session()
        super().__init__(variables, session, **kwargs)

    def _local(self) -> list[Any]:
        local = super()._local()
        return local + (_optimizer_state.slots_of(self.optimizer, local) if local else [])

    def _trained(self) -> list[Any]:
        return list(self.model.trainable_weights)
