"""The descriptors and cores that this process may use, and how the cores are divided."""

import contextlib
import math
import os
import resource
from collections.abc import Mapping
from pathlib import Path


def raise_file_limit(needed: float = float("inf")) -> None:
    """Raises the limit on descriptors to the hard limit, if it is below `needed`."""
    files, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    if files < needed:
        with contextlib.suppress(ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def usable_cores(
    membership: Path = Path("/proc/self/cgroup"), mount: Path = Path("/sys/fs/cgroup")
) -> int:
    """The cores that this process may run on, less what its cgroups' quotas forbid."""
    cores = len(os.sched_getaffinity(0))
    for line in _read(membership).splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        # A container sees its own group at the root of the mount, whatever the path says.
        path = Path(group.lstrip("/"))
        for folder in (path, *path.parents):
            cores = min(cores, _quota(mount / controllers / folder) or cores)
    return cores


def thread_settings(
    cores: int, workers: int, index: int, environment: Mapping[str, str]
) -> dict[str, str]:
    """Thread counts for one of `workers`, except the counts that the user has set."""
    share = max(1, cores // workers + (index < cores % workers))
    counts = {
        "OMP_NUM_THREADS": share,
        "TF_NUM_INTRAOP_THREADS": share,
        # With one, a finished gradient would wait behind the rest of back-propagation.
        "TF_NUM_INTEROP_THREADS": max(2, share),
    }
    return {name: str(count) for name, count in counts.items() if not environment.get(name)}


def server_threads(cores: int) -> int:
    """Leaves half the cores to the kernel. At most 4, as each thread costs every worker a link."""
    return min(max(cores // 2, 1), 4)


def _quota(folder: Path) -> int | None:
    words = _read(folder / "cpu.max").split()  # cgroup v2, else v1
    words = words or [_read(folder / f"cpu.cfs_{part}_us") for part in ("quota", "period")]
    if len(words) != 2 or not all(word.isdecimal() and int(word) > 0 for word in words):
        return None
    return math.ceil(int(words[0]) / int(words[1]))


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape").strip()
    except OSError:
        return ""
