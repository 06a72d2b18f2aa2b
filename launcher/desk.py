"""The caller's end of `byteps_like.run`'s exchange with its workers."""

import contextlib
import os
import secrets
import socket
import threading
from collections.abc import Sequence
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any, Self

from byteps_like.errors import SettingsError


class Desk:
    """Hands the call to each worker that knows the key, and takes its outcome."""

    def __init__(self, call: bytes, ports: Sequence[int]) -> None:
        """It takes one of the `ports`; with none, only this host can reach it."""
        self._call, self.key = call, secrets.token_hex(16)
        self.outcomes: list[tuple[int, Any]] = []  # ranks and theirs, as they came
        self._clerks: list[tuple[threading.Thread, socket.socket]] = []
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
        for clerk, link in self._clerks:
            with link, contextlib.suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)
            clerk.join()

    def accept(self) -> None:
        link = self.listener.accept()[0]
        clerk = threading.Thread(target=self._serve, args=[os.dup(link.fileno())], daemon=True)
        self._clerks.append((clerk, link))
        clerk.start()

    def _serve(self, descriptor: int) -> None:
        # A stranger, or a worker of whose end the launcher tells.
        lost = contextlib.suppress(AssertionError, AuthenticationError, EOFError, OSError)
        with Connection(descriptor) as worker, lost:
            deliver_challenge(worker, self.key.encode())
            answer_challenge(worker, self.key.encode())
            worker.send_bytes(self._call)
            rank, outcome = worker.recv()
            self.outcomes.append((rank, outcome))
            worker.send_bytes(b"")


def _listen(ports: Sequence[int]) -> socket.socket:
    for port in ports:
        with contextlib.suppress(OSError):
            return socket.create_server(("", port), backlog=socket.SOMAXCONN)
    raise SettingsError("no port is free for the workers' calls; widen BYTEPS_PORT_RANGE")
