"""A process's part in a survey of the paths between the job's hosts. See server/survey.py."""

import contextlib
import queue
import socket
import threading
from collections import deque

from byteps_like._config.settings import Settings
from byteps_like._control.messages import Listen, Listening, PathsTried, TryPaths
from byteps_like._network import addresses, interfaces, ports, ucx

_USUAL_TIME = 0.05
_MOST_OPEN = 64
_MOST_FAULTS = 10_000  # more would not fit into a message


class PathTrials:
    def __init__(self) -> None:
        self._listener: socket.socket | None = None
        self._taker: threading.Thread | None = None
        self._results = queue.SimpleQueue[PathsTried]()

    def listen(self, request: Listen, settings: Settings) -> Listening:
        self.close()
        with ucx.environment_lock:
            # Then a firewall may well block the trials, and yet let the gradients through.
            if ucx.is_users_choice():
                return Listening(request.survey, 0)
        address = "::" if any(map(addresses.is_ipv6, interfaces.own_addresses())) else "0.0.0.0"
        for port in ports.for_ucx(settings.ports) if settings.ports else [0]:
            with contextlib.suppress(OSError):
                self._listener = interfaces.listen(address, port)
                self._taker = threading.Thread(target=_take, args=[self._listener], daemon=True)
                self._taker.start()
                return Listening(request.survey, self._listener.getsockname()[1])
        return Listening(request.survey, 0)

    def begin(self, request: TryPaths) -> None:
        """In a thread, since a bad path takes seconds."""
        from byteps_like._network.paths import try_paths  # here, as asyncio is slow to import

        def run() -> None:
            faults = try_paths(request.places)[:_MOST_FAULTS]
            with ucx.environment_lock:
                first = request.places[faults[0].position][0] if faults else None
                is_unplugged = first is not None and not interfaces.has_link_towards(first)
            self._results.put(PathsTried(request.survey, [*faults], is_unplugged))

        thread = threading.Thread(target=run, name="bps-paths", daemon=True)
        thread.start()
        thread.join(_USUAL_TIME)

    def results(self) -> list[PathsTried]:
        return [self._results.get() for _ in range(self._results.qsize())]

    def close(self) -> None:
        listener, self._listener = self._listener, None
        if listener is not None and self._taker is not None:
            with listener, contextlib.suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)
                self._taker.join()


def _take(listener: socket.socket) -> None:
    """Empties the listener's queue, which a large job would fill. It reads nothing."""
    taken = deque[socket.socket]()
    with contextlib.suppress(OSError):
        while True:
            taken.append(listener.accept()[0])
            taken[-1].setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, ports.WITH_RESET)
            if len(taken) > _MOST_OPEN:
                taken.popleft().close()
    for each in taken:
        each.close()
