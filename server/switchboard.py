"""The scheduler's socket: who is connected, and their sessions."""

import contextlib
from collections.abc import Collection, Iterator, Sequence

import zmq
from zmq.utils.monitor import recv_monitor_message

from byteps_like._config.settings import Settings
from byteps_like._control import messages
from byteps_like._control.connection import use_heartbeats
from byteps_like._control.messages import Message, Resume
from byteps_like._control.session import Session
from byteps_like._network.secret import protect_scheduler
from byteps_like._version import __version__
from byteps_like.errors import SettingsError
from byteps_like.server.strangers import Strangers

# A flood from one peer must neither fill the memory, nor keep the scheduler from its other work.
_QUEUE_LENGTH, _MESSAGES_PER_TURN = 16, 1000
_HANDSHAKE_MS = 10_000
_LAST_WORDS_MS = 1000


class Switchboard:
    def __init__(self, settings: Settings) -> None:
        self._context = zmq.Context()
        self.socket = self._context.socket(zmq.ROUTER)
        self._sessions: dict[bytes, Session] = {}
        # With a secret, a stranger does not get past the handshake.
        self._strangers = Strangers() if settings.secret is None else None
        for option, value in (
            (zmq.ROUTER_MANDATORY, 1),
            (zmq.ROUTER_HANDOVER, 1),  # a process's new connection replaces its old one
            (zmq.MAXMSGSIZE, messages.MAX_REQUEST_BYTES),
            (zmq.RCVHWM, _QUEUE_LENGTH),
            (zmq.SNDHWM, 8 * _QUEUE_LENGTH),
            (zmq.HANDSHAKE_IVL, _HANDSHAKE_MS),
            (zmq.BACKLOG, 4096),
            # Before `bind`, which copies it. With the default in that copy, `close` would wait
            # forever to deliver to a peer that hangs up at the same moment.
            (zmq.LINGER, _LAST_WORDS_MS),
        ):
            self.socket.setsockopt(option, value)
        use_heartbeats(self.socket, settings)
        protect_scheduler(self.socket, settings)
        self.events = self.socket.get_monitor_socket(zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED)

    def listen(self, endpoints: Sequence[str]) -> str:
        """Listens at the first of the endpoints that is free, and returns it."""
        for endpoint in endpoints:
            try:
                self.socket.setsockopt(zmq.IPV6, endpoint.startswith("tcp://["))
                self.socket.bind(endpoint)
                return self.socket.getsockopt_string(zmq.LAST_ENDPOINT)
            except zmq.ZMQError as error:
                reason = zmq.strerror(error.errno or 0)
        remedy = "choose another DMLC_PS_ROOT_PORT"
        if len(endpoints) > 1:
            remedy = f"nor at {len(endpoints) - 1} other ports. Set a free BYTEPS_PORT_RANGE"
        raise SettingsError(
            f"the scheduler cannot listen at {endpoint.removeprefix('tcp://')}: {reason}; {remedy}"
        )

    def close(self) -> None:
        """Tries for a moment to deliver what has been sent."""
        self.socket.disable_monitor()
        self._context.destroy()

    def has_lost_a_connection(self) -> bool:
        """Since the last call."""
        has_lost = False
        while self.events.poll(0):
            event = recv_monitor_message(self.events)
            is_new = event["event"] == zmq.EVENT_ACCEPTED
            has_lost |= not is_new
            if self._strangers is not None:
                (self._strangers.add if is_new else self._strangers.remove)(int(event["value"]))
        if self._strangers is not None:
            self._strangers.check()
        return has_lost

    def receive(self, members: Collection[bytes]) -> Iterator[tuple[bytes, Message]]:
        """Yields each message once, in order. It yields a Resume only from an unknown process."""
        for _ in range(_MESSAGES_PER_TURN + _QUEUE_LENGTH * len(members)):
            if not self.socket.poll(0):
                return
            parts = self.socket.recv_multipart(copy=False)
            sender, *frames = (each.bytes for each in parts)
            self._note_stranger(parts[1], sender in members)
            try:
                message = messages.decode(frames[0])
            except ValueError:
                reason = f"this process does not speak the protocol of byteps_like {__version__}"
                self.send(sender, messages.Refusal.of(SettingsError, reason))
                continue
            if self._is_news(sender, message, frames):
                yield sender, message

    def send(self, address: bytes, message: Message) -> bool:
        """Returns whether the peer is connected."""
        session = self._sessions.get(address)
        return self._send(
            address, session.frames(message) if session else [messages.encode(message)]
        )

    def keep_only(self, members: set[bytes]) -> None:
        """Ends all other sessions."""
        for address in self._sessions.keys() - members:
            del self._sessions[address]

    def _note_stranger(self, frame: zmq.Frame, is_member: bool) -> None:
        if self._strangers is not None:
            with contextlib.suppress(zmq.ZMQError):
                note = self._strangers.remove if is_member else self._strangers.on_message
                note(int(frame.get(zmq.SRCFD)))

    def _is_news(self, sender: bytes, message: Message, frames: Sequence[bytes]) -> bool:
        session = self._sessions.get(sender)
        if isinstance(message, Resume):
            if session is None:
                self._sessions[sender] = Session(sent=message.received, received=message.sent)
            for each in session.frames_after(message.received) if session else ():
                self._send(sender, each)
            return session is None
        session = session or Session()
        is_news = session.takes(frames)
        if session.received:
            self._sessions[sender] = session
        return is_news

    def _send(self, address: bytes, frames: list[bytes]) -> bool:
        try:
            self.socket.send_multipart([address, *frames], zmq.NOBLOCK)
        except zmq.ZMQError as error:
            return error.errno != zmq.EHOSTUNREACH
        return True
