"""A running `fit`, of which Keras tells its callbacks too little."""

import inspect
import traceback
import warnings
import weakref
from collections.abc import Callable
from typing import Any

from byteps_like._core import job as _job
from byteps_like._core.positions import Position
from byteps_like._keras.backend import backend
from byteps_like._keras.data.kinds import Evened, Sharded, check_samplers, cursors_in, samplers_in
from byteps_like._keras.feed_internals import feed_of
from byteps_like._keras.fit.catching_up import TrainedModel
from byteps_like._keras.fit.epoch_length import EpochLength
from byteps_like._keras.fit.stop_vote import FitStopVote
from byteps_like._keras.internals import locals_of, replaces
from byteps_like._keras.model_internals import build_on, last_step_of
from byteps_like._keras.train.subclassing import updates_of
from byteps_like._keras.versions import is_layer
from byteps_like._training.backups.copies import Progress
from byteps_like._training.data.sharding import exactly

_running: weakref.WeakKeyDictionary[Any, "Fit"] = weakref.WeakKeyDictionary()  # by callback list


def list_of(callback: Any) -> Any:
    """The CallbackList that is calling this callback, or None."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        owner = frame.f_locals.get("self")
        listed = getattr(owner, "callbacks", None)
        if isinstance(listed, list) and any(each is callback for each in listed):
            return owner
    return None


def callbacks_beside(callback: Any) -> list[Any]:
    return list(getattr(list_of(callback), "callbacks", [callback]))


def run_last(callback: Any) -> None:
    """Moves a callback to the end from `set_params`, in a new list, since Keras is iterating."""
    if (owner := list_of(callback)) is not None:
        owner.callbacks = [*(each for each in owner.callbacks if each is not callback), callback]


def fit_of(callback: Any) -> "Fit":
    """The running `fit` that calls this callback. It is known from `on_train_begin` on."""
    return _running.get(list_of(callback) or callback) or Fit(callback.model)


class Fit:
    """Keeps sharded data at `fit`'s epoch and step, and can begin an epoch in its middle."""

    def __init__(self, model: Any) -> None:
        known = {} if model is None else locals_of("fit", model)
        self._data = data = known.get("x")
        self._model: Any = None if model is None else weakref.proxy(model)
        self.shard = data if isinstance(data, Sharded) else None
        self._sharder = data.sharder if isinstance(data, Evened) else None
        self._cursor = self._sharder if self.shard is None else self.shard.sampler
        self._last_epoch = known.get("epochs", 0) - 1
        # Then one iterator runs on through the epochs.
        whole = None if self.shard is None else self.shard.length()
        self._is_continuous = known.get("steps_per_epoch") not in (None, whole)
        self._feed = feed = feed_of(known)
        if feed.dataset is not None and self.shard is None and not self._is_continuous:
            own = feed.dataset
            if (evened := backend.data.evened_if_needed(own)) is not own:
                feed.replace(evened)
        # There a shard's errors can be explained, and no rank runs a part of a step at the end.
        if self.shard is not None or (_job.has_peers() and feed.steps() is None):
            feed.fetch_outside_graph()
        self._length = EpochLength(model, feed) if known else None
        self._has_begun = self._is_in_step = False
        is_shared = is_layer(model) and _job.has_peers()
        self._trained_model = TrainedModel(model) if is_shared else None
        self._stop_vote = FitStopVote(self._model) if is_shared and known else None
        self._skipped = self.steps_done = self._epoch = 0
        if is_shared and (updates := updates_of(getattr(model, "optimizer", None))) is not None:
            updates.before_stateless_steps()

    def build(self) -> None:
        """Builds the model as the first step would. A failure is ignored if it is built already."""
        if backend.name != "tensorflow":  # Keras has done so before any callback
            return
        model, data = self._model, self._feed.batches()
        try:
            with exactly(samplers_in(self._data)):  # so that this look moves nothing
                batch = data.look() if isinstance(data, Evened) else next(iter(data))
                build_on(model, batch)
        except Exception:
            if not model.built:
                raise

    def position(self) -> Position | None:
        return None if self._cursor is None else self._cursor.position

    def resume(self, step: int, size: int, position: Position | None) -> None:
        """Resumes an epoch that ran for `step` steps, in a job of `size`, up to `position`."""
        self._skipped = step * size // _job.size()
        if self._cursor is not None and position is not None:
            self._cursor.seek(position)

    def warn_of_other_data(self, epoch: int) -> None:
        """Warns if a run that resumes in this epoch gets other batches than an undisturbed one.

        Reading all earlier epochs again would make them the same, but could take hours.
        """
        data, steps = self._feed.dataset, self._feed.steps()
        if epoch == 0 or data is None:
            return
        if self._is_continuous and not cursors_in(data) and int(data.cardinality()) != steps:
            warnings.warn(
                "With steps_per_epoch the data runs on through the epochs, but this resumed run "
                f"reads it from its start again, not after the {epoch * (steps or 0)} batches of "
                "the earlier epochs. Use shard_data, whose place a backup keeps.",
                stacklevel=1,
            )
        elif backend.data.has_seeded_shuffle(data):
            warnings.warn(
                "A backup cannot hold the state of Dataset.shuffle, so this resumed run has other "
                "orders than an undisturbed one. For the same weights, let shard_data shuffle.",
                stacklevel=1,
            )

    def warn_of_other_order(self, progress: Progress) -> None:
        """Warns if the rest of a resumed epoch is shuffled otherwise than its start was."""
        cursor, writers = self._cursor, {progress.backend, backend.name}
        is_by_index = self.shard is not None and self.shard.sampler.has_indices
        is_crossing = len(writers) > 1 and "tensorflow" in writers
        is_within = progress.position is not None and any(progress.position[1:])
        if is_crossing and is_within and cursor is not None and cursor.shuffles and not is_by_index:
            warnings.warn(
                f"The backup is from the middle of an epoch on {progress.backend}, whose buffer "
                f"shuffles otherwise than that on {backend.name}. So this one epoch repeats some "
                "records and leaves out others. Change the back end at the end of an epoch.",
                stacklevel=1,
            )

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
        if self.steps_done and self._feed.is_current:
            self.build()  # Keras reads the metrics even if no step is left
            self._feed.skip_steps(self.steps_done, reads_them=self._cursor is None)

    def begin_step(self, _: int) -> None:
        if self._trained_model is not None:
            self._trained_model.begin_step()

    def run_step(self) -> None:
        """Marks the start of the step itself, after the callbacks' `on_train_batch_begin`."""
        self._is_in_step = True
        if self._stop_vote is not None:
            self._stop_vote.begin_step()

    def end_step(self, batch: int) -> None:
        step, self._is_in_step = last_step_of(self._model, batch), False
        if self._stop_vote is not None:
            backend.finish_steps()
            self._stop_vote.end_step()
        if self.shard is not None:
            steps = step + 1 - self.steps_done if self._feed.is_current else 1
            self.shard.count_steps(steps, self._is_continuous)
        self.steps_done = step + 1

    def after_step(self) -> None:
        if self._length is None:
            return
        left = self._length.steps_left(self.steps_done, self._model.stop_training)
        if self._stop_vote is not None and self._length.is_told:
            self._stop_vote.after_step(left, self._epoch >= self._last_epoch)

    def begin_validation(self, model: Any) -> None:
        self._end_steps()
        known = locals_of("evaluate", model)
        if isinstance(known.get("x"), Evened):
            feed_of(known).forget_length()

    def end_epoch(self, _: int) -> None:
        self._end_steps()
        if self.shard is not None and not self._is_continuous:
            self.shard.sampler.finish_epoch()

    def after_epoch(self) -> None:
        if self._stop_vote is not None:
            self._stop_vote.after_epoch()

    def end(self) -> None:
        if self._trained_model is not None:
            self._trained_model.end_fit()

    def _begin_pass(self, epoch: int) -> int:
        """Begins an epoch of the sharded data, and returns how many of its steps are done."""
        if self.shard is None:
            assert self._sharder is not None
            self._sharder.begin_epoch(epoch)
            return self._sharder.steps_done()
        self.shard.sampler.follow(self.shard.step, epoch)
        left = self.shard.steps(self.shard.sampler.position.offset)
        if self._feed.is_legacy:  # it would end `fit` at a short epoch
            self._feed.end_after(left)
        return self.shard.steps() - left

    def _end_steps(self) -> None:
        """Corrects the count of steps: on data of unknown length, Keras begins one too many."""
        if self._is_in_step and _job.running is not None:
            _job.running.monitor.count_steps(self.steps_done)
        self._is_in_step = False


def follow_fits(package: Any) -> None:
    """Patches Keras's CallbackList to drive a `Fit`, so that no callback has to be listed."""
    callback_list = package.callbacks.CallbackList

    @replaces(callback_list, "on_train_begin")
    def begin_training(stock: Any, callbacks: Any, logs: Any = None) -> Any:
        _running[callbacks] = Fit(callbacks.model)
        return stock(callbacks, logs)

    @replaces(callback_list, "on_train_end")
    def end_training(stock: Any, callbacks: Any, logs: Any = None) -> Any:
        result = stock(callbacks, logs)
        if (fit := _running.get(callbacks)) is not None:
            fit.end()
        return result

    @replaces(callback_list, "on_test_begin")
    def begin_validation(stock: Any, callbacks: Any, logs: Any = None) -> Any:
        if (fit := _running.get(callbacks)) is not None:
            fit.begin_validation(callbacks.model)
        return stock(callbacks, logs)

    def tell(name: str, before: Callable[[Fit, int], None], after: Callable[[Fit], None]) -> None:
        @replaces(callback_list, name)
        def call(stock: Any, callbacks: Any, *args: Any, **kwargs: Any) -> Any:
            if not args or (fit := _running.get(callbacks)) is None:
                return stock(callbacks, *args, **kwargs)
            before(fit, int(args[0]))
            result = stock(callbacks, *args, **kwargs)
            after(fit)
            return result

    tell("on_epoch_begin", Fit.begin_epoch, lambda _: None)
    tell("on_train_batch_begin", Fit.begin_step, Fit.run_step)
    tell("on_train_batch_end", Fit.end_step, Fit.after_step)
    tell("on_epoch_end", Fit.end_epoch, Fit.after_epoch)
