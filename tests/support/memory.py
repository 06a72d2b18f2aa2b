"""What this process holds in memory."""

import contextlib
import re
from pathlib import Path

MIB = 1 << 20


def shared_mib():
    """The resident size of the shared memory that this process has created."""
    total = 0
    for link in list(Path("/proc/self/fd").iterdir()):
        with contextlib.suppress(FileNotFoundError):
            if link.readlink().name.startswith("memfd:byteps_like"):
                total += link.stat().st_blocks * 512
    return total / MIB


def private_mib():
    """The memory that no other process maps."""
    text = Path("/proc/self/smaps_rollup").read_text()
    return sum(map(int, re.findall(r"^Private_(?:Clean|Dirty): +(\d+)", text, re.M))) / 1024


def status_mib(field):
    """A size from /proc/self/status, such as VmSize."""
    text = Path("/proc/self/status").read_text()
    return int(re.search(rf"^{field}:\s+(\d+)", text, re.M)[1]) / 1024


def mappings():
    """How many mappings of the engines' shared memory this process has."""
    return Path("/proc/self/maps").read_text().count("memfd:byteps_like")
