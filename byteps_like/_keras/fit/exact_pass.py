"""A pass of `evaluate` or `predict`, in which each sample counts once, on one rank.

A layer that exchanges needs every rank in every step. So a rank that has run out of batches stands
in with one that it has had, or has borrowed, and whose result is left out.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from byteps_like._core import job as _job
from byteps_like._core.process_sets import global_process_set, rounds_by_set
from byteps_like._keras.backend import backend
from byteps_like._keras.data.kinds import check_samplers, sources_in
from byteps_like._keras.dialect import Dialect
from byteps_like._keras.layer_internals import all_layers, so_far
from byteps_like._keras.model_internals import attach_state, one_step_at_a_time, without_ddp
from byteps_like._keras.variables import assign, is_local, is_variable, value_of
from byteps_like._training.data.equal_steps import EvenPass, Policy, Reader
from byteps_like._training.data.sharding import exactly


class ExactPass:
    def __init__(
        self,
        call: str,
        batches: Iterator[Any],
        dialect: Dialect,
        ignoring: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext,
    ) -> None:
        """The steps that stand in run inside `ignoring()`."""
        # A vote that began during a step would be taken for one of the model's exchanges.
        policy = Policy(call, pads=True, identity="", remedy=None, awaits_votes=True)
        policy.choose_name()
        self._reader, self._dialect = Reader(batches), dialect
        self._pass = EvenPass(self._reader, policy)
        self.batches = self._batches(ignoring)

    @property
    def own_steps(self) -> int:
        return self._pass.own_steps

    def finish(self) -> None:
        """Makes the remaining votes, which other ranks await if a callback stopped this pass."""
        self._reader.has_ended = True
        with self._dialect.errors():
            for _ in self.batches:
                pass

    def _batches(self, ignoring: Callable[[], Any]) -> Iterator[Any]:
        # JAX may ask for a batch before it has run the step of the last one.
        exchanges, trials = False, 2 if backend.name == "jax" else 1
        with contextlib.ExitStack() as standing_in:
            for batch in self._pass.elements():
                is_own = self._pass.steps == self.own_steps
                if self._pass.steps == self.own_steps + 1:
                    standing_in.enter_context(ignoring())
                if is_own or exchanges or trials > 0:
                    before = rounds_by_set()
                    yield batch
                    backend.finish_steps()
                    exchanges, trials = exchanges or rounds_by_set() != before, trials - 1


@contextlib.contextmanager
def as_one_process(model: Any, data: Any, dialect: Dialect) -> Iterator[None]:
    """A scope without padding, and with rank 0's batch statistics, since those get saved."""
    untracked = (v for each in all_layers(model) for v in backend.untracked_state(each).values())
    own = [*so_far(model, "non_trainable_weights"), *untracked]
    differing = [each for each in own if is_variable(each) and not is_local(each)]
    with keeping(model, differing), without_ddp(model):
        name = backend.exchange_name("statistics", global_process_set)
        backend.overwrite(dialect, differing, 0, name, global_process_set)
        # Ranks that put different numbers of steps into one run could not pair their exchanges.
        with exactly(sources_in(data)), one_step_at_a_time(model):
            check_samplers(data)
            yield


@contextlib.contextmanager
def keeping(model: Any, variables: list[Any]) -> Iterator[None]:
    attach_state(model)
    values, job = list(map(value_of, variables)), _job.running
    try:
        yield
    finally:
        attach_state(model)
        # In a later membership, they have been restored already.
        for variable, value in zip(variables, values, strict=True) if _job.running is job else ():
            assign(variable, value)
