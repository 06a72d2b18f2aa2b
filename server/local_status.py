"""Shows a job's status to its own user on the scheduler's host, who need not know the secret."""

import json
import os
import re
import socket
import socketserver
import struct
from collections.abc import Callable
from pathlib import Path

from byteps_like.errors import PeerLostError
from byteps_like.server.status import Status

_TIMEOUT = 5.0
_CREDENTIALS = struct.Struct("iII")


def _prefix() -> str:
    return f"byteps_like-status-{os.geteuid()}-"


def _is_own_user(connection: socket.socket) -> bool:
    """Checks the peer's user id, since an abstract socket has no permissions."""
    raw = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(raw)[1] == os.geteuid())


class LocalStatus(socketserver.ThreadingUnixStreamServer):
    """Call `handle_request` when it is readable."""

    daemon_threads = True
    timeout = 0

    def __init__(self, status: Callable[[], Status]) -> None:
        class Handler(socketserver.BaseRequestHandler):
            def handle(self) -> None:
                self.request.settimeout(_TIMEOUT)
                self.request.sendall(json.dumps(status()).encode())

        # Containers may share a network, and so these names, and yet have equal process ids.
        super().__init__(f"\0{_prefix()}{os.getpid()}-{os.urandom(4).hex()}", Handler)

    def verify_request(self, request: object, client_address: object) -> bool:
        return isinstance(request, socket.socket) and _is_own_user(request)

    def handle_error(self, request: object, client_address: object) -> None:
        """Prints nothing, since a reader that hangs up does not concern the job."""


def local_jobs() -> dict[str, int]:
    """The process id of each of this user's schedulers here, by the name of its socket."""
    listing = Path("/proc/net/unix").read_text(errors="replace")
    found = re.findall(rf"@({_prefix()}([0-9]+)-[0-9a-f]+)$", listing, re.MULTILINE)
    return {name: int(pid) for name, pid in found}


def read_local_status(name: str) -> Status:
    """Raises PeerLostError if the job has ended, or does not answer."""
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(_TIMEOUT)
            connection.connect(f"\0{name}")
            if not _is_own_user(connection):
                raise PermissionError("the job is another user's")
            with connection.makefile("rb") as stream:
                return dict(json.load(stream))
    except (OSError, ValueError) as error:
        raise PeerLostError(f"the job's scheduler does not answer: {error}") from error
