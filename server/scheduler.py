"""The scheduler's socket and clock. It brings a job together, and is never on a step's path."""

import contextlib
import json
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, TypeVar

import zmq

from byteps_like._config.settings import Settings
from byteps_like._control import messages
from byteps_like._network import ports
from byteps_like._network.secret import protect_scheduler
from byteps_like._version import __version__
from byteps_like.errors import SettingsError
from byteps_like.server.elastic import Memberships
from byteps_like.server.generations import Generations
from byteps_like.server.local_status import LocalStatus
from byteps_like.server.metrics import serving_metrics
from byteps_like.server.status import Status, status_of

_POLL_MS = 100
_REMINDER_INTERVAL = 1.0
# ZeroMQ reports a disconnection a moment before it stops routing to that peer.
_SEARCH_TIME = 1.0
# A flood from one peer must neither fill the memory, nor keep the scheduler from its other work.
_QUEUE_LENGTH, _MESSAGES_PER_TURN = 16, 1000
_HANDSHAKE_MS = 10_000

_J = TypeVar("_J", Generations, Memberships)


class Scheduler(Generic[_J]):
    def __init__(self, endpoints: Sequence[str], settings: Settings, job: _J) -> None:
        """Listens at the first of the endpoints that is free."""
        self._settings = settings
        self._job: _J = job
        self._lock = threading.RLock()
        with contextlib.ExitStack() as resources:
            context = zmq.Context()
            resources.callback(context.destroy, linger=1000)
            self._socket = context.socket(zmq.ROUTER)
            self._listen(endpoints)
            self.endpoint = self._socket.getsockopt_string(zmq.LAST_ENDPOINT)
            self._local = resources.enter_context(LocalStatus(self._status))
            if settings.metrics_port is not None:
                host, port = ports.tcp_host(self.endpoint) or "127.0.0.1", settings.metrics_port
                resources.enter_context(serving_metrics(host, port, self._status))
            self._resources = resources.pop_all()

    def _listen(self, endpoints: Sequence[str]) -> None:
        timeout_ms = int(min(max(self._settings.heartbeat_timeout, 2), 3600) * 1000)
        for option, value in (
            (zmq.ROUTER_MANDATORY, 1),
            (zmq.MAXMSGSIZE, messages.MAX_REQUEST_BYTES),
            (zmq.RCVHWM, _QUEUE_LENGTH),
            (zmq.SNDHWM, 8 * _QUEUE_LENGTH),
            (zmq.HANDSHAKE_IVL, _HANDSHAKE_MS),
            (zmq.BACKLOG, 4096),
            (zmq.HEARTBEAT_IVL, min(timeout_ms // 8, 2000)),
            (zmq.HEARTBEAT_TIMEOUT, timeout_ms * 3 // 4),
        ):
            self._socket.setsockopt(option, value)
        protect_scheduler(self._socket, self._settings)
        self._disconnections = self._socket.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        for endpoint in endpoints:
            try:
                self._socket.bind(endpoint)
                return
            except zmq.ZMQError as error:
                reason = zmq.strerror(error.errno or 0)
        remedy = "choose another DMLC_PS_ROOT_PORT"
        if len(endpoints) > 1:
            remedy = f"nor at {len(endpoints) - 1} other ports. Set a free BYTEPS_PORT_RANGE"
        raise SettingsError(
            f"the scheduler cannot listen at {endpoint.removeprefix('tcp://')}: {reason}; {remedy}"
        )

    @contextlib.contextmanager
    def job(self) -> Iterator[_J]:
        """Gives another thread the job's state, under the lock."""
        with self._lock:
            yield self._job

    def has_workers(self) -> bool:
        """Whether a job is running. It takes no lock, since a signal handler calls it."""
        return self._job.current.started and not self._job.current.finished

    def serve_until(self, is_over: Callable[[], bool]) -> None:
        poller = zmq.Poller()
        for source in (self._socket, self._disconnections, self._local.fileno()):
            poller.register(source, zmq.POLLIN)
        next_reminder = next_search = search_until = 0.0
        over = False
        with self._resources:
            while not over:
                if self._local.fileno() in dict(poller.poll(_POLL_MS)):
                    self._local.handle_request()
                now = time.monotonic()
                with self._lock:
                    self._receive()
                    while self._disconnections.poll(0):
                        self._disconnections.recv_multipart()
                        search_until = now + _SEARCH_TIME
                    if next_search <= min(now, search_until):
                        next_search = now + _POLL_MS / 1000
                        self._find_disconnected()
                    if now > next_reminder:
                        next_reminder = now + _REMINDER_INTERVAL
                        self._job.remind()
                    if over := is_over():
                        self._job.dismiss()
                    for address, message in self._job.outbox:
                        self._send(address, message)
                    self._job.outbox.clear()
            self._socket.disable_monitor()

    def _status(self) -> Status:
        with self._lock:
            return status_of(self._job.current, time.monotonic())

    def _receive(self) -> None:
        for _ in range(_MESSAGES_PER_TURN + _QUEUE_LENGTH * len(self._job.connected)):
            if not self._socket.poll(0):
                return
            sender, *frames = self._socket.recv_multipart()
            try:
                message = messages.decode(frames[0])
            except ValueError:
                reason = f"this process does not speak the protocol of byteps_like {__version__}"
                self._send(sender, messages.Refusal.of(SettingsError, reason))
                continue
            if isinstance(message, messages.Question):
                self._send(sender, messages.Answer(json.dumps(self._status())))
            else:
                self._job.on_message(sender, message)

    def _find_disconnected(self) -> None:
        """A disconnection does not say whose it is, so this sends to everyone to find out."""
        probe = messages.Waiting("")
        unreachable = [each for each in self._job.connected if not self._send(each, probe)]
        self._receive()  # what they sent before they went
        for address in unreachable:
            self._job.on_disconnection(address)

    def _send(self, address: bytes, message: messages.Message) -> bool:
        """Returns whether the peer is still connected."""
        try:
            self._socket.send_multipart([address, messages.encode(message)], zmq.NOBLOCK)
        except zmq.ZMQError as error:
            return error.errno != zmq.EHOSTUNREACH
        return True
