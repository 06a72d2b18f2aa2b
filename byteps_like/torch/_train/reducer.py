"""Reduces the gradients of some parameters, while back-propagation produces them.

The ranks work in *rounds*, normally one for each step. A gradient leaves as soon as it is ready.
At the end of the backward pass the ranks vote on which gradients exist, and each rank sends zeros
for those that only others have. A parameter that no rank has used keeps no gradient.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from byteps_like._core import arrays, job as _job
from byteps_like._core.compression import Codec, Compression
from byteps_like._core.handles import Handle
from byteps_like._core.operations import AVERAGE, MAX, SUM
from byteps_like._core.process_sets import ProcessSet, global_process_set, id_of
from byteps_like._native import Collective, Request
from byteps_like.errors import JobError, MismatchError, UsageError
from byteps_like.torch._ops import exchange, plans
from byteps_like.torch._ops.dialect import Dialect
from byteps_like.torch._ops.tensors import Tensor
from byteps_like.torch._ops.torch_internals import has_aliases
from byteps_like.torch._ops.waiting import wait
from byteps_like.torch._train import backward, weight_check
from byteps_like.torch._train.backend import notes_of, reduced
from byteps_like.torch._train.trackers import Tracker, tracker_of

_FIRST = -(2**30)  # the vote's priority

_updates = 0  # by any wrapper


@dataclass(frozen=True)
class Options:
    dialect: Dialect
    op: int = AVERAGE
    compression: Any = Compression.none
    predivide_factor: float = 1.0
    sparse_as_dense: bool = False
    subset: ProcessSet | None = None  # None for all ranks, which a copy then also means

    @property
    def process_set(self) -> ProcessSet:
        return self.subset or global_process_set

    def communicates(self) -> bool:
        members = self.process_set
        if _job.running is None or members.size() is None:  # which the exchange will say
            return True
        # Even alone, a rank needs the momentum that the optimizer has left to the compressor.
        has_momentum = isinstance(self.compression, Codec) and self.compression.momentum > 0
        return members.included() and (members.size() != 1 or has_momentum or _job.is_elastic())


class Reducer:
    def __init__(
        self, options: Options, named: Callable[[], dict[str, Tensor] | None], passes: int | None
    ) -> None:
        """`named` gives the present parameters, or None once their wrapper has gone.

        A gradient leaves after so many `passes`, and one more is an error. With None, it leaves
        after each.
        """
        self.options, self._named, self.passes = options, named, passes
        self.serial = next(backward.serials)
        self.is_paused = False  # gradients only add up
        self.defer: Callable[[], bool] = lambda: False  # may take over the end of a round
        self.on_gradient: Callable[[Tracker], None] = lambda _: None
        self.trackers: dict[Tracker, str] = {}  # with their parameters' names
        self._by_id: dict[int, Tracker] = {}  # only to find a parameter's tracker quickly
        self._named_so_far = 0
        self._token: object = None  # of the job
        self._rounds = self._sent = 0  # since the last step
        self._updates_at_round = 0
        self._vote: Handle[Any] | None = None
        self._is_receiving = False

    def refresh(self, claims: bool = False) -> None:
        """Looks for new parameters."""
        for name, parameter in (self._named() or {}).items():
            tracker = self._by_id.get(id(parameter))
            if tracker is None or tracker.parameter() is not parameter:
                if (tracker := tracker_of(parameter, self)) is None:
                    continue
                self._by_id[id(parameter)], self.trackers[tracker] = tracker, name
                weight_check.watch({name: parameter}, self.options.process_set)
            if claims and not tracker.handles:
                tracker.owner = self

    def take_names(self) -> None:
        """Two models may have parameters of one name, so a repeated name gets a number."""
        job, number = _job.current(), self.options.process_set.process_set_id
        if self._named_so_far < len(self.trackers):
            for tracker, name in self.trackers.items():
                _give_name(tracker, name, number)
            self._named_so_far = len(self.trackers)
        if self._token is not job.token:
            for tracker in self.trackers if self._token is not None else ():
                tracker.failures = 0
            self._token = job.token
            self.forget()

    def before_gradient(self, tracker: Tracker) -> None:
        self.on_gradient(tracker)
        if not self.options.communicates():
            return
        self.take_names()
        if tracker.is_counted or not tracker.passes or self.passes is None:
            return
        is_due = tracker.passes >= self.passes
        is_changed = not tracker.is_untouched()
        # If another optimizer has stepped since, it was its loss that reached the parameter.
        was_not_meant = is_due and (is_changed or self._updates_at_round != _updates)
        if was_not_meant or ((is_due or is_changed) and tracker.is_cleared()):
            tracker.passes = 0

    def after_gradient(self, tracker: Tracker) -> None:
        if self.is_paused or not self.options.communicates():
            return
        if not tracker.is_counted and self.passes is not None and tracker.passes >= self.passes:
            raise AssertionError(
                "Gradients were computed more than backward_passes_per_step times before call to "
                f"step(), for {self.trackers[tracker]!r}. Increase backward_passes_per_step to "
                "accumulate gradients locally."
            )
        tracker.passes += not tracker.is_counted
        tracker.is_counted = True
        tracker.note_version()
        backward.call_at_end(self)
        if tracker.passes >= (self.passes or 1):
            self._send(tracker, tracker.own_gradient())

    def begin_round_if_due(self) -> bool:
        for tracker in self._own_trackers():
            tracker.is_counted = False
        if is_due := any(tracker.handles for tracker in self._own_trackers()):
            self._begin_round()
        return is_due

    def send_missing(self) -> None:
        vote, self._vote = self._vote, None
        assert vote is not None
        with self.options.dialect.errors():
            try:
                counts, sparse_dims = wait(vote).tolist()
            except JobError as error:
                for tracker in self.trackers if isinstance(error, MismatchError) else ():
                    tracker.failures += 1
                self.forget()
                raise
        for tracker, count, dims in zip(self.trackers, counts, sparse_dims, strict=True):
            while len(tracker.handles) < count:
                own = None if tracker.handles else tracker.own_gradient()
                self._send(tracker, _zeros(tracker.parameter(), dims) if own is None else own)
        self._is_receiving = True

    def end_backward(self) -> None:
        if self._is_receiving and not self.defer():
            self.receive()

    def receive(self) -> None:
        """Waits for the round's results. It raises only once the engine has let go of them all."""
        self._is_receiving, errors = False, []
        for tracker in self.in_flight():
            try:
                tracker.receive(self.summed_over())
            except (JobError, UsageError) as error:
                errors.append(error)
        if errors:
            self._rounds = 0
            with self.options.dialect.errors():
                raise errors[0]

    def synchronize(self) -> None:
        """Leaves the ranks' result in each `.grad`, with a round if one is lacking."""
        if not self.options.communicates():
            return
        self.options.dialect.expect_job()
        self.refresh(claims=True)
        self.take_names()
        if not self._is_receiving and (
            not self._rounds or self.in_flight() or any(self._unreduced())
        ):
            self._begin_round()
            self.send_missing()
        self.receive()
        self.restart_counts()

    def average_again(self) -> None:
        """Averages the reduced gradients, in case the ranks have changed them differently."""
        if not self.options.communicates():
            return
        own = (tracker.parameter().grad for tracker in self._own_trackers() if tracker.is_reduced)
        gradients = [each for each in own if each is not None and not each.is_sparse]
        with self.options.dialect.errors():
            reduced(gradients, "gradients", self.options.process_set, in_place=True)

    def before_clearing(self) -> None:
        self.refresh(claims=True)
        if _job.running is not None:
            self.take_names()
        if self.in_flight():
            raise AssertionError(
                "optimizer.zero_grad() was called while gradients were being exchanged, probably "
                "after backward() had failed; call optimizer.synchronize() on every rank first"
            )
        self.restart()

    def restart_counts(self) -> None:
        for tracker in self._own_trackers():
            tracker.passes, tracker.is_counted = 0, False

    def end_step(self) -> None:
        global _updates
        _updates += 1
        for tracker in self._own_trackers():
            if tracker.is_reduced:
                tracker.note_version(self.summed_over())  # clipping has not changed its scale
        self.restart()

    def restart(self) -> None:
        """Begins a new step's counts."""
        self._rounds = self._sent = 0
        self._is_receiving = False
        for tracker in self._own_trackers():
            tracker.passes, tracker.is_counted, tracker.is_reduced = 0, False, False

    def forget(self) -> None:
        """Drops the exchanges in flight, and the gradients that the engine may still write to."""
        for tracker in self.in_flight():
            tracker.take()
            tracker.parameter().grad = None
        self.restart()

    def in_flight(self) -> list[Tracker]:
        return [tracker for tracker in self._own_trackers() if tracker.handles]

    def _own_trackers(self) -> Iterator[Tracker]:
        return (s for s in self.trackers if s.owner is self and s.parameter() is not None)

    def _unreduced(self) -> Iterator[Tracker]:
        for tracker in self._own_trackers():
            if not (tracker.handles or tracker.is_reduced) and tracker.own_gradient() is not None:
                yield tracker

    def summed_over(self) -> int:
        return (self.options.process_set.size() or 1) if self.options.op == SUM else 1

    def _begin_round(self) -> None:
        self.refresh()
        self.take_names()
        for tracker in list(self._unreduced()):
            self._send(tracker, tracker.own_gradient())
        own = np.zeros((2, len(self.trackers)), np.int32)
        for place, tracker in enumerate(self.trackers):
            if tracker.owner is self:
                own[:, place] = len(tracker.handles), tracker.sparse_dims
        self._rounds += 1
        self._updates_at_round = _updates
        detail = (
            f"the gradients of {_summary(tuple(self.trackers.values()))}, after backward pass "
            f"{self._rounds} of a step"
        )
        number = id_of(self.options.process_set)
        request = Request(
            Collective.ALLREDUCE, MAX, process_set=number, detail=detail, priority=_FIRST
        )
        with self.options.dialect.errors():
            name = self._name("Gradients from ", next(iter(self.trackers), None))
            self._vote = arrays.begin(request, name, own, blocking=False)

    def _send(self, tracker: Tracker, gradient: Tensor) -> None:
        """The latest gradient goes first, since the next forward pass needs its layer first."""
        options, name = self.options, self._name("Gradient.", tracker)
        number, sent = id_of(options.process_set), gradient
        self._sent += 1
        if gradient.is_sparse:
            tracker.sparse_dims = gradient.sparse_dim()
            sent = gradient.to_dense() if options.sparse_as_dense else gradient
        with options.dialect.errors():
            if sent.is_sparse:
                members = options.process_set.size() or 1
                plan = plans.sparse_sum(number, sent, options.op, members, priority=-self._sent)
            else:
                request = _request(options.op, options.predivide_factor, number, -self._sent)
                # Autograd may have given away a view of a gradient that other nodes still read.
                in_place = not has_aliases(sent)
                plan = plans.reduction(request, sent, in_place, options.compression, name)
            tracker.note_sent(exchange.begin(name, plan), gradient, self._sent)

    def _name(self, prefix: str, tracker: Tracker | None) -> str:
        if tracker is None:
            return prefix
        name = prefix + tracker.names[self.options.process_set.process_set_id]
        return f"{name}, attempt {tracker.failures + 1}" if tracker.failures else name


def _give_name(tracker: Tracker, name: str, set_id: int | None) -> None:
    if set_id not in tracker.names:
        _job.training.name_uses[set_id, name] += 1
        uses = _job.training.name_uses[set_id, name]
        tracker.names[set_id] = f"{name} #{uses}" if uses > 1 else name
    if (parameter := tracker.parameter()) is not None:
        notes = notes_of(parameter)  # so that twin models are never compared
        notes.label = notes.prefix = tracker.names[set_id]


@functools.lru_cache(maxsize=4096)
def _request(op: int, factor: float, process_set: int, priority: int) -> Request:
    request = Request(Collective.ALLREDUCE, op, process_set=process_set, priority=priority)
    return request.replace(factors=(1 / factor, factor))


@functools.lru_cache(maxsize=64)
def _summary(names: tuple[str, ...]) -> str:
    return arrays.summary(list(names))


def _zeros(parameter: Tensor, sparse_dims: int) -> Tensor:
    if not sparse_dims:
        return torch.zeros_like(parameter, requires_grad=False)
    indices = torch.empty(sparse_dims, 0, dtype=torch.int64, device=parameter.device)
    values = parameter.detach().new_empty(0, *parameter.shape[sparse_dims:])
    return torch.sparse_coo_tensor(indices, values, parameter.shape, check_invariants=False)
