"""A process's connection to the scheduler."""

import contextlib
import socket
import time
from ipaddress import IPv4Address
from typing import TypeVar
from urllib.parse import urlsplit

import zmq

from byteps_like import _native
from byteps_like._config.settings import Settings
from byteps_like._control import messages
from byteps_like._control.messages import Message
from byteps_like._log import logger
from byteps_like._network import interfaces, ports, ucx
from byteps_like._network.secret import Handshakes
from byteps_like.errors import DeadlineError, JobError, PeerLostError, SettingsError

_M = TypeVar("_M", bound=Message)

_REFUSALS = {error.__name__: error for error in (SettingsError, DeadlineError, PeerLostError)}
FIRST_NOTICE = 10.0
_NOTICE_INTERVAL = 60.0
# The scheduler speaks every second or so while a job starts.
_SHORTEST_SILENCE = 3.0
_GOODBYE_MS = 1000
_NAME_RETRY = 0.5


class Dismissal(SystemExit):
    """An elastic job no longer needs this process."""


class ControlClient:
    """One connection for all generations, since the scheduler knows a process by it."""

    def __init__(self, endpoint: str, settings: Settings) -> None:
        self.endpoint = endpoint
        self.generation = 0
        self._where = f"the scheduler at {endpoint.removeprefix('tcp://')}"
        self.outdated = 0  # the latest generation that should end
        self.is_cut_off = False
        self._final_error: BaseException | None = None
        self._awaits_acceptance = False
        self._heard_at: float | None = None
        self._kept_from_children = _native.JobSockets()
        self._start_clock(settings)
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.DEALER)
        self._socket.setsockopt(zmq.MAXMSGSIZE, messages.MAX_MESSAGE_BYTES)
        self._socket.setsockopt(zmq.RCVHWM, 0)  # with a full queue it would answer no heartbeat
        self._handshakes = Handshakes(self._socket, endpoint, settings)
        self._socket.connect(endpoint)

    def begin_generation(self, settings: Settings) -> None:
        self.generation += 1
        # Ignore messages until Accepted, since those for a failed attempt may still arrive.
        self._awaits_acceptance = settings.is_elastic and self.generation > 1
        self._start_clock(settings)

    def _start_clock(self, settings: Settings) -> None:
        self._settings = settings
        self._began = time.monotonic()
        self._next_notice = self._began + min(FIRST_NOTICE, settings.start_timeout / 2)
        self._missing = ""

    def await_names(self) -> None:
        """Waits for host names to resolve. In Kubernetes or Compose they do only after a while."""
        scheduler = ports.tcp_host(self.endpoint)
        names = {"DMLC_PS_ROOT_URI": scheduler, "DMLC_NODE_HOST": self._settings.node_host}
        for variable, name in names.items() if self._heard_at is None else ():
            while name is not None:
                with ucx.environment_lock:
                    if interfaces.resolves(name):
                        break
                self._keep_waiting(f"{variable} is {name!r}, which does not resolve yet")
                time.sleep(_NAME_RETRY)

    def has_lost_scheduler(self) -> bool:
        return self._handshakes.was_dropped()

    def send(self, message: Message) -> None:
        with contextlib.suppress(zmq.Again):  # after a refused handshake there is nowhere to send
            self._socket.send(messages.encode(message), zmq.NOBLOCK)

    def ask(self, question: Message, kind: type[_M]) -> _M:
        if self._final_error is not None and self._settings.is_elastic:
            raise self._final_error  # it came while the job was running
        self.send(question)
        if self._heard_at is not None:
            self._heard_at = time.monotonic()  # its silence counts only from this question
        while True:
            is_lost = self.has_lost_scheduler()  # first, so that its last messages are still read
            message = self.poll(0 if is_lost else 0.1)
            if isinstance(message, kind):
                return message
            if message is not None:
                raise JobError(f"{self._where} sent {type(message).__name__} out of turn")
            if is_lost:
                raise self._loss(f"lost {self._where}; it has exited, or dropped this process")
            self._check_deadlines()

    def poll(self, seconds: float) -> Message | None:
        """Returns the next message that is not a mere notice. Raises if the start has failed."""
        while self._socket.poll(int(seconds * 1000)):
            try:
                message = messages.decode(self._socket.recv())
            except ValueError as error:
                raise JobError(f"{self._where} is not one of this version: {error}") from error
            if self._heard_at is None:
                self._keep_from_children()
            self._heard_at = time.monotonic()
            seconds = 0
            if isinstance(message, messages.Refusal):
                self._on_refusal(message)
            elif isinstance(message, messages.Accepted):
                self._awaits_acceptance &= message.generation != self.generation
            elif isinstance(message, messages.EndGeneration):
                self.outdated = max(self.outdated, message.generation)
            elif isinstance(message, messages.Waiting):
                self._missing = message.missing or self._missing
            elif not self._awaits_acceptance:
                return message
        return None

    def _on_refusal(self, refusal: messages.Refusal) -> None:
        if refusal.error == messages.DISMISSED:
            self._final_error = Dismissal(0)
        elif refusal.error != PeerLostError.__name__ or not self._settings.is_elastic:
            error = _REFUSALS.get(refusal.error, JobError)
            self._final_error = error(f"{self._where}: {refusal.reason}")
        elif self._awaits_acceptance:
            return
        else:
            raise PeerLostError(f"{self._where}: {refusal.reason}")
        raise self._final_error

    def _loss(self, reason: str) -> BaseException:
        self.is_cut_off = True
        if self._settings.is_elastic:
            reason += (
                ". The membership cannot change without it; run the job again, from its backup"
            )
            return self._final_error or PeerLostError(reason)
        return PeerLostError(reason)

    def close(self, has_finished: bool = False) -> None:
        self.send(messages.Goodbye(has_finished))
        is_heard = self._heard_at is not None and not self.has_lost_scheduler()
        self._socket.disable_monitor()
        self._context.destroy(linger=_GOODBYE_MS if is_heard else 0)

    def _keep_from_children(self) -> None:
        """Has forked children close this connection, so that it ends when this process does."""
        address = urlsplit(self.endpoint)
        if address.scheme != "tcp":
            return
        # If this fails, a heartbeat tells the scheduler of this process's death.
        with ucx.environment_lock, contextlib.suppress(OSError):
            for host in socket.gethostbyname_ex(address.hostname or "")[2]:
                self._kept_from_children.add_peer(
                    int(IPv4Address(host)) << 16 | (address.port or 0)
                )

    def _check_deadlines(self) -> None:
        now = time.monotonic()
        silence = max(self._settings.heartbeat_timeout * 3 / 4, _SHORTEST_SILENCE)
        if self._heard_at is not None and now - self._heard_at > silence:
            raise self._loss(f"{self._where} has been silent for {silence:g} s")
        if self._heard_at is None and self._handshakes.are_refused():
            own = "unset" if self._settings.secret is None else "not its job's"
            raise SettingsError(
                f"{self._where} turned this process away: BYTEPS_SECRET is {own}. Give every role "
                "the same one"
            )
        if self._heard_at is None and self.endpoint.startswith("ipc:"):
            state = (
                "rank 0 has not called init(). If no launcher has started this process, unset the "
                "variables that one has left, such as OMPI_* or BYTEPS_LOCAL_SIZE"
            )
        elif self._heard_at is None:
            state = f"{self._where} does not answer (see DMLC_PS_ROOT_URI and DMLC_PS_ROOT_PORT)"
        elif self._settings.role == "server":
            return  # workers may take long to call init(), and it is for them to give up
        else:
            state = f"{self._where} is waiting for {self._missing}"
        self._keep_waiting(state)

    def _keep_waiting(self, state: str) -> None:
        now, timeout = time.monotonic(), self._settings.start_timeout
        is_timed_there = self._settings.is_elastic and self._heard_at is not None
        if now - self._began > timeout and not is_timed_there:
            raise DeadlineError(f"no job after {timeout:g} s (BYTEPS_START_TIMEOUT): {state}")
        if now > self._next_notice:
            self._next_notice = now + _NOTICE_INTERVAL
            logger.warning("%s", state)
