"""A thread in each rank that explains long waits. It sleeps until an op is late or a note comes."""

import contextlib
import json
import sys
import threading
import time
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from byteps_like import _native
from byteps_like._divergence import Comparison
from byteps_like._log import logger
from byteps_like._settings import Settings

_TIME_TO_ANSWER = 2.0
_MOST_TENSORS, _MOST_RANKS, _MOST_FRAMES = 8, 4, 12
_MALFORMED = KeyError, TypeError, ValueError, OverflowError, RecursionError  # from a peer's note


class _Wait(NamedTuple):
    key: str
    title: str
    seconds: float
    approved: bool
    members: list[int]


@dataclass
class _Inquiry:
    waits: list[_Wait]
    deadline: float
    answers: dict[int, dict[str, Any]] = field(default_factory=dict)


class Monitor:
    def __init__(
        self,
        engine: _native.Worker,
        rank: int,
        labels: Sequence[str],
        agreed: Settings,
        comparison: Comparison,
    ) -> None:
        self._comparison = comparison
        self._engine, self._rank, self._labels = engine, rank, labels
        self._stall_time = agreed.stall_time
        self._steps_must_match = not agreed.asynchronous
        self._inquiry: _Inquiry | None = None
        self._reported: set[str] = set()  # by any rank
        # In `fit`: the epochs that have ended, and the steps begun in this one.
        self._epochs = self._steps = 0
        self._is_averaging = self._epoch_is_over = False
        self._announced = -1  # the last epoch whose end this rank has told the others of
        self._ended: dict[int, tuple[int, int]] = {}  # what they have told it: epoch and steps
        self._thread = threading.Thread(target=self._run, name="bps-monitor", daemon=True)
        self._thread.start()

    def wait_until_ended(self) -> None:
        """It ends with the engine."""
        self._thread.join()

    def count_steps(self, begun: int) -> None:
        if self._epoch_is_over:
            self._steps, self._epoch_is_over = 0, False
            self._epochs += 1
        self._steps = begun

    @contextlib.contextmanager
    def ending_epoch(self) -> Iterator[None]:
        """Around an exchange that every rank makes after its last step."""
        self._is_averaging = True
        try:
            yield
        finally:
            self._epoch_is_over = True
            self._is_averaging = False

    def _run(self) -> None:
        while (note := self._engine.next_note()) is not None:
            sender, text = note
            waits = list(map(_Wait._make, self._engine.waits()))
            with contextlib.suppress(*_MALFORMED):
                if text:
                    self._on_note(sender, json.loads(text), waits)
            if waits and self._steps_must_match and (self._is_averaging or not self._epoch_is_over):
                self._compare_steps(waits[0])
            self._inquire(waits)

    def _send(self, rank: int, **note: Any) -> None:
        self._engine.send_note(rank, json.dumps(note).encode())

    def _on_note(self, sender: int, note: dict[str, Any], waits: list[_Wait]) -> None:
        if "moment" in note:
            self._comparison.on_note(sender, note)
        elif "epoch" in note:
            self._ended[sender] = int(note["epoch"]), int(note["steps"])
        elif "question" in note:
            asked, own = set(note["question"]), {wait.key for wait in waits}
            # Of two ranks that ask at once, the lower one reports.
            if self._inquiry is None or sender < self._rank:
                self._inquiry, self._reported = None, own
            lacks = sorted(asked - own)
            titles = [wait.title for wait in waits[:_MOST_TENSORS]]
            self._send(sender, lacks=lacks, waits=titles, stack=_main_stack() if lacks else "")
        elif self._inquiry is not None:
            self._inquiry.answers[sender] = {
                "lacks": set(note["lacks"]),
                "waits": list(map(str, note["waits"])),
                "stack": str(note["stack"]),
            }

    def _compare_steps(self, oldest: _Wait) -> None:
        """A rank in a step that another has ended its epoch without would wait for ever."""
        epoch, steps = self._epochs, self._steps
        if self._is_averaging:
            if self._announced != epoch:
                self._announced = epoch
                for rank in set(oldest.members) - {self._rank}:
                    self._send(rank, epoch=epoch, steps=steps)
            return
        for rank, (their_epoch, their_steps) in self._ended.items():
            needed = rank in oldest.members and not oldest.approved
            if needed and their_epoch == epoch and their_steps < steps:
                self._engine.abort(
                    f"is in step {steps}, but {self._labels[rank]} ended the epoch after "
                    f"{their_steps}. Give every rank the same number of batches"
                )

    def _inquire(self, waits: list[_Wait]) -> None:
        inquiry = self._inquiry
        if inquiry is None:
            if (
                waits
                and waits[0].seconds >= self._stall_time
                and waits[0].key not in self._reported
            ):
                self._reported = {wait.key for wait in waits}
                self._inquiry = _Inquiry(waits, time.monotonic() + _TIME_TO_ANSWER)
                keys = [wait.key for wait in waits[:_MOST_TENSORS]]
                for rank in set(range(len(self._labels))) - {self._rank}:
                    self._send(rank, question=keys)
        elif inquiry.waits[0].key not in {wait.key for wait in waits}:
            self._inquiry = None  # it has ended after all
        elif len(inquiry.answers) == len(self._labels) - 1 or time.monotonic() > inquiry.deadline:
            self._inquiry = None
            logger.warning("%s", "\n".join(self._report(inquiry)))

    def _report(self, inquiry: _Inquiry) -> Iterator[str]:
        yield f"rank {self._rank} has waited {inquiry.waits[0].seconds:.0f} s:"
        answers, all_late = inquiry.answers, set()
        for wait in inquiry.waits[:_MOST_TENSORS]:
            others = [rank for rank in wait.members if rank != self._rank and not wait.approved]
            late = [r for r in others if r not in answers or wait.key in answers[r]["lacks"]]
            all_late.update(late)
            named = ", ".join(f"rank {rank}" for rank in late[:_MOST_RANKS])
            more = f" and {len(late) - _MOST_RANKS} more" if len(late) > _MOST_RANKS else ""
            yield f"  {wait.title} waits for {named or 'the network'}{more}"
        if len(inquiry.waits) > _MOST_TENSORS:
            yield f"  and {len(inquiry.waits) - _MOST_TENSORS} more tensors"
        for rank in sorted(all_late)[:_MOST_RANKS]:
            if rank not in answers:
                yield f"{self._labels[rank]} does not answer; some call of its holds the GIL"
                continue
            titles = ", ".join(answers[rank]["waits"])
            yield f"{self._labels[rank]} {f'waits for {titles}, and ' if titles else ''}is at:"
            yield answers[rank]["stack"].rstrip()


def _main_stack() -> str:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    stack = traceback.extract_stack(frame) if frame else []
    # The innermost frames are often all a library's, and the outermost are the program's own.
    if len(stack) > 2 * _MOST_FRAMES:
        stack = [*stack[:_MOST_FRAMES], *stack[-_MOST_FRAMES:]]
    return "".join(traceback.format_list(stack))[:8000]
