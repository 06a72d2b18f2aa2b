"""The callback that saves a `fit`, stops it on a signal, and resumes it."""

import contextlib
import json
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from byteps_like import _collectives, _job
from byteps_like._arguments import whole_number
from byteps_like._operations import Max
from byteps_like._sharding import Position
from byteps_like._stopping import listener
from byteps_like.errors import UsageError
from byteps_like.tensorflow import _optimizer_state
from byteps_like.tensorflow._attributes import layers_of
from byteps_like.tensorflow._backup_folder import (
    BUILDS,
    PROGRESS,
    WEIGHTS,
    BackupFolder,
    Progress,
    own_file,
)
from byteps_like.tensorflow._callbacks import Broadcasting, Callback, Logs
from byteps_like.tensorflow._dialect import Dialect
from byteps_like.tensorflow._fit import callbacks_beside, fit_of, run_last
from byteps_like.tensorflow._grafting import updates_of
from byteps_like.tensorflow._keras_internals import HAS_SWAPPED
from byteps_like.tensorflow._model_state import ModelState
from byteps_like.tensorflow._rank_state import RankState
from byteps_like.tensorflow._variables import assign, is_variable, value_of

# Of EarlyStopping, ReduceLROnPlateau, ModelCheckpoint and SwapEMAWeights.
_REMEMBERED = ("best", "best_epoch", "wait", "cooldown_counter", HAS_SWAPPED)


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
        self._folder = BackupFolder(Path(backup_dir))
        self._epoch = self._step = self._unsaved = 0
        self._interrupted: tuple[Progress, bytes, list[tuple[Any, Any]]] | None = None

    def set_params(self, params: Any) -> None:
        """It runs last: the others see a fresh model begin, and have acted before a save."""
        super().set_params(params)
        run_last(self)

    def on_train_begin(self, logs: Logs = None) -> None:
        if not isinstance(self.model, keras.Model):
            raise UsageError("BackupAndRestore needs Keras 3; with tf_keras, use that one's own")
        listener.listen()
        self._fit, self._others = fit_of(self), callbacks_beside(self)
        self._unsaved, self.model._initial_epoch = 0, None
        updates = self._updates = updates_of(self.model.optimizer)
        self._keeps_pace = updates is None or updates.method.keeps_pace
        counters = (each.state for each in self._others if hasattr(each, "counts_epochs"))
        self._elastic_state = next(counters, None)
        with self._dialect.as_tensorflow_errors():
            if _job.is_elastic():
                self._restore_once()
            else:
                self._restore()

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._epoch, self._step = epoch, 0
        if self._interrupted is None:
            return
        # Keras has reset the metrics, and a scheduler may have changed the rate a second time.
        (progress, own, rates), self._interrupted = self._interrupted, None
        RankState(ModelState(self.model)).unpack(own, progress.size, ("metric",))
        for variable, rate in rates:
            assign(variable, rate)
        self._step = self._fit.steps_done

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        self._unsaved += batch + 1 - self._step
        self._step = batch + 1
        if self._keeps_pace and (self._updates is None or self._updates.is_between_updates()):
            self._pause(self._epoch, self._step, is_due=0 < self._period <= self._unsaved)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self._pause(epoch + 1, 0, is_due=self._period == 0 or not self._keeps_pace)

    def on_train_end(self, logs: Logs = None) -> None:
        self.model._initial_epoch = None
        listener.stop_listening()
        _job.training.backups_read.discard(os.fspath(self.backup_dir))
        if self.delete_checkpoint and _job.current().index == 0:
            self._folder.delete()

    def _pause(self, epoch: int, step: int, is_due: bool) -> None:
        with self._dialect.as_tensorflow_errors():
            received = listener.vote()
            if received or is_due:
                self._save(epoch, step)
        # An elastic job goes on without the ranks that were told to stop.
        if received and (listener.received or not _job.is_elastic()):
            if _job.current().index == 0 or _job.is_elastic():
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
        state = ModelState(self.model)
        own = RankState(state).pack()
        archives = _move([own, *[b""] * (_job.size() - 1)])
        position = self._fit.position()
        progress = Progress(epoch, step, _job.size(), position and list(position), self._memories())
        with self._failing_together("write", "make room there, or change backup_dir"):
            if _job.current().index == 0:
                with self._folder.new_copy() as copy:
                    self.model.save_weights(copy / WEIGHTS)
                    (copy / PROGRESS).write_bytes(progress.encode())
                    (copy / BUILDS).write_text(json.dumps(state.builds()))
                    for rank, archive in enumerate(archives):
                        (copy / own_file(rank)).write_bytes(archive)

    def _restore_once(self) -> None:
        """After a reset an elastic job has something newer."""
        training, folder = _job.training, os.fspath(self.backup_dir)
        if not _collectives.push_pull(int(folder in training.backups_read), "backup", Max):
            self._restore()
            training.keep()
            training.commit += 1
        training.backups_read.add(folder)

    def _restore(self) -> None:
        model, size, remedy = self.model, _job.size(), "remove it to begin afresh"
        copy, record, archives = None, b"", [b""] * size
        with self._failing_together("read", remedy):
            if _job.current().index == 0 and (copy := self._folder.latest()):
                record = (copy / PROGRESS).read_bytes()
                for rank in range(min(size, Progress.decode(record).size)):
                    archives[rank] = (copy / own_file(rank)).read_bytes()
        if not (record := _move([record] * size)[0]):
            return
        progress, own = Progress.decode(record), _move(archives)[0]
        with self._failing_together("load", remedy):
            self._fit.build()
            state = ModelState(model)
            if copy is not None:
                _load_weights(state, copy)
                RankState(state).unpack(own, progress.size, ("held",))
        # Keras's file has the accumulators too, and a rank's archive only those that differ.
        state.broadcast(0, self._dialect, spared=ModelState.local)
        with self._failing_together("load", remedy):
            RankState(state).unpack(own, progress.size, ("saved", "seed", "held"))
            state.derive_constants()

        model._initial_epoch = progress.epoch
        if self._elastic_state is not None:
            self._elastic_state.epoch = progress.epoch
        position = None if progress.position is None else Position(*progress.position)
        self._fit.resume(progress.step, progress.size, position)
        if progress.step:
            rates = [vars(each).get("_learning_rate") for each in layers_of(model.optimizer)]
            self._interrupted = progress, own, [(r, value_of(r)) for r in rates if is_variable(r)]
        for callback in self._others:
            vars(callback).update(progress.callbacks.get(_key_of(callback), {}))
            if isinstance(callback, Broadcasting):
                callback.broadcast_done = True  # it would overwrite each rank's own state

    def _memories(self) -> dict[str, dict[str, Any]]:
        return {
            _key_of(callback): {
                name: np.asarray(value).item()
                for name in _REMEMBERED
                if (value := vars(callback).get(name)) is not None and np.ndim(value) == 0
            }
            for callback in self._others
            if hasattr(callback, "monitor") or hasattr(callback, HAS_SWAPPED)
        }

    @contextlib.contextmanager
    def _failing_together(self, verb: str, remedy: str) -> Iterator[None]:
        """It also keeps every rank here until rank 0 is done."""
        cause, text = None, ""
        try:
            yield
        except Exception as error:
            cause, text = error, f"{type(error).__name__} on rank {_job.rank()}: {error}"
        texts = _move([text.encode(errors="replace")] * _job.size())
        if reason := next(filter(None, texts), b"").decode():
            folder = os.fspath(self.backup_dir)
            raise OSError(f"cannot {verb} the backup in {folder!r} ({reason}); {remedy}") from cause


def _load_weights(state: ModelState, copy: Path) -> None:
    """Keras loads only optimizers that are built. An older backup does not say how they were."""
    model, builds = state.model, copy / BUILDS
    if builds.exists():
        state.build_like(json.loads(builds.read_text()))
    else:
        _optimizer_state.build(model.optimizer, model.trainable_variables)
    model.load_weights(copy / WEIGHTS)


def _key_of(callback: Any) -> str:
    return f"{type(callback).__name__} of {getattr(callback, 'monitor', None)}"


def _move(parcels: Sequence[bytes]) -> list[bytes]:
    """Sends one to each rank, and returns those that came from each."""
    joined = np.frombuffer(b"".join(parcels), np.uint8)
    received, sizes = _collectives.alltoall(joined, list(map(len, parcels)), "backup")
    return [each.tobytes() for each in np.split(received, np.cumsum(sizes)[:-1])]
