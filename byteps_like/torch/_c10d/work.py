"""What torch.distributed gets back from a collective."""

import collections
import itertools
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from byteps_like._core.handles import Handle
from byteps_like.torch._c10d.futures import future_of
from byteps_like.torch._ops import threads, waiting
from byteps_like.torch._ops.tensors import Tensor
from byteps_like.torch._ops.torch_internals import (
    KEEPS_WORK_ALIVE,
    after_backward,
    backward_id,
    untraced,
)

_MOST_KEPT, _TINY_BYTES = 1024, 8


class WaitTimeoutError(TimeoutError, RuntimeError):
    """Programs that were written for Gloo catch RuntimeError."""


class Unclaimed:
    """A group's work that nobody has waited for. The program may have dropped it."""

    def __init__(self) -> None:
        self._works: dict[Work, None] = {}  # the oldest first
        self._recent = collections.deque[Work](maxlen=_MOST_KEPT)

    def keep_if_tiny(self, work: "Work", value: list[Tensor]) -> None:
        """DDP's join hands a count's work from Python to C++, which does not keep it alive."""
        is_plain = len(value) == 1 and not (value[0].is_sparse or value[0].requires_grad)
        if is_plain and value[0].untyped_storage().nbytes() <= _TINY_BYTES:
            self._recent.append(work)

    def add(self, work: "Work") -> None:
        """Also forgets the oldest work if that has gone well."""
        if self._works and KEEPS_WORK_ALIVE:
            for oldest in list(itertools.islice(self._works, 2)):
                if oldest.is_completed():
                    self.discard(oldest)
                    if not oldest.is_success():
                        self._works[oldest] = None  # for the next barrier to raise
        self._works[work] = None

    def discard(self, work: "Work") -> None:
        self._works.pop(work, None)

    def snapshot(self) -> list["Work"]:
        return list(self._works)


class Work(dist.Work):
    """Whoever waits does the last step. A thread is used only if the program might not wait."""

    source: int | None = None  # of a message

    def __init__(
        self, handles: Sequence[Handle[Any]], value: list[Tensor], lane: str, among: Unclaimed
    ) -> None:
        super().__init__()
        self.handles, self._value, self._lane, self._among = handles, value, lane, among
        self._future: Any = None
        self._was_awaited = False

    def finish_by_itself(self) -> None:
        """For a result that reaches its tensor only by a last copy."""
        threads.in_order(self._lane, self.exception)

    @untraced
    def wait(self, timeout: timedelta | None = None) -> bool:
        """After a time-out the exchange goes on, and can be waited for again."""
        seconds = timeout.total_seconds() if timeout and timeout.days >= 0 else None
        try:
            self._finish(seconds)
        except TimeoutError as error:
            raise WaitTimeoutError(f"{error}; `bpsctl status` names the late rank") from None
        except Exception:
            self.claim()
            raise
        self.claim()
        self._was_awaited = True
        return True

    @untraced
    def get_future(self) -> Any:
        if self._future is None:
            device = self._value[0].device if self._value else torch.device("cpu")
            self._future = future_of(
                self._claimed_result, device, None if self._was_awaited else self._lane
            )
            if waiting.is_timed and backward_id() != -1:
                after_backward(self.exception)  # DDP then waits in C++, where no clock runs
        return self._future

    def result(self) -> list[Tensor]:
        self._finish()
        return self._value

    def is_completed(self) -> bool:
        return all(each.done() for each in self.handles)

    def is_success(self) -> bool:
        return not self.is_completed() or self.exception() is None

    def exception(self) -> Any:
        try:
            self._finish()
        except Exception as error:
            return error
        return None

    def synchronize(self) -> None:
        self.wait()

    block_current_stream = synchronize

    def source_rank(self) -> int | None:
        self._finish()
        return self.source

    _source_rank = source_rank

    def claim(self) -> None:
        self._among.discard(self)

    def wait_at_barrier(self) -> None:
        """Raises the error of work that was dropped, once. Old PyTorch may still wait for it."""
        if (error := self.exception()) is not None or KEEPS_WORK_ALIVE:
            self.claim()
        if error is not None:
            raise error

    def _claimed_result(self) -> list[Tensor]:
        try:
            return self.result()
        finally:
            self.claim()

    def _finish(self, seconds: float | None = None) -> None:
        for handle in self.handles:
            waiting.wait(handle, seconds)
