"""A thread in each rank that explains long waits. It sleeps until an op is late or a note comes."""

import contextlib
import itertools
import json
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from byteps_like import _native
from byteps_like._config.settings import Settings
from byteps_like._log import logger
from byteps_like._observe import reports
from byteps_like._observe.answers import MALFORMED, Answer, Inquiry, RankInspector
from byteps_like._observe.deadlocks import DeadlockCheck
from byteps_like._observe.divergence import Comparison
from byteps_like._observe.waits import Wait, read_view

# A note holds 60 KiB. A longer text goes in parts, which begin with a mark. Other threads' notes
# have none, and may come between the parts.
_PART_BYTES, _MOST_BYTES = 60_000, 1 << 24
_MORE, _LAST = b"+", b"."


class Monitor:
    def __init__(
        self,
        engine: _native.Worker,
        rank: int,
        labels: Sequence[str],
        agreed: Settings,
        comparison: Comparison,
        listeners: dict[str, Callable[[int, Any], None]],
    ) -> None:
        self._comparison = comparison
        self._engine, self._rank, self._labels = engine, rank, labels
        self._stall_time = agreed.stall_time
        self._steps_must_match = not agreed.asynchronous
        self._parts: dict[int, bytes] = {}  # by sender: the start of an unfinished note
        self._questions = itertools.count()
        self._inspector = RankInspector(engine)
        self._finds_deadlocks = agreed.finds_deadlocks
        self._check = DeadlockCheck(rank, self._inspector, self._ask)
        self._stall: tuple[list[Wait], Inquiry] | None = None  # the stall to report next
        self._reported: set[str] = set()  # keys of the waits that some rank has reported
        # In `fit`: the epochs that have ended, and the steps begun in this one.
        self._epochs = self._steps = 0
        self._is_averaging = self._epoch_is_over = False
        self._announced = -1  # the last epoch whose end this rank has told the others of
        self._ended: dict[int, tuple[int, int]] = {}  # what they have told it: epoch and steps
        # By topic: what takes the notes that `tell` sends. It runs on the monitor's thread.
        self.listeners = listeners
        self._thread = threading.Thread(target=self._run, name="bps-monitor", daemon=True)
        self._thread.start()

    def wait_until_ended(self) -> None:
        """Waits for the monitor's thread, which ends when the engine does."""
        self._thread.join()

    def tell(self, rank: int, topic: str, content: Any) -> None:
        """Sends a short note. It is dropped if the rank does not listen to the topic yet."""
        self._engine.send_note(rank, json.dumps({"topic": topic, "content": content}).encode())

    def count_steps(self, begun: int) -> None:
        if self._epoch_is_over:
            self._steps, self._epoch_is_over = 0, False
            self._epochs += 1
        self._steps = begun

    @contextlib.contextmanager
    def ending_epoch(self) -> Iterator[None]:
        """Marks an exchange that every rank makes after the last step of an epoch."""
        self._is_averaging = True
        try:
            yield
        finally:
            self._epoch_is_over = True
            self._is_averaging = False

    def _run(self) -> None:
        while (note := self._engine.next_note()) is not None:
            sender, text = note
            waits = read_view(self._engine).stalled
            with contextlib.suppress(*MALFORMED):
                if text and (whole := self._assemble(sender, text)):
                    self._on_note(sender, json.loads(whole), waits)
            if waits and self._steps_must_match and (self._is_averaging or not self._epoch_is_over):
                self._compare_steps(waits[0])
            self._report_stall(waits)
            if self._finds_deadlocks:
                self._check_for_deadlock(waits)

    def _send(self, rank: int, **note: Any) -> None:
        text = json.dumps(note).encode()
        for start in range(0, len(text), _PART_BYTES):
            end = start + _PART_BYTES
            self._engine.send_note(rank, (_MORE if end < len(text) else _LAST) + text[start:end])

    def _assemble(self, sender: int, part: bytes) -> bytes:
        if not part.startswith((_MORE, _LAST)):
            return part
        text = self._parts.pop(sender, b"") + part[1:]
        if part.startswith(_LAST):
            return text
        self._parts[sender] = text[:_MOST_BYTES]
        return b""

    def _ask(self, keys: Sequence[str], with_places: bool, of_stall: bool = False) -> Inquiry:
        own = self._inspector.answer(keys, with_places)  # before the others' time begins to run
        inquiry = Inquiry(next(self._questions), {self._rank: own})
        for rank in set(range(len(self._labels))) - {self._rank}:
            self._send(rank, question=inquiry.number, keys=keys, places=with_places, stall=of_stall)
        return inquiry

    def _on_note(self, sender: int, note: dict[str, Any], waits: list[Wait]) -> None:
        if "moment" in note:
            self._comparison.on_note(sender, note)
        elif "topic" in note:
            self.listeners[note["topic"]](sender, note["content"])
        elif "epoch" in note:
            self._ended[sender] = int(note["epoch"]), int(note["steps"])
        elif "question" in note:
            if not note["stall"]:
                self._check.on_question(sender)
            elif self._stall is None or sender < self._rank:
                # Of two ranks that ask at once, the lower one reports.
                self._stall, self._reported = None, {wait.key for wait in waits}
            answer = self._inspector.answer(list(map(str, note["keys"])), bool(note["places"]))
            self._send(sender, number=int(note["question"]), answer=answer.encode())
        else:
            for inquiry in (self._check.inquiry, self._stall[1] if self._stall else None):
                if inquiry is not None and inquiry.number == note["number"]:
                    inquiry.answers[sender] = Answer.decode(note["answer"])

    def _compare_steps(self, oldest: Wait) -> None:
        """Ends the job if another rank ended its epoch before this step, which would never end."""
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

    def _report_stall(self, waits: list[Wait]) -> None:
        if self._stall is None:
            is_due = waits and waits[0].seconds >= self._stall_time
            if is_due and waits[0].key not in self._reported:
                self._reported = {wait.key for wait in waits}
                self._stall = waits, self._ask([], True, of_stall=True)
            return
        stalled, inquiry = self._stall
        if stalled[0].key not in {wait.key for wait in waits}:
            self._stall = None  # it has ended after all
        elif len(inquiry.answers) == len(self._labels) or inquiry.is_overdue:
            self._stall = None
            text = reports.stall_report(self._rank, stalled, inquiry.answers, self._labels)
            logger.warning("%s", text)

    def _check_for_deadlock(self, waits: list[Wait]) -> None:
        if (found := self._check.advance(waits[0].seconds if waits else 0.0)) is not None:
            self._finds_deadlocks = False
            text = reports.deadlock_error(*found, self._labels)
            self._engine.end_in_deadlock(text.encode(errors="backslashreplace").decode())
