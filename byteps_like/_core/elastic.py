"""Elastic training: state that can be committed, and the loop that outlives a membership."""

import copy
import functools
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, Concatenate, ParamSpec, TypeVar

import numpy as np

from byteps_like._core import collectives, job as _job, lifecycle, objects, positions
from byteps_like._core.arrays import begin
from byteps_like._core.operations import Max, Min
from byteps_like._core.tables import recovery as tables
from byteps_like._log import logger
from byteps_like._native import Collective, Request
from byteps_like.errors import DeadlockError, DivergenceError, JobError, MismatchError, UsageError

_P = ParamSpec("_P")
_T = TypeVar("_T")
_S = TypeVar("_S", bound="State")

# What TensorFlow and JAX turn a JobError into. By name, since this module must not import them.
_OP_ERRORS = (
    *("InternalError", "UnknownError", "DeadlineExceededError"),
    *("JaxRuntimeError", "XlaRuntimeError"),
)


# With the same members and from the same commit. Then the fault is the program's.
_MOST_ATTEMPTS = 3


class HorovodInternalError(RuntimeError):
    """A collective has failed. Raised inside `run`, it goes back to the last commit."""


class HostsUpdatedInterrupt(RuntimeError):
    """The job's membership is about to change."""

    def __init__(self, skip_sync: bool = False) -> None:
        super().__init__(skip_sync)
        self.skip_sync = skip_sync


class State:
    """What survives a change of membership. A subclass has `save`, `restore` and `sync`."""

    _table_marks: tables.Marks = tables.NO_MARKS

    def __init__(self, bcast_object: Any = None, get_rank: Any = None) -> None:
        self._bcast_object = bcast_object or objects.broadcast_object
        self._rank = get_rank or _job.rank
        self._reset_callbacks: list[Callable[[], object]] = []

    def register_reset_callbacks(self, callbacks: Iterable[Callable[[], object]]) -> None:
        """Adds functions that are called, without arguments, once a new membership has formed."""
        self._reset_callbacks.extend(callbacks)

    def on_reset(self) -> None:
        self.reset()
        for callback in self._reset_callbacks:
            callback()

    def commit(self) -> None:
        """Keeps a copy to go back to, and lets processes come and go. Every rank calls it."""
        _save(self)
        _job.training.commit += 1
        self.check_host_updates()

    def check_host_updates(self) -> None:
        """Raises HostsUpdatedInterrupt, on every rank, if the membership should change."""
        job = _job.current()
        if not job.settings.is_elastic:
            return
        has_news = job.member.is_outdated()
        if not _job.is_asynchronous():
            has_news = bool(collectives.push_pull(int(has_news), "commit", Max))
        if has_news:
            raise HostsUpdatedInterrupt(False)

    def save(self) -> None:
        """Keeps a copy."""
        raise NotImplementedError

    def restore(self) -> None:
        """Goes back to that copy."""
        raise NotImplementedError

    def sync(self) -> None:
        """Gives every rank the state of rank 0, which has the newest commit."""
        raise NotImplementedError

    def reset(self) -> None:
        """Called when a new membership has formed. A subclass may override it."""

    def _settle(self) -> None:
        """In asynchronous mode, takes the servers' weights once all ranks have finished."""

    def _pull(self) -> None:
        """In asynchronous mode, takes the servers' weights as they are."""


class ObjectState(State):
    """Each keyword becomes an attribute that is saved, restored and synced.

    So is the position of any `shard_data`, and so are the tables.
    """

    def __init__(self, bcast_object: Any = None, get_rank: Any = None, **values: Any) -> None:
        super().__init__(bcast_object, get_rank)
        if taken := [name for name in values if hasattr(self, name)]:
            raise UsageError(f"the state has a {taken[0]!r} of its own; choose another name")
        self._names = list(values)
        vars(self).update(values)
        ObjectState.save(self)

    def save(self) -> None:
        self._saved = copy.deepcopy(self._values()), positions.current()
        self._table_marks = tables.keep()

    def restore(self) -> None:
        tables.go_back(self._table_marks)
        self._take(*copy.deepcopy(self._saved))

    def sync(self) -> None:
        self._take(*self._bcast_object((self._values(), positions.current())))
        ObjectState.save(self)

    def _values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._names}

    def _take(self, values: dict[str, Any], places: positions.Positions) -> None:
        vars(self).update(values)
        positions.go_to(places)


def run(func: Callable[Concatenate[_S, _P], _T]) -> Callable[Concatenate[_S, _P], _T]:
    """Makes `func(state, ...)` begin again, from the last commit, in each new membership."""

    @functools.wraps(func)
    def elastic(state: _S, /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        results: list[_T] = []  # once this rank has come to the end
        is_new = must_restore = _job.training.has_finished = False
        _job.training.keep = functools.partial(_save, state)
        _save(state)  # it may have changed since it was made
        attempts, name_uses = Counter[tuple[int, str]](), _job.training.name_uses.copy()
        while True:
            try:
                if is_new:
                    state.on_reset()
                # A rank may fail in the very last exchange, after others have passed it and gone.
                if not collectives.push_pull(len(results), "elastic", Min):
                    results.clear()
                    if must_restore:
                        _restore(state)
                    _synchronize(state)
                    # A new rank runs `func` for the first time, and must come to the same names.
                    _job.training.name_uses = name_uses.copy()
                    results.append(func(state, *args, **kwargs))
                    _wait_for_the_others(state)
                _job.training.has_finished = True
                return results[0]
            except HostsUpdatedInterrupt:
                must_restore = has_failed = False
            except Exception as error:
                if not _ends_the_membership(error):
                    raise
                attempt = _job.training.commit, str(_job.current().member.roster.labels)
                attempts = Counter({attempt: attempts[attempt] + 1})
                if attempts[attempt] == _MOST_ATTEMPTS:
                    raise
                must_restore = has_failed = True
                _explain(error)
            if must_restore and not results:
                _restore(state)  # before the reset callbacks, which may change what it restores
                must_restore = False
            if _job.is_asynchronous() and _job.is_elastic() and not must_restore:
                _take_the_weights_along(state)
            if has_failed and _job.is_elastic():
                # Leaving in good order would wait for the exchanges that have begun.
                _job.worker().abort("went back to its last commit")
            lifecycle.rejoin()
            is_new = True

    return elastic


def _save(state: State) -> None:
    marks = tables.keep()  # first, since it may fail; also if the class is the program's own
    state.save()
    state._table_marks = marks


def _restore(state: State) -> None:
    with tables.going_back(state._table_marks):
        state.restore()


def _synchronize(state: State) -> None:
    """Takes rank 0's state. A rank reports its old commit until it has all of the new state."""
    newest = int(collectives.broadcast(np.int64(_job.training.commit), 0, "elastic"))
    tables.recover()
    state.sync()
    _save(state)
    _job.training.commit = max(newest, 1)


def _wait_for_the_others(state: State) -> None:
    """Waits until all have finished, since a late failure makes this rank repeat its steps."""
    if _job.is_elastic():
        state._settle()
        collectives.barrier()


def _ends_the_membership(error: Exception) -> bool:
    if isinstance(error, HorovodInternalError):
        if not isinstance(error.__cause__, JobError):
            return True  # the program has raised it
        error = error.__cause__
    # These are the program's own faults, and going back to a commit would only repeat them.
    is_own = isinstance(error, MismatchError | DivergenceError | DeadlockError)
    is_of_job = isinstance(error, JobError) and not is_own
    may_be = is_of_job or type(error).__name__ in _OP_ERRORS
    return may_be and _job.is_elastic() and _job.worker().has_lost_a_peer()


def _take_the_weights_along(state: State) -> None:
    """Without waiting for the others, who may be waiting for this rank.

    Each draws a number after its last update, and then pulls. So the highest number has all
    updates, and counts as the newest commit.
    """
    try:
        number = begin(Request(Collective.UPDATE), "leaving", np.ones(1, np.int64)).wait()
        state._pull()
    except Exception as error:
        if not _ends_the_membership(error):
            raise
        state.restore()  # a server is gone
        return
    state.save()
    _job.training.commit = (_job.current().member.roster.generation << 40) + int(number[0])


def _explain(error: Exception) -> None:
    lines = str(error).strip().splitlines() or [type(error).__name__]
    cause = next(
        (line for line in lines if "failed: " in line or "cannot complete" in line), lines[0]
    )
    logger.warning("going back to the last commit: %s", cause.strip())
