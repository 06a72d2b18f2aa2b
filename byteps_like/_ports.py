"""Hands out the ports of BYTEPS_PORT_RANGE."""

import contextlib
import random
import socket
import time
from collections.abc import Iterator
from pathlib import Path

from byteps_like._log import logger

_LONGEST_TIME_WAIT = 65.0
_TIME_WAIT = "06"


def for_schedulers(ports: range) -> range:
    """Apart from UCX's, on which whoever looks for a scheduler must not knock."""
    return ports[: min(len(ports) // 4, 16)]


def free_for_ucx(ports: range) -> Iterator[int]:
    """Until there is no hope of another. UCX cannot reuse a port for a minute after it closed."""
    own = ports[len(for_schedulers(ports)) :]
    deadline, has_said = time.monotonic() + _LONGEST_TIME_WAIT, False
    while True:
        is_last_round = time.monotonic() > deadline or not _cooling_down() & set(own)
        # Not from the program's generator, whose seed all ranks may share.
        yield from filter(_is_free, random.Random().sample(own, len(own)))
        if is_last_round:
            return
        if not has_said:
            logger.warning(
                "waiting for an earlier job's ports; a wider BYTEPS_PORT_RANGE spares that"
            )
            has_said = True
        time.sleep(1)


def _is_free(port: int) -> bool:
    with socket.socket() as probe, contextlib.suppress(OSError):
        probe.bind(("", port))
        return True
    return False


def _cooling_down() -> set[int]:
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()]
    return {int(row[1].partition(":")[2], 16) for row in rows if row[3] == _TIME_WAIT}
