"""The callback that saves a `fit`, stops it on a signal, and resumes it."""

import os
import signal
import sys
import warnings
from collections.abc import Callable
from typing import Any

from byteps_like._arguments import whole_number
from byteps_like._core import collectives, job as _job
from byteps_like._core.operations import Max, Min
from byteps_like._core.positions import Position
from byteps_like._core.process_sets import global_process_set
from byteps_like._core.stopping import listener
from byteps_like._keras import callback_state, keras3
from byteps_like._keras.backend import backend
from byteps_like._keras.dialect import Dialect
from byteps_like._keras.fit import backup_format_1
from byteps_like._keras.fit.callbacks import Broadcasting, Callback, Logs
from byteps_like._keras.fit.rank_state import RankState, warn_of_new_ranks, warn_of_unmatched
from byteps_like._keras.fit.running import callbacks_beside, fit_of, run_last
from byteps_like._keras.model_internals import attach_state, set_first_epoch
from byteps_like._keras.train import tables, weight_check
from byteps_like._keras.train.subclassing import updates_of
from byteps_like._keras.variables import assign, value_of
from byteps_like._training.backups.copies import Copy, Progress
from byteps_like._training.backups.store import Snapshot, Store
from byteps_like._training.backups.transfer import is_root
from byteps_like.errors import UsageError
from byteps_like.tables import Table


class BackingUp(Callback):
    _dialect: Dialect

    def __init__(
        self,
        backup_dir: str | os.PathLike[str],
        save_freq: str | int = "epoch",
        *,
        delete_checkpoint: bool = True,
    ) -> None:
        super().__init__()
        if not os.fspath(backup_dir) or "://" in os.fspath(backup_dir):
            raise UsageError(
                f"backup_dir must be a folder that rank 0 has mounted, not {backup_dir!r}"
            )
        self.backup_dir, self.delete_checkpoint = backup_dir, delete_checkpoint
        self.save_freq = save_freq
        self._period = 0 if save_freq == "epoch" else whole_number("save_freq", save_freq, 1)
        self._epoch = self._step = self._unsaved = 0
        self._undo_epoch_begin: Callable[[], None] | None = None
        self._random_state: dict[str, Any] = {}
        self._has_saved = False

    def set_params(self, params: Any) -> None:
        """Moves this callback last, so the others see a fresh model begin and act before a save."""
        super().set_params(params)
        run_last(self)

    def on_train_begin(self, logs: Logs = None) -> None:
        if not isinstance(self.model, keras3.Model):
            raise UsageError(
                "BackupAndRestore needs Keras 3; with Keras 2, which is tf_keras or the Keras of "
                "TensorFlow 2.15, use that package's own callbacks.BackupAndRestore"
            )
        listener.listen()
        self._fit, self._others = fit_of(self), callbacks_beside(self)
        self._unsaved = 0
        set_first_epoch(self.model, None)
        updates = self._updates = updates_of(self.model.optimizer)
        self._keeps_pace = updates is None or updates.method.keeps_pace
        counters = (each.state for each in self._others if hasattr(each, "counts_epochs"))
        self._elastic_state = next(counters, None)
        with self._dialect.errors():
            self._store = Store(self.backup_dir)
            if _job.is_elastic():
                self._restore_once()
            else:
                self._restore()

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._epoch, self._step = epoch, 0
        undo, self._undo_epoch_begin = self._undo_epoch_begin, None
        if undo is not None:
            undo()
            self._step = self._fit.steps_done

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        # A DataLoader draws a number as it is opened, which a resumed epoch does a second time.
        resumed, self._random_state = self._random_state, {}
        backend.set_random_state(resumed)

    def on_batch_end(self, batch: int, logs: Logs = None) -> None:
        self._unsaved += batch + 1 - self._step
        self._step = batch + 1
        if self._keeps_pace and self._is_between_updates():
            self._pause(self._epoch, self._step, is_due=0 < self._period <= self._unsaved)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self._random_state = {}
        self._pause(epoch + 1, 0, is_due=self._period == 0 or not self._keeps_pace)

    def on_train_end(self, logs: Logs = None) -> None:
        set_first_epoch(self.model, None)
        listener.stop_listening()
        _job.training.backups_read.discard(os.fspath(self.backup_dir))
        if self.delete_checkpoint:
            self._store.delete()

    def _is_between_updates(self) -> bool:
        if self._updates is None or self._updates.passes == 1:
            return True
        attach_state(self.model)
        return self._updates.is_between_updates()

    def _pause(self, epoch: int, step: int, is_due: bool) -> None:
        with self._dialect.errors():
            received = listener.vote()
            if received or is_due:
                self._save(epoch, step)
        # An elastic job goes on without the ranks that were told to stop.
        if received and (listener.received or not _job.is_elastic()):
            if is_root() or _job.is_elastic():
                print(
                    f"\nbyteps_like: stopped on {signal.Signals(received).name}, and saved step "
                    f"{step} of epoch {epoch + 1}; run the job again to go on",
                    file=sys.stderr,
                )
            listener.stop_listening()
            # What follows `fit` is meant for a trained model.
            raise SystemExit(128 + received)

    def _save(self, epoch: int, step: int) -> None:
        self._unsaved = 0
        if self._elastic_state is not None:  # `fit` may count from the last reset
            epoch = self._elastic_state.epoch
        position = self._fit.position()

        def take_snapshot() -> Snapshot:
            state = RankState(self.model, self._others)
            self._warn_of_unsaved_parts(state)
            stored = None if position is None else list(position)
            builds = state.model_state.builds()
            progress = Progress(epoch, step, _job.size(), stored, builds, backend=backend.name)
            arrays = state.arrays(with_metrics=step > 0)
            return Snapshot(progress, arrays, state.streams(), self._tables())

        self._store.save(take_snapshot)

    def _tables(self) -> list[Table]:
        backend.finish_steps()
        layers = tables.layers_among(self.model.weights).values()
        return list({each.table.name: each.table for each in layers}.values())

    def _warn_of_unsaved_parts(self, state: RankState) -> None:
        if is_root() and not self._has_saved and (parts := state.unsaved_parts()):
            warnings.warn(
                f"A backup cannot hold {', '.join(parts)}, so a resumed run would differ. Make "
                "each trained variable an attribute of the model, and use Keras's optimizers.",
                stacklevel=1,
            )
        self._has_saved = True

    def _restore_once(self) -> None:
        """Restores only at an elastic job's start, since after a reset the job has newer state."""
        training, folder = _job.training, os.fspath(self.backup_dir)
        if not collectives.push_pull(int(folder in training.backups_read), "backup", Max):
            self._restore()
            training.keep()
            training.commit += 1
        training.backups_read.add(folder)

    def _restore(self) -> None:
        if (copy := self._store.find()) is None:
            return
        model, progress = self.model, copy.progress
        with self._store.failure("load", "build the model before fit").together():
            self._build_model()
        if copy.format == 1:
            backup_format_1.restore(self._store, copy, model, self._others, self._dialect)
        else:
            self._load(copy)
        if own_tables := self._tables():
            self._store.load_tables(copy, own_tables)
        if is_root():
            callback_state.warn_of_lost_best_weights(self._others)
            self._fit.warn_of_other_data(progress.epoch)
            self._fit.warn_of_other_order(progress)

        has_stopped = callback_state.has_stopped(self._others)
        has_ended = collectives.push_pull(int(has_stopped), "backup", Max)
        set_first_epoch(model, self.params["epochs"] if has_ended else progress.epoch)
        if self._elastic_state is not None:
            self._elastic_state.epoch = progress.epoch
        position = None if progress.position is None else Position(*progress.position)
        self._fit.resume(progress.step, progress.size, position)
        self._undo_epoch_begin = self._keeping_state() if progress.step else None
        self._random_state = backend.random_state() if progress.step else {}
        for callback in self._others:
            if isinstance(callback, Broadcasting):
                callback.broadcast_done = True  # it would overwrite each rank's own state

    def _build_model(self) -> None:
        """Builds the model without its optimizer, which the backup may have built otherwise."""
        attributes: Any = vars(self.model)
        optimizer, attributes["optimizer"] = self.model.optimizer, None
        try:
            self._fit.build()
        except Exception:
            if not self.model.weights:  # or it has no `call`, and its parts are built
                raise
        finally:
            attributes["optimizer"] = optimizer

    def _load(self, copy: Copy) -> None:
        progress, saved = copy.progress, self._store.load(copy)
        state = RankState(self.model, self._others)
        failure = self._store.failure("load", "resume with the model that wrote it")
        with failure.together():
            chosen, unmatched = state.prepare(progress, saved)
        index, size = _job.current().index, _job.size()
        if (first := collectives.push_pull(index if unmatched else size, "backup", Min)) < size:
            # What the backup lacks must still be the same on all ranks.
            state.model_state.broadcast(0, self._dialect)
            if first == index:
                warn_of_unmatched(unmatched)
        with failure.together():
            state.load(chosen)
        weight_check.note_broadcast(state.model_state.listed(), global_process_set, None)

        streams = state.streams(each["variable"] for each in progress.compressed)
        has_feedback = self._store.compressors.write(progress, streams, saved.own or {})
        lost = [] if has_feedback else ["the compressors' feedback and momentum"]
        if is_root() and (lost := lost + state.lost_at_another_size(progress, saved)):
            warnings.warn(
                f"The backup is of {progress.size} workers in {len(progress.nodes)} nodes, and "
                f"this job goes on without {' and without '.join(lost)}. Resume with "
                f"{progress.size} workers in the same nodes to go on exactly.",
                stacklevel=1,
            )
        if state.model_state.local():
            warn_of_new_ranks(progress.size)

    def _keeping_state(self) -> Callable[[], None]:
        """Returns a function that undoes what beginning a resumed epoch a second time changes.

        Keras resets the metrics, and a callback may change the rate or any other variable.
        """
        variables = RankState(self.model, self._others).variables().values()
        values = [(each, value_of(each)) for each in variables]
        figures = [(each, callback_state.figures_of(each)) for each in self._others]

        def undo() -> None:
            for variable, value in values:
                assign(variable, value)
            for callback, own in figures:
                vars(callback).update(own)

        return undo
