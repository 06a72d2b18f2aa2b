"""A running `fit`, of which Keras tells its callbacks too little."""

import functools
import inspect
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from byteps_like._core import job as _job
from byteps_like._core.positions import Position
from byteps_like._keras.internals import Feed
from byteps_like._keras.versions import is_layer, with_each_keras
from byteps_like._training.data.sharding import exactly
from byteps_like.tensorflow._data.even_data import EvenDataset
from byteps_like.tensorflow._data.sharding import (
    ShardedDataset,
    check_samplers,
    cursors_in,
    evened_if_needed,
    samplers_in,
)
from byteps_like.tensorflow._fit.catching_up import Trainee
from byteps_like.tensorflow._fit.epoch_length import EpochLength
from byteps_like.tensorflow._fit.stop_vote import Lockstep

_running: weakref.WeakKeyDictionary[Any, "Fit"] = weakref.WeakKeyDictionary()  # by callback list


def locals_of(method: str, model: Any) -> dict[str, Any]:
    """Of Keras's own call, which is the innermost; empty if there is none."""
    frame = inspect.currentframe()
    while frame is not None:
        is_keras = str(frame.f_globals.get("__name__")).startswith(("keras.", "tf_keras."))
        if is_keras and frame.f_code.co_name == method and frame.f_locals.get("self") is model:
            return dict(frame.f_locals)
        frame = frame.f_back
    return {}


def list_of(callback: Any) -> Any:
    """The list that is calling it, or None."""
    frame = inspect.currentframe()
    while frame is not None:
        owner = frame.f_locals.get("self")
        listed = getattr(owner, "callbacks", None)
        if isinstance(listed, list) and any(each is callback for each in listed):
            return owner
        frame = frame.f_back
    return None


def callbacks_beside(callback: Any) -> list[Any]:
    return list(getattr(list_of(callback), "callbacks", [callback]))


def run_last(callback: Any) -> None:
    """From `set_params`. The list is replaced, since Keras is going through it."""
    if (owner := list_of(callback)) is not None:
        owner.callbacks = [*(each for each in owner.callbacks if each is not callback), callback]


def fit_of(callback: Any) -> "Fit":
    """From `on_train_begin` on."""
    return _running.get(list_of(callback) or callback) or Fit(callback.model)


class Fit:
    """Keeps sharded data at `fit`'s epoch and step, and can begin an epoch in its middle."""

    def __init__(self, model: Any) -> None:
        known = locals_of("fit", model)
        self._data = data = known.get("x")
        self._model: Any = None if model is None else weakref.proxy(model)
        self.shard = data if isinstance(data, ShardedDataset) else None
        self._dealer = data.dealer if isinstance(data, EvenDataset) else None
        self._cursor = self._dealer if self.shard is None else self.shard.sampler
        self._epochs: Any = known.get("epoch_iterator")  # Keras 3's
        self._legacy_epochs: Any = known.get("data_handler")  # tf_keras's
        self._last_epoch = known.get("epochs", 0) - 1
        # Then one iterator runs on through the epochs.
        whole = None if self.shard is None else int(self.shard.cardinality())
        self._is_continuous = known.get("steps_per_epoch") not in (None, whole)
        feed = Feed(known)
        if feed.dataset is not None and self.shard is None and not self._is_continuous:
            feed.replace(evened_if_needed(feed.dataset))
        self._length = EpochLength(model, feed) if known else None
        self._has_begun = self._is_in_step = False
        is_shared = is_layer(model) and _job.has_peers()
        self._trainee = Trainee(model) if is_shared else None
        self._lockstep = Lockstep(self._model) if is_shared and known else None
        self._skipped = self.steps_done = self._epoch = 0

    def build(self) -> None:
        """What the first step would. A custom step may not allow it, and is built by then."""
        model, data = self._model, self._epochs._get_iterator()
        try:
            with exactly(samplers_in(self._data)):  # so that this look moves nothing
                batch = data.look() if isinstance(data, EvenDataset) else next(iter(data))
                model._symbolic_build(data_batch=batch)
        except Exception:
            if not model.built:
                raise

    def position(self) -> Position | None:
        return None if self._cursor is None else self._cursor.position

    def resume(self, step: int, size: int, position: Position | None) -> None:
        """The first epoch had run for `step` steps, in a job of `size`, and reached `position`."""
        self._skipped = step * size // _job.size()
        if self._cursor is not None and position is not None:
            self._cursor.seek(position)

    def begin_epoch(self, epoch: int) -> None:
        is_first, self._has_begun, self._epoch = not self._has_begun, True, epoch
        if is_first and _job.has_peers():
            check_samplers(self._data)
        if self._length is not None:
            self._length.begin_epoch()
        if self._cursor is None:
            for cursor in cursors_in(self._data) if is_first and epoch > 0 else ():
                cursor.seek(Position(epoch))
        elif not self._is_continuous:
            # The steps that are left keep their numbers, which rate schedules go by.
            self._skipped = self._begin_pass(epoch)
        elif is_first and self.shard is not None:
            self.shard.sampler.follow(self.shard.step)
        self.steps_done, self._skipped = self._skipped, 0
        if self.steps_done and self._epochs is not None:
            self.build()  # Keras reads the metrics even if no step is left
            self._epochs._enumerate_iterator = functools.partial(
                self._rest_of_epoch, self.steps_done
            )

    def begin_step(self, _: int) -> None:
        if self._trainee is not None:
            self._trainee.begin_step()

    def run_step(self) -> None:
        """The callbacks have had their turn."""
        self._is_in_step = True
        if self._lockstep is not None:
            self._lockstep.begin_step()

    def end_step(self, step: int) -> None:
        self._is_in_step = False
        if self._lockstep is not None:
            self._lockstep.end_step()
        if self.shard is not None:
            steps = step + 1 - self.steps_done if self._epochs is not None else 1
            self.shard.count_steps(steps, self._is_continuous)
        self.steps_done = step + 1

    def after_step(self) -> None:
        if self._length is None:
            return
        left = self._length.steps_left(self.steps_done, self._model.stop_training)
        if self._lockstep is not None and self._length.is_told:
            self._lockstep.after_step(left, self._epoch >= self._last_epoch)

    def begin_validation(self, model: Any) -> None:
        self._end_steps()
        known = locals_of("evaluate", model)
        if isinstance(known.get("x"), EvenDataset):
            Feed(known).forget_length()

    def end_epoch(self, _: int) -> None:
        self._end_steps()
        if self.shard is not None and not self._is_continuous:
            self.shard.sampler.finish_epoch()

    def after_epoch(self) -> None:
        if self._lockstep is not None:
            self._lockstep.after_epoch()

    def end(self) -> None:
        if self._trainee is not None:
            self._trainee.end_fit()

    def _begin_pass(self, epoch: int) -> int:
        """Returns the steps of it that are done."""
        if self.shard is None:
            assert self._dealer is not None
            self._dealer.begin_epoch(epoch)
            return self._dealer.steps_done()
        self.shard.sampler.follow(self.shard.step, epoch)
        left = self.shard.steps(self.shard.sampler.position.offset)
        if self._legacy_epochs is not None:  # it would end `fit` at a short epoch
            self._legacy_epochs._inferred_steps = left
        return self.shard.steps() - left

    def _end_steps(self) -> None:
        """On data of unknown length, Keras begins one step more than there is."""
        if self._is_in_step and _job.running is not None:
            _job.running.monitor.count_steps(self.steps_done)
        self._is_in_step = False

    def _rest_of_epoch(self, skipped: int) -> Iterator[Any]:
        epochs = self._epochs
        del epochs._enumerate_iterator
        at_once, steps = epochs.steps_per_execution, epochs._enumerate_iterator()
        for _, _, iterator in itertools.islice(steps, skipped // at_once):
            # A shard begins at its position by itself.
            for _ in range(at_once if self._cursor is None else 0):
                iterator.get_next_as_optional()
        ahead = skipped % at_once if self._cursor is not None else 0
        for first, last, iterator in steps:
            yield first + ahead, last + ahead, iterator


def follow_fits() -> None:
    with_each_keras(_follow)


def _follow(package: Any) -> None:
    """Neither sharded data nor the comparison of weights has a callback, so the list tells them."""
    callback_list = package.callbacks.CallbackList
    begin, end = callback_list.on_train_begin, callback_list.on_train_end
    begin_test = callback_list.on_test_begin

    @functools.wraps(begin)
    def on_train_begin(callbacks: Any, logs: Any = None) -> Any:
        _running[callbacks] = Fit(callbacks.model)
        return begin(callbacks, logs)

    @functools.wraps(end)
    def on_train_end(callbacks: Any, logs: Any = None) -> Any:
        result = end(callbacks, logs)
        if (fit := _running.get(callbacks)) is not None:
            fit.end()
        return result

    @functools.wraps(begin_test)
    def on_test_begin(callbacks: Any, logs: Any = None) -> Any:
        if (fit := _running.get(callbacks)) is not None:
            fit.begin_validation(callbacks.model)
        return begin_test(callbacks, logs)

    def tell(name: str, before: Callable[[Fit, int], None], after: Callable[[Fit], None]) -> None:
        hook = getattr(callback_list, name)

        @functools.wraps(hook)
        def call(callbacks: Any, *args: Any, **kwargs: Any) -> Any:
            if not args or (fit := _running.get(callbacks)) is None:
                return hook(callbacks, *args, **kwargs)
            before(fit, int(args[0]))
            result = hook(callbacks, *args, **kwargs)
            after(fit)
            return result

        setattr(callback_list, name, call)

    callback_list.on_train_begin, callback_list.on_train_end = on_train_begin, on_train_end
    callback_list.on_test_begin = on_test_begin
    tell("on_epoch_begin", Fit.begin_epoch, lambda _: None)
    tell("on_train_batch_begin", Fit.begin_step, Fit.run_step)
    tell("on_train_batch_end", Fit.end_step, Fit.after_step)
    tell("on_epoch_end", Fit.end_epoch, Fit.after_epoch)
