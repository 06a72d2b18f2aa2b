"""This host's network interfaces, routes and ports."""

import array
import contextlib
import fcntl
import os
import socket
import struct
import sys
from collections.abc import Collection
from ipaddress import IPv4Interface
from pathlib import Path

from byteps_like._config.settings import Settings
from byteps_like.errors import SettingsError

_SIOCGIFCONF, _SIOCGIFFLAGS, _SIOCGIFADDR, _SIOCGIFNETMASK = 0x8912, 0x8913, 0x8915, 0x891B
_IFF_RUNNING = 0x40
_MOST_NETWORKS = 64


def interfaces() -> dict[str, IPv4Interface]:
    """Those that have an IPv4 address."""
    found = {}
    for _, name in socket.if_nameindex():
        with contextlib.suppress(OSError):
            address, mask = (_ask(name, each)[4:8] for each in (_SIOCGIFADDR, _SIOCGIFNETMASK))
            found[name] = IPv4Interface((address, int.from_bytes(mask).bit_count()))
    return found


def _ask(interface: str, question: int) -> bytes:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        return fcntl.ioctl(probe, question, os.fsencode(interface).ljust(40, b"\0"))[16:]


def _is_running(interface: str) -> bool:
    try:
        return bool(
            int.from_bytes(_ask(interface, _SIOCGIFFLAGS)[:2], sys.byteorder) & _IFF_RUNNING
        )
    except OSError:
        return False


def networks(among: Collection[str] = ()) -> list[tuple[str, float]]:
    """The address/prefix and speed of each interface that may lead to another host."""
    return [
        (str(own), nominal_speed(name))
        for name, own in interfaces().items()
        if (name in among or not among) and not own.is_loopback and _is_running(name)
    ][:_MOST_NETWORKS]


def own_addresses() -> list[str]:
    """Those at which another host may reach this one, the fastest first."""
    return [own.partition("/")[0] for own, _ in sorted(networks(), key=lambda each: -each[1])]


def requested_interfaces(settings: Settings) -> list[str]:
    """Those that the user allows, if they said. Raises SettingsError if there is no such one."""
    if settings.node_host is not None:
        return [_interface_with(settings.node_host, f"DMLC_NODE_HOST is {settings.node_host!r}")]
    if settings.interface is None:
        return []
    present = interfaces()
    if named := [
        name for each in settings.interface.split(",") if (name := each.strip()) in present
    ]:
        return named
    raise _no_such_interface(f"DMLC_INTERFACE is {settings.interface!r}")


def resolves(host: str) -> bool:
    try:
        return bool(socket.gethostbyname(host))
    except (OSError, UnicodeError):
        return False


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
    own_address = address_towards(host)
    if own_address is None:
        raise _no_such_interface(f"DMLC_INTERFACE is unset and no route leads to {host}")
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
    for name, own in interfaces().items():
        if address == str(own.ip) or (address.startswith("127.") and own.is_loopback):
            return name
    if name := _all_addresses().get(address, ""):
        return name
    raise _no_such_interface(context)


def _all_addresses() -> dict[str, str]:
    """Their interfaces, by address. It has the secondary ones too."""
    entry = struct.Struct("16s4x4s16x")  # a struct ifreq
    table = array.array("B", bytes(entry.size * 4096))
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        said = fcntl.ioctl(
            probe, _SIOCGIFCONF, struct.pack("iP", len(table), table.buffer_info()[0])
        )
    return {
        socket.inet_ntoa(address): os.fsdecode(label.partition(b"\0")[0]).partition(":")[0]
        for label, address in entry.iter_unpack(table[: struct.unpack("iP", said)[0]])
    }


def _no_such_interface(context: str) -> SettingsError:
    present = ", ".join(f"{name} ({own.ip})" for name, own in interfaces().items())
    return SettingsError(f"{context}, but this host's IPv4 interfaces are: {present}")
