"""A call that needs several exchanges: for a list of tensors, or for the chunks of a GPU's tensor.

The call's own round is a *header*, an empty exchange that the caller begins at once. So such calls
keep their order among the other calls of their name. The parts follow only if the headers agree,
so ranks that disagree on the number of parts get an error, and leave no part unmatched.
"""

import collections
import contextlib
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from byteps_like import _native
from byteps_like._core import callbacks, job as _job
from byteps_like._native import Request
from byteps_like.errors import JobError, UsageError
from byteps_like.torch._ops import threads
from byteps_like.torch._ops.devices import Event, Stager
from byteps_like.torch._ops.tensors import Tensor, submit

NOTHING = torch.empty(0, dtype=torch.uint8, device="cpu")

# How long a rank that leaves waits for the others to begin its calls. They may never do so.
_SECONDS_TO_LEAVE = 10.0

_lock = threading.RLock()  # guards `_unsent`, and the sending of parts
# By engine, process set and name: the calls that have parts left to send, the oldest first.
_unsent: dict[tuple[object, int, str], collections.deque["Call"]] = {}


@dataclass(eq=False)
class Part:
    name: str
    request: Request
    source: Tensor  # in host memory, as is `out`
    out: Tensor | None
    on_host: Event | None = None  # the end of the copy into `source`
    home: tuple[Stager, Tensor] | None = None  # where `out` is to be copied to
    exchange: _native.Exchange | None = None
    error: Exception | None = None  # why it could not be sent
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def send(self, worker: _native.Worker) -> None:
        try:
            self.exchange = submit(worker, self.request, self.name, self.source, self.out, False)
        except Exception as error:
            self.error = error
            with contextlib.suppress(JobError, UsageError):
                worker.decline(self.name, self.request.process_set, str(error)[:500], False)

    def receive(self, seconds: float | None = None) -> bool:
        """Waits for the result, and copies it to its device. False if the time is up first."""
        if self.exchange is None:
            raise self.error or JobError(f"{self.name!r} was never sent")
        if not self.exchange.wait(seconds):
            return False
        with self._lock:
            if self.home is not None:
                self.home[0].copy_back(self.home[1], self.out)
            self.source = NOTHING
            self.out = self.home = None  # frees the pinned memory
        return True


class Call:
    """It can stand in for an exchange in a `Handle`. A thread that waits does the work itself."""

    def __init__(self, name: str, header: Request, parts: Sequence[Part], blocking: bool) -> None:
        job = _job.current()
        job.before_leaving.add(_send_before_leaving)
        self._worker, self._parts, self._blocking = job.member.engine, parts, blocking
        self._key = self._worker, header.process_set, name
        self._sent = 0
        with _lock:
            self._header = submit(self._worker, header, name, NOTHING, None, blocking)
            _unsent.setdefault(self._key, collections.deque()).append(self)
        if not blocking:
            callbacks.when_done(self._header, self._advance)
            if any(part.on_host is not None for part in parts):
                threads.in_order("copies to the host", self._follow_copies)

    def done(self) -> bool:
        if not self._header.done():
            return False
        if self._has_failed():
            return True
        self._advance()
        sent = (part.exchange for part in self._parts if part.exchange is not None)
        return self._sent == len(self._parts) and all(each.done() for each in sent)

    def wait(self, seconds: float | None = None) -> bool:
        """Raises the first error, but only once no part can still write to its tensor."""
        end = None if seconds is None else time.monotonic() + seconds
        if not self.send(end):
            return False
        self._header.wait()
        errors = []
        for part in self._parts:
            try:
                if not part.receive(_left_until(end)):
                    return False
            except (JobError, UsageError) as error:
                errors.append(error)
        if errors:
            raise errors[0]
        return True

    def send(self, end: float | None = None) -> bool:
        """Waits until its parts have left, after those of its name's earlier calls."""
        while True:
            with _lock:
                if self not in (waiting := _unsent.get(self._key, ())):
                    return True
                first = next(iter(waiting))
            with contextlib.suppress(JobError, UsageError):
                if not first._header.wait(_left_until(end)):
                    return False
                first._follow_copies()
            self._advance()

    def _follow_copies(self) -> None:
        for part in self._parts:
            if part.on_host is not None:
                part.on_host.synchronize()
                self._advance()

    def _advance(self) -> None:
        """Sends whatever can leave now under this call's name."""
        sent: list[tuple[Call, Part]] = []
        with _lock:
            waiting = _unsent.get(self._key, collections.deque())
            while waiting and waiting[0]._send_ready_parts(sent):
                waiting.popleft()
            if not waiting:
                _unsent.pop(self._key, None)
        for call, part in sent:
            if part.home is not None and part.exchange is not None and not call._blocking:
                callbacks.when_done(part.exchange, _receiver_of(part))

    def _send_ready_parts(self, sent: list[tuple["Call", Part]]) -> bool:
        """Returns whether the call has nothing left to send."""
        if not self._header.done():
            return False
        if self._has_failed():
            return True
        while self._sent < len(self._parts):
            part = self._parts[self._sent]
            if part.on_host is not None and not part.on_host.query():
                return False
            part.send(self._worker)
            sent.append((self, part))
            self._sent += 1
        return True

    def _has_failed(self) -> bool:
        try:
            return not self._header.wait()
        except (JobError, UsageError):
            return True


def send_all(end: float | None = None) -> None:
    """Waits until the engine has every call's parts. A rank does that before it joins."""
    with _lock:
        latest = [waiting[-1] for waiting in _unsent.values()]
    for call in latest:
        call.send(end)


def _send_before_leaving() -> None:
    send_all(time.monotonic() + _SECONDS_TO_LEAVE)


def _receiver_of(part: Part) -> callbacks.Callback:
    def receive() -> None:
        with contextlib.suppress(JobError, UsageError):  # whoever waits for the call gets it
            part.receive()

    return receive


def _left_until(end: float | None) -> float | None:
    return None if end is None else max(end - time.monotonic(), 0)
