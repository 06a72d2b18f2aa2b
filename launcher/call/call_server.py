"""The caller's end of `byteps_like.run`'s exchange with its workers."""

import contextlib
import math
import secrets
import socket
import threading
import time
from collections.abc import Sequence
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any, Self

from byteps_like.errors import SettingsError

_TIME_TO_PROVE = 60.0


class Desk:
    """Hands the call to each worker that knows the key, and takes its outcome."""

    def __init__(self, call: bytes, ports: Sequence[int]) -> None:
        """It takes one of the `ports`; with none, only this host can reach it."""
        self._call, self.key = call, secrets.token_hex(16)
        self.outcomes: list[tuple[int, Any]] = []  # ranks and theirs, as they came
        self._clerks: dict[socket.socket, threading.Thread] = {}
        self._unproven: dict[socket.socket, float] = {}  # since when
        if ports:
            self.listener = _listen(ports)
            self.address = str(self.listener.getsockname()[1])
        else:
            self.address = f"byteps_like-call-{secrets.token_hex(8)}"
            self.listener = socket.socket(socket.AF_UNIX)
            self.listener.bind(f"\0{self.address}")
            self.listener.listen(socket.SOMAXCONN)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.listener.close()
        for link, clerk in self._clerks.items():
            _hang_up(link)
            clerk.join()
            link.close()

    def accept(self) -> None:
        self._send_strangers_away()
        with contextlib.suppress(OSError):
            link = self.listener.accept()[0]
            clerk = threading.Thread(target=self._serve, args=[link, link.dup()], daemon=True)
            self._clerks[link], self._unproven[link] = clerk, time.monotonic()
            clerk.start()

    def _send_strangers_away(self) -> None:
        for link, clerk in list(self._clerks.items()):
            if time.monotonic() - self._unproven.get(link, math.inf) > _TIME_TO_PROVE:
                _hang_up(link)
                clerk.join()
            if not clerk.is_alive():
                link.close()
                del self._clerks[link]
                self._unproven.pop(link, None)

    def _serve(self, link: socket.socket, own: socket.socket) -> None:
        # A stranger, or a worker of whose end the launcher tells.
        lost = contextlib.suppress(AssertionError, AuthenticationError, EOFError, OSError)
        with Connection(own.detach()) as worker, lost:
            deliver_challenge(worker, self.key.encode())
            answer_challenge(worker, self.key.encode())
            del self._unproven[link]
            worker.send_bytes(self._call)
            rank, outcome = worker.recv()
            self.outcomes.append((rank, outcome))
            worker.send_bytes(b"")


def _hang_up(link: socket.socket) -> None:
    with contextlib.suppress(OSError):
        link.shutdown(socket.SHUT_RDWR)


def _listen(ports: Sequence[int]) -> socket.socket:
    for port in ports:
        with contextlib.suppress(OSError):
            return socket.create_server(("", port), backlog=socket.SOMAXCONN)
    raise SettingsError("no port is free for the workers' calls; widen BYTEPS_PORT_RANGE")
