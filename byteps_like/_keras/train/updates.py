"""What every wrapped optimizer does around an update: accumulate, and reduce exactly once."""

import itertools
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from typing_extensions import Self

from byteps_like._arguments import whole_number
from byteps_like._core import job as _job
from byteps_like._core.operations import SUM
from byteps_like._keras.attributes import layers_of
from byteps_like._keras.backend import backend
from byteps_like._keras.optimizer_internals import rate_of
from byteps_like._keras.train import tables, weight_check
from byteps_like._keras.train.accumulation import Accumulation, Reducer
from byteps_like._keras.train.asynchronous import Asynchronous
from byteps_like._keras.train.methods import Method, Step
from byteps_like._keras.train.pipeline import Pipeline
from byteps_like._keras.train.reduced import (
    BY_TAPE,
    is_distributed,
    may_be_reduced,
    note_reduced,
    take_notes,
)
from byteps_like._keras.variables import identity_of, is_local, label_of, notes_of
from byteps_like._keras.versions import is_schedule
from byteps_like._training.backend import Tensor
from byteps_like._training.notes import Origin
from byteps_like.errors import UsageError

_Gradients = Sequence[Tensor]

_wrapped = itertools.count()


class Updates:
    def __init__(
        self,
        pipeline: Pipeline,
        passes: int = 1,
        average_passes: bool = False,
        make_method: Callable[[Pipeline], Method] | None = None,
        name: str = "",
    ) -> None:
        self.pipeline = pipeline
        self.passes = whole_number("backward_passes_per_step", passes, 1)
        self.average_passes, self._make_method = average_passes, make_method
        self._accumulation = Accumulation(pipeline, self.passes, average_passes)
        self.optimizer: Any = None  # the one that updates, inside any loss scaler
        self._method = (make_method or Method)(pipeline)
        self._name, self._wrapped_as = name, next(_wrapped)
        self.clock, self.readings = self._method.clock, self._method.readings
        title = name or (f"optimizer {self._wrapped_as}" if self._wrapped_as else "")
        pipeline.origin = Origin(threading.current_thread(), title)
        self.applying: set[int] = set()  # the threads that are inside the optimizer's own `apply`
        self._all_state: list[Any] | None = None
        self._has_seen_rate = self._has_doubted_a_sum = False

    def for_clone(self) -> Self:
        """New `Updates` with the same options, and none of the state."""
        options = self.passes, self.average_passes, self._make_method, self._name
        return type(self)(self.pipeline.copy(), *options)

    @property
    def method(self) -> Method:
        """How updates are shared. Decided at each use, since wrapping may precede `init`."""
        if self._make_method or not (_job.is_asynchronous() and self.pipeline.communicates()):
            return self._method
        return Asynchronous(self.pipeline, self._name, self._wrapped_as)

    @property
    def reduces_while_scaled(self) -> bool:
        """Whether to reduce scaled gradients. Sums and compressors must not span two scales."""
        return self.method.reduces_early and self.passes == 1 and not self.pipeline.reduction.codec

    @property
    def has_memory(self) -> bool:
        """Whether later updates depend on more than the weights and the optimizer's variables."""
        return self.passes > 1 or self._method.has_memory or bool(self.pipeline.reduction.codec)

    def state(self, variables: Mapping[str, Any]) -> dict[str, Any]:
        """The variables of the method and of the accumulation, by their names in a backup."""
        found = self._method.state(variables)
        if self._make_method:
            found["clock"] = self.clock.for_backup()
        return found | (self._accumulation.state(variables) if self.passes > 1 else {})

    def make_state(self, dtypes: Mapping[str, str], variables: Mapping[str, Any]) -> None:
        """Makes the variables that a backup has, so that they can be restored."""
        self._method.make_state(dtypes, variables)
        if self.passes > 1:
            self._accumulation.make_state(dtypes, variables)

    def all_state(self, variables: Sequence[Any]) -> list[Any]:
        """Every variable of its own that an update may use, for a step that must be given them."""
        if self._all_state is None:
            found = self._method.all_state(_shared(variables))
            if self._make_method:
                found.append(self.clock.own().variable)
            if self.passes > 1:
                found += self._accumulation.all_state(variables)
            self._all_state = found
        return self._all_state

    def before_stateless_steps(self) -> None:
        if self.passes > 1 and backend.is_stateless:  # its traced step cannot ask
            self._accumulation.count_anew_after_a_join(None)

    def is_between_updates(self) -> bool:
        """Whether no passes have been accumulated since the last update."""
        return int(self._accumulation.count()) == 0

    def finish(self, variables: Sequence[Any]) -> list[Any]:
        """Lets the method finish when `fit` ends. Returns the ops that a session has to run."""
        shares = _job.has_peers() and self.pipeline.communicates()
        return self.method.finish(_shared(variables)) if shares else []

    def after_computing(
        self, gradients: _Gradients, variables: Sequence[Any], tape: Any = None
    ) -> list[Tensor]:
        """Accumulates and reduces for `compute_gradients`. Between two updates it returns zeros."""
        if not self.method.reduces_early:
            return list(gradients)
        reduced_by = BY_TAPE if is_distributed(tape) else None
        reduce = self.reducer(variables, [reduced_by] * len(variables))
        results = self._accumulated(gradients, variables, reduce, counts=True)
        note_reduced(results, variables, by=self)
        return results

    def before_applying(
        self, gradients: _Gradients, variables: Sequence[Any], known: Sequence[Any] | None = None
    ) -> list[Tensor]:
        """Does whatever has not been done to the gradients since the last update."""
        notes = self.take_notes(gradients, variables)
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

    def before_overwriting(self, gradients: _Gradients, variables: Sequence[Any]) -> list[Tensor]:
        if not self.method.shares_overwrites:
            return list(gradients)
        return self.pipeline.share_overwrites(gradients, variables)

    def take_notes(self, gradients: _Gradients, variables: Sequence[Any]) -> list[object]:
        """What has reduced each gradient already, or None. Warns if a sum may be made twice."""
        sums = self.pipeline.reduction.operation == SUM and not self._has_doubted_a_sum
        suspects = list(map(may_be_reduced, gradients, variables)) if sums else []
        notes = take_notes(variables, gradients)
        doubted = [variables[i] for i, suspect in enumerate(suspects) if suspect and not notes[i]]
        if doubted and self.pipeline.communicates():
            self._has_doubted_a_sum = True
            warnings.warn(
                f"The gradient of {label_of(doubted[0])!r} may have been reduced in another "
                "tf.function or before the last update, and this optimizer, with op=Sum, adds it "
                "up over the ranks again. Apply a reduced gradient with a plain optimizer.",
                stacklevel=1,
            )
        return notes

    def reducer(
        self, variables: Sequence[Any], notes: Sequence[object], known: Sequence[Any] | None = None
    ) -> Reducer:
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
            and (not notes_of(variable).is_local_to_a_tape or self.pipeline.is_local(variable))
        }

        def reduce(gradients: _Gradients) -> list[Tensor]:
            by_place = {place: gradients[index] for index, place in wanted.items()}
            if len(wanted) < len(notes) and all(gradient is None for gradient in by_place.values()):
                return list(gradients)
            listed = [by_place.get(place) for place in range(len(everything))]
            reduced = self.method.reduce(listed, everything)
            if not self.method.keeps_gradients:
                among = self.pipeline.shares_among()
                weight_check.note_wrapped([variables[index] for index in wanted], among, reduced)
            return [reduced[wanted[i]] if i in wanted else own for i, own in enumerate(gradients)]

        return reduce

    def push_tables(self, gradients: _Gradients, variables: Sequence[Any]) -> list[Tensor]:
        """Call it with the gradients of an update, and apply those that it returns."""
        scaled = tables.clipped(gradients, variables, layers_of(self.optimizer))
        return tables.push(scaled, variables, self.pipeline, not self.method.keeps_gradients)

    def update(
        self,
        gradients: _Gradients,
        variables: Sequence[Any],
        apply: Callable[[], Any],
        skip: Callable[[], Any] = lambda: None,
        known: Sequence[Any] | None = None,
    ) -> Any:
        """Calls `apply`, or between two updates `skip`. `known` is as for `reducer`."""
        method = self.method
        if method.keeps_gradients and backend.has_strategy():
            raise UsageError("ranks that exchange weights cannot use a tf.distribute strategy")
        trained = [v for g, v in zip(gradients, variables, strict=True) if g is not None]
        everything = _shared(variables if known is None else known)

        def take_step() -> Any:
            step = Step(self.optimizer, gradients, _shared(trained), everything, apply)
            result = method.update(step)
            with backend.after(result):
                return backend.followed_by(result, self.clock.advance())

        def take_step_if_due() -> Any:
            if self.passes == 1:
                return take_step()
            self._explain_schedule()
            # In a v1 graph only the gradients tell that this pass has been counted.
            with backend.after([each for each in gradients if each is not None]):
                is_due = backend.math.equal(self._accumulation.count(), 0)
            return backend.cond(
                is_due, lambda: backend.done(take_step()), lambda: backend.done(skip())
            )

        def update_and_note() -> Any:
            with backend.within_rank():
                result = take_step_if_due()
            if method.keeps_gradients:
                weight_check.note_wrapped(everything, None, result)
            else:
                weight_check.note_given(trained, self.pipeline.shares_among(), result)
            return result

        return weight_check.counting_update(variables, update_and_note)

    def _accumulated(
        self, gradients: _Gradients, variables: Sequence[Any], reduce: Reducer, counts: bool
    ) -> list[Tensor]:
        if self.passes == 1:
            return reduce(gradients)
        shared = self.before_overwriting(gradients, variables)
        return self._accumulation.add(shared, variables, reduce, counts)

    def _explain_schedule(self) -> None:
        if self._has_seen_rate:
            return
        self._has_seen_rate = True
        rate = rate_of(self.optimizer)
        if backend.is_computed(rate) or is_schedule(rate):  # the first is a v1 graph's schedule
            warnings.warn(
                f"With backward_passes_per_step={self.passes} the learning rate's schedule counts "
                f"batches, not updates, so it advances by {self.passes} steps with each update. "
                "Give its lengths in batches.",
                stacklevel=1,
            )


def _shared(variables: Sequence[Any]) -> list[Any]:
    return [each for each in variables if not is_local(each)]
