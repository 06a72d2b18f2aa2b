"""Which network interface a process uses, and how fast it is."""

import fcntl
import socket
from pathlib import Path

from byteps_like._settings import Settings
from byteps_like.errors import SettingsError

_SIOCGIFADDR = 0x8915


def interfaces() -> dict[str, str]:
    """The IPv4 address of each interface that has one."""
    found = {}
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            try:
                request = fcntl.ioctl(probe, _SIOCGIFADDR, name.encode().ljust(40, b"\0"))
            except OSError:
                continue
            found[name] = socket.inet_ntoa(request[20:24])
    return found


def requested_interface(settings: Settings) -> str | None:
    """The interface that the user chose, if any. Raises SettingsError if there is no such one."""
    if settings.node_host is not None:
        return _interface_with(settings.node_host, f"DMLC_NODE_HOST is {settings.node_host!r}")
    if settings.interface is not None and settings.interface not in interfaces():
        raise _no_such_interface(f"DMLC_INTERFACE is {settings.interface!r}")
    return settings.interface


def address_towards(host: str) -> str | None:
    """This host's own, on the route there; None if the name or the route is unknown."""
    try:
        return _source_address(host)
    except (OSError, UnicodeError):
        return None


def is_this_host(host: str) -> bool:
    own = address_towards(host)
    return own is not None and (own.startswith("127.") or own == socket.gethostbyname(host))


def _source_address(host: str) -> str:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, 1))  # only looks up the route; nothing is sent
        return str(probe.getsockname()[0])


def interface_towards(host: str) -> str:
    own_address = _source_address(host)
    return _interface_with(own_address, f"DMLC_INTERFACE is unset and the route uses {own_address}")


def nominal_speed(interface: str, devices: Path = Path("/sys/class/net")) -> float:
    """In bits a second, or 0. Virtual interfaces make a figure up, so theirs does not count."""
    folder = devices / interface
    # A bond or a VLAN is as good as the devices beneath it.
    if not any(any(folder.glob(f"{'lower_*/' * depth}device")) for depth in range(3)):
        return 0.0
    try:
        return max(int((folder / "speed").read_text()), 0) * 1e6
    except (OSError, ValueError):
        return 0.0


def _interface_with(host: str, context: str) -> str:
    try:
        address = socket.gethostbyname(host)
    except (OSError, UnicodeError) as error:
        raise SettingsError(f"{context}, which does not resolve: {error}") from error
    for name, own_address in interfaces().items():
        if address == own_address or (address.startswith("127.") and own_address == "127.0.0.1"):
            return name
    raise _no_such_interface(context)


def _no_such_interface(context: str) -> SettingsError:
    present = ", ".join(f"{name} ({address})" for name, address in interfaces().items())
    return SettingsError(f"{context}, but this host's IPv4 interfaces are: {present}")
