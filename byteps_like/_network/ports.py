"""Hands out the ports of BYTEPS_PORT_RANGE."""

import contextlib
import random
import socket
import time
from collections.abc import Iterator
from pathlib import Path

from byteps_like._log import logger

_TIME_FOR_NEIGHBOURS = 1.0  # a port also seems taken while another process tries it
_LONGEST_TIME_WAIT = 65.0
_TIME_WAIT = "06"


def for_schedulers(ports: range) -> range:
    """Apart from UCX's, on which whoever looks for a scheduler must not knock."""
    return ports[: min(len(ports) // 4, 16)]


def free_for_ucx(ports: range) -> Iterator[int]:
    """Until there is no hope of another. UCX cannot reuse a port for a minute after it closed."""
    own = ports[len(for_schedulers(ports)) :]
    began = time.monotonic()
    patience, has_said = _TIME_FOR_NEIGHBOURS, False
    while True:
        is_last_round = time.monotonic() > began + patience
        # Not from the program's generator, whose seed all ranks may share.
        yield from filter(_is_free, random.Random().sample(own, len(own)))
        if not has_said and _cooling_down() & set(own):
            logger.warning("waiting for an earlier job's ports; widen BYTEPS_PORT_RANGE")
            patience, has_said = _LONGEST_TIME_WAIT, True
        elif is_last_round:
            return
        time.sleep(0.2)


def _is_free(port: int) -> bool:
    with socket.socket() as probe, contextlib.suppress(OSError):
        probe.bind(("", port))
        return True
    return False


def _cooling_down() -> set[int]:
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()]
    return {int(row[1].partition(":")[2], 16) for row in rows if row[3] == _TIME_WAIT}
