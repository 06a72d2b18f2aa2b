"""Whether this process can use RDMA, and with which UCX."""

import os
import re
import resource
import sys
from dataclasses import dataclass
from pathlib import Path

from byteps_like._config.settings import Settings
from byteps_like._network import ucx

DEVICES = Path("/sys/class/infiniband")
_LEAST_LOCKED_BYTES = 256 << 20
_CAP_IPC_LOCK = 14
_RELIABLE = ("rc_", "dc_")
NO_DEVICE = "its host has no RDMA device with an active port"


@dataclass(frozen=True)
class Rdma:
    obstacle: str = ""
    library: str = ""
    speed: float = 0.0  # in bits a second


def survey(settings: Settings) -> Rdma:
    if settings.rdma is False:
        return Rdma("DMLC_ENABLE_RDMA is off")
    if not (ports := active_ports()):
        return Rdma(NO_DEVICE)
    # Unless the user insists on RDMA, any limit rules it out: the job might reach the limit later.
    if (limit := _lockable_bytes()) < (_LEAST_LOCKED_BYTES if settings.rdma else sys.maxsize):
        return Rdma(
            f"it may lock only {limit >> 10} KiB of memory; use `ulimit -l unlimited`, or "
            "Docker's `--ulimit memlock=-1`"
        )
    library = ucx.loaded_library() or settings.ucx_library or _system_library()
    offer = ucx.probe(library, os.environ.get("UCX_TLS", ucx.RDMA_TRANSPORTS))
    if not any(each.startswith(_RELIABLE) for each in offer.transports):
        return Rdma(
            f"{library} does not drive {', '.join(ports)} ({offer.failure or 'no rc transport'}); "
            "install a UCX with verbs, such as Debian's libucx0 with ibverbs-providers, or correct "
            "BYTEPS_UCX_LIBRARY and any UCX_* variables"
        )
    if settings.rdma and any(each.startswith("tcp/") for each in offer.transports):
        return Rdma("UCX_TLS lets UCX fall back to TCP; unset it")
    return Rdma("", library, max(ports.values()))


def active_ports(devices: Path = DEVICES) -> dict[str, float]:
    """The speed of each active port, by a name such as mlx5_0:1."""
    found = {}
    for port in sorted(devices.glob("*/ports/*")):
        try:
            if (port / "state").read_text().split()[-1] == "ACTIVE":
                gigabits = float((port / "rate").read_text().split()[0])
                found[f"{port.parents[1].name}:{port.name}"] = gigabits * 1e9
        except (OSError, ValueError, IndexError):
            continue
    return found


def _system_library() -> str:
    of_conda = Path(sys.prefix) / "lib/libucp.so.0"
    return str(of_conda) if of_conda.exists() else "libucp.so.0"


def _lockable_bytes() -> int:
    """Raises the soft limit first, since batch systems pass on a login shell's low one."""
    most = resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (most, most))
    capabilities = re.findall(r"CapEff:\s*(\w+)", Path("/proc/self/status").read_text())
    is_exempt = any(int(each, 16) >> _CAP_IPC_LOCK & 1 for each in capabilities)
    # In a user namespace, as in a rootless container, the capability lifts nothing.
    users = Path("/proc/self/uid_map")
    is_exempt &= not users.exists() or users.read_text().split() == ["0", "0", "4294967295"]
    return sys.maxsize if is_exempt or most == resource.RLIM_INFINITY else most
