"""The scheduler's loop and clock. It brings a job together, and is never on a step's path."""

import contextlib
import json
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, TypeVar

import zmq

from byteps_like._config.settings import MAX_PROCESSES, Settings
from byteps_like._control import messages
from byteps_like._log import logger
from byteps_like._network import ports
from byteps_like.server.absences import Absences
from byteps_like.server.elastic import Memberships
from byteps_like.server.generations import Generations
from byteps_like.server.local_status import LocalStatus
from byteps_like.server.metrics import serving_metrics
from byteps_like.server.status import Status
from byteps_like.server.switchboard import Switchboard

_POLL_MS = 100
_REMINDER_INTERVAL = 1.0
# ZeroMQ reports a disconnection a moment before it stops routing to that peer. The searches are
# counted and not timed, or a scheduler that is held up meanwhile would never find that peer.
_SEARCHES = 10
_MOST_RESTARTS = 10

_J = TypeVar("_J", Generations, Memberships)


class Scheduler(Generic[_J]):
    def __init__(self, endpoints: Sequence[str], settings: Settings, job: _J) -> None:
        """Listens at the first of the endpoints that is free."""
        self.absences = Absences(settings)
        self._settings = settings
        self._job: _J = job
        self._lock = threading.RLock()
        self._launchers: dict[str, bytes] = {}  # of single machines: their addresses, by name
        with contextlib.ExitStack() as resources:
            self._listening = resources.enter_context(contextlib.ExitStack())
            self.endpoint = self._listen(endpoints)
            self._local = resources.enter_context(LocalStatus(self._status))
            if settings.metrics_port is not None:
                host, port = ports.tcp_host(self.endpoint) or "127.0.0.1", settings.metrics_port
                resources.enter_context(serving_metrics(host, port, self._status))
            self._resources = resources.pop_all()

    def _listen(self, endpoints: Sequence[str]) -> str:
        self._board = Switchboard(self._settings)
        self._listening.callback(self._board.close)
        return self._board.listen(endpoints)

    @contextlib.contextmanager
    def job(self) -> Iterator[_J]:
        """Gives another thread the job's state, under the lock."""
        with self._lock:
            yield self._job

    def has_workers(self) -> bool:
        """Whether a job is running. It takes no lock, since a signal handler calls it."""
        return self._job.current.started and not self._job.current.finished

    def serve_until(self, is_over: Callable[[], bool]) -> None:
        """An elastic job's scheduler begins anew if it fails, and then takes the job over."""
        with self._resources:
            for _ in range(_MOST_RESTARTS if isinstance(self._job, Memberships) else 0):
                try:
                    self._serve_until(is_over)
                    return
                except Exception:
                    logger.exception("the scheduler has failed, and starts again")
                    self._restart()
            self._serve_until(is_over)

    def _restart(self) -> None:
        with self._lock:
            self._listening.close()
            for address in self.absences.addresses():
                self.absences.end(address)
            if isinstance(self._job, Memberships):
                self._job.forget()
            self._listen([self.endpoint])

    def _serve_until(self, is_over: Callable[[], bool]) -> None:
        poller = zmq.Poller()
        for source in (self._board.socket, self._board.events, self._local.fileno()):
            poller.register(source, zmq.POLLIN)
        next_reminder = next_search = 0.0
        over, searches = False, 0
        while not over:
            if self._local.fileno() in dict(poller.poll(_POLL_MS)):
                self._local.handle_request()
            now = time.monotonic()
            with self._lock:
                if self._board.has_lost_a_connection():
                    searches = _SEARCHES
                self._receive()
                if next_search <= now and (searches or self.absences.addresses()):
                    next_search = now + _POLL_MS / 1000
                    self._find_absent(now, among_all=searches > 0)
                    searches = max(searches - 1, 0)
                self._judge_absent(now)
                if now > next_reminder:
                    next_reminder = now + _REMINDER_INTERVAL
                    self._job.remind()
                    self._send_all()
                    self._board.keep_only(self._job.connected)
                if over := is_over():
                    self._job.dismiss()
                self._send_all()

    def _status(self) -> Status:
        with self._lock:
            return self._job.status(time.monotonic())

    def _receive(self) -> None:
        for sender, message in self._board.receive(self._job.connected):
            if isinstance(message, messages.Question):
                self._board.send(sender, messages.Answer(json.dumps(self._status())))
            elif isinstance(message, messages.Watch):
                if len(self._launchers) < MAX_PROCESSES:
                    self._launchers[message.launcher] = sender
            else:
                self._job.on_message(sender, message)

    def _find_absent(self, now: float, among_all: bool) -> None:
        """A disconnection does not say whose it is, so this sends to the processes to find out."""
        probe, earlier = messages.Waiting(""), self.absences.addresses()
        suspects = self._job.connected if among_all else earlier
        absent = {each for each in suspects if not self._board.send(each, probe)}
        self._receive()  # what they sent before they went
        absent &= self._job.connected
        for address in earlier - absent:
            self.absences.end(address)
        for address in absent:
            self.absences.begin(address, self._job.current, now)
        self._job.on_absences(absent)

    def _judge_absent(self, now: float) -> None:
        if self.absences.addresses():
            for address in self.absences.gone(self._job, now):
                self.absences.end(address)
                self._job.on_disconnection(address)

    def _send_all(self) -> None:
        for address, message in self._job.outbox:
            self._board.send(address, message)
        self._job.outbox.clear()
        for each in self._job.left_behind:
            if launcher := self._launchers.get(each.process.partition("/")[0]):
                self._board.send(launcher, messages.Gone(each.pid))
        self._job.left_behind.clear()
