"""A worker's or a server's connection to the scheduler."""

import contextlib
import time
from typing import TypeVar

import zmq

from byteps_like._log import logger
from byteps_like._messages import (
    MAX_MESSAGE_BYTES,
    Done,
    Message,
    Refusal,
    Waiting,
    decode,
    encode,
)
from byteps_like._settings import Settings
from byteps_like._trust import Handshakes
from byteps_like.errors import DeadlineError, JobError, PeerLostError, SettingsError

_M = TypeVar("_M", bound=Message)

_REFUSALS = {error.__name__: error for error in (SettingsError, DeadlineError, PeerLostError)}
_FIRST_NOTICE = 10.0
_NOTICE_INTERVAL = 60.0
# The scheduler speaks every second or so while a job starts.
_SHORTEST_SILENCE = 10.0
_FAREWELL_MS = 1000


class ControlClient:
    def __init__(self, endpoint: str, settings: Settings) -> None:
        self._where = f"the scheduler at {endpoint.removeprefix('tcp://')}"
        self._settings = settings
        self._began = time.monotonic()
        self._next_notice = self._began + min(_FIRST_NOTICE, settings.start_timeout / 2)
        self._heard_at: float | None = None
        self._missing = ""
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.DEALER)
        self._socket.setsockopt(zmq.MAXMSGSIZE, MAX_MESSAGE_BYTES)
        self._handshakes = Handshakes(self._socket, endpoint, settings)
        self._socket.connect(endpoint)

    def send(self, message: Message) -> None:
        with contextlib.suppress(zmq.Again):  # after a refused handshake there is nowhere to send
            self._socket.send(encode(message), zmq.NOBLOCK)

    def expect(self, kind: type[_M]) -> _M:
        while True:
            message = self.poll(0.1)
            if isinstance(message, kind):
                return message
            if message is not None:
                raise JobError(f"{self._where} sent {type(message).__name__} out of turn")
            self._check_patience()

    def poll(self, seconds: float) -> Message | None:
        """Returns the next message that is not a mere notice. Raises if the start has failed."""
        while self._socket.poll(int(seconds * 1000)):
            try:
                message = decode(self._socket.recv())
            except ValueError as error:
                raise JobError(f"{self._where} is not one of this version: {error}") from error
            self._heard_at = time.monotonic()
            if isinstance(message, Refusal):
                raise _REFUSALS.get(message.error, JobError)(f"{self._where}: {message.reason}")
            if not isinstance(message, Waiting):
                return message
            self._missing, seconds = message.missing or self._missing, 0
        return None

    def close(self, done: Done) -> None:
        self.send(done)
        self._context.destroy(linger=_FAREWELL_MS if self._heard_at is not None else 0)

    def _check_patience(self) -> None:
        now = time.monotonic()
        silence = max(self._settings.heartbeat_timeout, _SHORTEST_SILENCE)
        if self._heard_at is not None and now - self._heard_at > silence:
            raise PeerLostError(f"{self._where} has been silent for {silence:g} s during start-up")
        if self._heard_at is None and self._handshakes.are_refused():
            own = "unset" if self._settings.secret is None else "not its job's"
            raise SettingsError(
                f"{self._where} turned this process away: BYTEPS_SECRET is {own}. Give every role "
                "the same one"
            )
        if self._heard_at is None:
            state = f"{self._where} does not answer (see DMLC_PS_ROOT_URI and DMLC_PS_ROOT_PORT)"
        elif self._settings.role == "server":
            return  # workers may take long to call init(), and it is for them to give up
        else:
            state = f"{self._where} is waiting for {self._missing}"
        timeout = self._settings.start_timeout
        if now - self._began > timeout:
            raise DeadlineError(f"no job after {timeout:g} s (BYTEPS_START_TIMEOUT): {state}")
        if now > self._next_notice:
            self._next_notice = now + _NOTICE_INTERVAL
            logger.warning("%s", state)
