"""The scheduler's socket and clock. It brings a job together, and is never on a step's path."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

import zmq

from byteps_like._messages import MAX_MESSAGE_BYTES, Message, Waiting, decode, encode
from byteps_like._settings import Settings
from byteps_like._trust import protect_scheduler
from byteps_like.errors import DeadlineError, JobError, SettingsError
from byteps_like.server.assembly import Assembly

_POLL_MS = 100
_REMINDER_INTERVAL = 1.0
# ZeroMQ reports a disconnection a moment before it stops routing to that peer.
_SEARCH_TIME = 1.0


class Scheduler:
    def __init__(self, endpoint: str, settings: Settings) -> None:
        self._settings = settings
        self._assembly = Assembly(settings)
        self._lock = threading.Lock()
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.ROUTER)
        for option, value in (
            (zmq.ROUTER_MANDATORY, 1),
            (zmq.MAXMSGSIZE, MAX_MESSAGE_BYTES),
            (zmq.BACKLOG, 4096),
            (zmq.HEARTBEAT_IVL, 2000),
            (zmq.HEARTBEAT_TIMEOUT, int(min(max(settings.heartbeat_timeout, 10), 3600) * 1000)),
        ):
            self._socket.setsockopt(option, value)
        protect_scheduler(self._socket, settings)
        self._disconnections = self._socket.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        try:
            self._socket.bind(endpoint)
        except zmq.ZMQError as error:
            self._context.destroy(linger=0)
            raise SettingsError(
                f"the scheduler cannot listen at {endpoint.removeprefix('tcp://')}: "
                f"{zmq.strerror(error.errno or 0)}; choose another DMLC_PS_ROOT_PORT"
            ) from error
        self.endpoint = self._socket.getsockopt_string(zmq.LAST_ENDPOINT)

    @contextlib.contextmanager
    def assembly(self) -> Iterator[Assembly]:
        """Lends its state to another thread."""
        with self._lock:
            yield self._assembly

    def run_job(self, *, only_start: bool = False) -> None:
        """Serves until the job has ended, or with `only_start` begun. Raises if it failed."""
        assembly = self._assembly
        timeout = self._settings.start_timeout
        deadline = time.monotonic() + timeout

        def is_over() -> bool:
            if time.monotonic() > deadline and not assembly.started:
                assembly.fail(
                    DeadlineError,
                    f"waited {timeout:g} s (BYTEPS_START_TIMEOUT) for {assembly.missing()}",
                )
            ended = assembly.started if only_start else assembly.finished
            return ended or assembly.refusal is not None

        self.serve_until(is_over)
        if assembly.refusal is not None:
            raise JobError(f"the job did not start: {assembly.refusal.reason}")
        everyone = assembly.participants.values()
        faults = [each.done.failure for each in everyone if each.done and each.done.failure]
        faults += [f"lost {each.label}" for each in everyone if each.lost and not each.done]
        if faults and not only_start:
            raise JobError(f"the job failed: {faults[0]}")

    def serve_until(self, is_over: Callable[[], bool]) -> None:
        poller = zmq.Poller()
        poller.register(self._socket, zmq.POLLIN)
        poller.register(self._disconnections, zmq.POLLIN)
        next_reminder = next_search = search_until = 0.0
        try:
            while True:
                poller.poll(_POLL_MS)
                now = time.monotonic()
                with self._lock:
                    self._receive()
                    while self._disconnections.poll(0):
                        self._disconnections.recv_multipart()
                        search_until = now + _SEARCH_TIME
                    if next_search <= min(now, search_until):
                        next_search = now + _POLL_MS / 1000
                        self._find_the_lost()
                    if now > next_reminder:
                        next_reminder = now + _REMINDER_INTERVAL
                        self._assembly.remind()
                    over = is_over()
                    while self._assembly.outbox:
                        self._send(*self._assembly.outbox.pop(0))
                if over:
                    return
        finally:
            self._context.destroy(linger=1000)

    def _receive(self) -> None:
        while self._socket.poll(0):
            sender, *frames = self._socket.recv_multipart()
            try:
                message = decode(frames[0])
            except ValueError:
                continue  # not from one of ours
            self._assembly.on_message(sender, message)

    def _find_the_lost(self) -> None:
        """A disconnection does not say whose it is, so this tries everyone's route."""
        participants = self._assembly.participants
        present = [address for address, each in participants.items() if each.is_present]
        unreachable = [address for address in present if not self._send(address, Waiting(""))]
        self._receive()  # their last words
        for address in unreachable:
            if participants[address].is_present:
                self._assembly.on_loss(address)

    def _send(self, address: bytes, message: Message) -> bool:
        """Returns whether the peer is still connected."""
        try:
            self._socket.send_multipart([address, encode(message)], zmq.NOBLOCK)
        except zmq.ZMQError as error:
            return error.errno != zmq.EHOSTUNREACH
        return True
