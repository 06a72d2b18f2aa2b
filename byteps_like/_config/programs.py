"""Runs another program, to ask it about this host."""

import os
import subprocess
from collections.abc import Mapping, Sequence

FAILURES = (OSError, subprocess.TimeoutExpired)


def capture(
    command: Sequence[str], environment: Mapping[str, str] = os.environ, timeout: float = 120
) -> subprocess.CompletedProcess[str]:
    """Runs it without input, and keeps its output. Raises one of FAILURES if it does not finish."""
    return subprocess.run(
        command,
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
        timeout=timeout,
    )
