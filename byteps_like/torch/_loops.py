"""Wrappers for the data of a training loop."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from byteps_like._arguments import whole_number
from byteps_like._training.data.batches import Evened
from byteps_like._training.data.own_data import copied
from byteps_like._training.step_times import StepTimer, TimedSteps
from byteps_like.torch._ops import waiting


def even_out(
    data: Iterable[Any] | Callable[[], Iterable[Any]], remainder: str = "pad"
) -> Iterable[Any]:
    """Gives all ranks the same number of steps on `data`, such as a DataLoader of their own.

    Ranks that run out first repeat batches, or with "drop" all end with the first that does.
    """
    return Evened(data, remainder)


def time_steps(data: Iterable[Any], batch_size: int, verbose: int = 1) -> TimedSteps:
    """Yields the batches of `data`, and says after each epoch where the steps' time has gone.

    `batch_size` is this rank's. The result's `summary` has the figures of all epochs so far.
    """
    timer = StepTimer(whole_number("batch_size", batch_size, 1), waiting.seconds_waited)
    return TimedSteps(data, timer, verbose)


@copied.register(torch.Tensor)
def _copy(element: Any) -> Any:
    if element.is_cpu and element.is_pinned():
        return torch.empty_like(element, pin_memory=True).copy_(element)
    return element.clone()
