"""What every wrapped optimizer does around an update: accumulate, reduce once, and audit."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from byteps_like import _job
from byteps_like._arguments import whole_number
from byteps_like.errors import UsageError
from byteps_like.tensorflow import _audit
from byteps_like.tensorflow._asynchronous import Asynchronous
from byteps_like.tensorflow._graphs import Tensor
from byteps_like.tensorflow._methods import Method, Step, after, done, followed_by
from byteps_like.tensorflow._notes import (
    BY_TAPE,
    known_local,
    local_to_a_tape,
    note_reduced,
    take_notes,
)
from byteps_like.tensorflow._pipeline import Pipeline
from byteps_like.tensorflow._tape import is_distributed
from byteps_like.tensorflow._variables import State, identity_of
from byteps_like.tensorflow.distribute import within_rank

_Gradients = Sequence[Tensor]
_Reducer = Callable[[_Gradients], list[Tensor]]

_wrapped = itertools.count()

_NO_BROADCAST = (
    "the ranks' weights differ after the first update, so they train different models. Broadcast "
    "the initial state, with BroadcastGlobalVariablesCallback or broadcast_variables"
)


class Updates:
    def __init__(
        self,
        pipeline: Pipeline,
        passes: int = 1,
        average_passes: bool = False,
        method: Method | None = None,
    ) -> None:
        self.pipeline = pipeline
        self.passes = whole_number("backward_passes_per_step", passes, 1)
        self._average_passes = average_passes
        self._states: dict[object, State] = {}
        self.optimizer: Any = None  # the one that updates, inside any loss scaler
        self._chosen, self._method = method is not None, method or Method(pipeline)
        self.name, self._wrapped_as = "", next(_wrapped)
        self.clock, self.readings = self._method.clock, self._method.readings

    @property
    def method(self) -> Method:
        """An optimizer may be wrapped before `init` has told the job's mode."""
        if self._chosen or not (_job.is_asynchronous() and self.pipeline.communicates()):
            return self._method
        return Asynchronous(self.pipeline, self.name, self._wrapped_as)

    @property
    def reduces_while_scaled(self) -> bool:
        """A sum over several steps, or a compressor's memory, must not span a change of scale."""
        return self.method.reduces_early and self.passes == 1 and not self.pipeline.reduction.codec

    def is_between_updates(self) -> bool:
        """False while it holds some of the passes of an update."""
        return self.passes == 1 or int(self._state("passes").read()) == 0

    def finish(self, variables: Sequence[Any]) -> list[Any]:
        """When `fit` ends. Returns what a session has to run."""
        shares = _job.has_peers() and self.pipeline.communicates()
        return self.method.finish(self._shared(variables)) if shares else []

    def finalize(
        self, optimizer: Any, variables: Sequence[Any], stock: Callable[[Any], Any]
    ) -> None:
        """Around Keras's `finalize_variable_values`, which a loss scaler only passes on."""
        if optimizer is self.optimizer:
            self.finish(variables)
        stock(variables)
        if optimizer is self.optimizer and optimizer.use_ema:
            self.finish(variables)  # each rank has just taken its own moving average

    def after_computing(
        self, gradients: _Gradients, variables: Sequence[Any], tape: Any = None
    ) -> list[Tensor]:
        """For `compute_gradients`. Between two updates it returns zeros."""
        if not self.method.reduces_early:
            return list(gradients)
        reduce = self.reducer(
            variables, [BY_TAPE if is_distributed(tape) else None] * len(variables)
        )
        results = self._accumulated(gradients, variables, reduce, counts=True)
        note_reduced(results, variables, by=self)
        return results

    def before_applying(
        self, gradients: _Gradients, variables: Sequence[Any], known: Sequence[Any] | None = None
    ) -> list[Tensor]:
        """Does whatever has not been done to the gradients since the last update."""
        notes = take_notes(variables)
        pending = [index for index, note in enumerate(notes) if note is not self]
        results = list(gradients)
        if pending:
            own = [variables[index] for index in pending]
            reduce = self.reducer(own, [notes[index] for index in pending], known)
            counts = len(pending) == len(notes)  # or `after_computing` has counted this pass
            summed = self._accumulated([results[i] for i in pending], own, reduce, counts)
            for index, gradient in zip(pending, summed, strict=True):
                results[index] = gradient
        return results

    def reducer(
        self, variables: Sequence[Any], notes: Sequence[object], known: Sequence[Any] | None = None
    ) -> _Reducer:
        """Reduces the gradients that have no note.

        Keras drops the Nones early. Ranks can compare theirs by the places among `known`.
        """
        everything = variables if known is None else known
        places: Sequence[int] = range(len(variables))
        if known is not None:
            place_of = {identity_of(variable): place for place, variable in enumerate(known)}
            places = [place_of[identity_of(variable)] for variable in variables]
        wanted = {
            index: places[index]
            for index, (note, variable) in enumerate(zip(notes, variables, strict=True))
            # A tape in another graph has scaled such a gradient.
            if note is None
            and (identity_of(variable) not in local_to_a_tape or self.pipeline.is_local(variable))
        }

        def reduce(gradients: _Gradients) -> list[Tensor]:
            by_place = {place: gradients[index] for index, place in wanted.items()}
            if len(wanted) < len(notes) and all(gradient is None for gradient in by_place.values()):
                return list(gradients)
            listed = [by_place.get(place) for place in range(len(everything))]
            reduced = self.method.reduce(listed, everything)
            return [reduced[wanted[i]] if i in wanted else own for i, own in enumerate(gradients)]

        return reduce

    def update(
        self,
        gradients: _Gradients,
        variables: Sequence[Any],
        apply: Callable[[], Any],
        skip: Callable[[], Any] = tf.no_op,
        known: Sequence[Any] | None = None,
    ) -> Any:
        """Calls `apply`, or between two updates `skip`. `known` is as for `reducer`."""
        method = self.method
        if method.keeps_gradients and tf.distribute.has_strategy():
            raise UsageError("ranks that exchange weights cannot use a tf.distribute strategy")
        trained = [v for g, v in zip(gradients, variables, strict=True) if g is not None]
        everything = self._shared(variables if known is None else known)

        def take_step() -> Any:
            step = Step(self.optimizer, gradients, self._shared(trained), everything, apply)
            result = method.update(step)
            with after(result):
                return followed_by(result, self.clock.advance())

        audit = [] if method.keeps_gradients else self._audit(trained)
        with tf.control_dependencies(audit), within_rank():
            if self.passes == 1:
                return take_step()
            # In a v1 graph only the gradients tell that this pass has been counted.
            with tf.control_dependencies([each for each in gradients if each is not None]):
                is_due = tf.equal(self._state("passes").read(), 0)
            return tf.cond(is_due, lambda: done(take_step()), lambda: done(skip()))

    def _shared(self, variables: Sequence[Any]) -> list[Any]:
        return [v for v in variables if not known_local or identity_of(v) not in known_local]

    def _accumulated(
        self, gradients: _Gradients, variables: Sequence[Any], reduce: _Reducer, counts: bool
    ) -> list[Tensor]:
        if self.passes == 1:
            return reduce(gradients)
        if tf.distribute.has_strategy():
            raise UsageError("backward_passes_per_step must be 1 under a tf.distribute strategy")
        present = [index for index, gradient in enumerate(gradients) if gradient is not None]
        dense = [self._as_dense(gradients[index]) for index in present]
        sums = [
            self._state(identity_of(variables[index]), variables[index].shape, gradient.dtype)
            for index, gradient in zip(present, dense, strict=True)
        ]
        totals = [each.read() + gradient for each, gradient in zip(sums, dense, strict=True)]
        passes = self._state("passes")
        with tf.control_dependencies(totals):
            count = passes.write((passes.read() + 1) % self.passes) if counts else passes.read()

        def spread(values: Sequence[Tensor]) -> list[Tensor]:
            by_index = dict(zip(present, values, strict=True))
            return [by_index.get(index) for index in range(len(gradients))]

        def release() -> list[Tensor]:
            reduced = reduce(spread(totals))
            cleared = [s.write(tf.zeros_like(t)) for s, t in zip(sums, totals, strict=True)]
            with tf.control_dependencies(cleared):
                results = [tf.identity(reduced[index]) for index in present]
            return [each / self.passes for each in results] if self._average_passes else results

        def keep() -> list[Tensor]:
            with tf.control_dependencies([s.write(t) for s, t in zip(sums, totals, strict=True)]):
                return [tf.identity(tf.zeros_like(total)) for total in totals]

        return spread(
            tf.nest.flatten(tf.cond(tf.equal(count, 0), release, keep)) if present else []
        )

    def _as_dense(self, gradient: Tensor) -> Tensor:
        insists = self.pipeline.reduction.dialect.is_horovod and not self.pipeline.sparse_as_dense
        if isinstance(gradient, tf.IndexedSlices) and insists:
            raise UsageError(
                "backward_passes_per_step above 1 makes sparse gradients dense; allow that with "
                "sparse_as_dense=True"
            )
        return tf.convert_to_tensor(gradient)

    def _audit(self, variables: Sequence[Any]) -> list[Tensor]:
        """At the second update, since programs may broadcast after the first."""
        if not self.pipeline.communicates() or tf.distribute.has_strategy():
            return []
        updates, members = self._state("updates"), self.pipeline.reduction.process_set

        def audit() -> Tensor:
            return _audit.compare(variables, _NO_BROADCAST, members)

        count = updates.write(updates.read() + 1)
        return [tf.cond(tf.equal(count, 2), audit, lambda: tf.constant(0, tf.int64))]

    def _state(self, key: object, shape: Any = (), dtype: Any = tf.int64) -> State:
        if key not in self._states:
            self._states[key] = State(shape, dtype)
        return self._states[key]
