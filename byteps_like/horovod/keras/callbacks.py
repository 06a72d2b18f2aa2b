"""The callbacks of `byteps_like.horovod.tensorflow.keras`, with a checkpoint for `keras`."""

from byteps_like.horovod.tensorflow.keras.callbacks import (
    BackupAndRestore,
    BroadcastGlobalVariablesCallback,
    LearningRateScheduleCallback,
    LearningRateWarmupCallback,
    MetricAverageCallback,
    StepTimeCallback,
)

# isort: split
import keras

__all__ = [
    "BackupAndRestore",
    "BestModelCheckpoint",
    "BroadcastGlobalVariablesCallback",
    "LearningRateScheduleCallback",
    "LearningRateWarmupCallback",
    "MetricAverageCallback",
    "StepTimeCallback",
]


class BestModelCheckpoint(keras.callbacks.ModelCheckpoint):
    """A `ModelCheckpoint` that keeps only the best model. Set its `filepath` before `fit`."""

    def __init__(
        self,
        monitor: str = "val_loss",
        verbose: int = 0,
        mode: str = "auto",
        save_freq: str | int = "epoch",
    ) -> None:
        super().__init__("best.keras", monitor, verbose, True, False, mode, save_freq)
        self.filepath = None
