"""This host's network interfaces and routes."""

import contextlib
import fcntl
import os
import socket
import sys
from collections.abc import Collection
from ipaddress import IPv4Interface, IPv6Interface, ip_address, ip_interface
from pathlib import Path

from byteps_like._config.settings import Settings
from byteps_like._network import addresses
from byteps_like.errors import SettingsError

_SIOCGIFFLAGS, _IFF_RUNNING = 0x8913, 0x40
_MOST_NETWORKS = 64

_Address = IPv4Interface | IPv6Interface


def _addresses() -> dict[str, list[_Address]]:
    """By interface, or by a label such as `eth0:1`: the IPv4 addresses, and then those of IPv6."""
    import psutil  # here, so that a job of one process does not pay for the import

    return {
        name: [
            ip_interface(f"{each.address}/{int(ip_address(each.netmask or '::')).bit_count()}")
            for family in (socket.AF_INET, socket.AF_INET6)
            for each in own
            if each.family == family and "%" not in each.address  # which marks a link-local one
        ]
        for name, own in psutil.net_if_addrs().items()
    }


def interfaces() -> dict[str, _Address]:
    """The primary address of each interface that has one."""
    return {name: own[0] for name, own in _addresses().items() if own and ":" not in name}


def _is_running(interface: str) -> bool:
    """Reads its flags. psutil.net_if_stats would raise if any driver refused to give its speed."""
    try:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            request = fcntl.ioctl(probe, _SIOCGIFFLAGS, os.fsencode(interface).ljust(40, b"\0"))
    except OSError:
        return False
    return bool(int.from_bytes(request[16:18], sys.byteorder) & _IFF_RUNNING)


def networks(among: Collection[str] = ()) -> list[tuple[str, float]]:
    """The address/prefix and speed of each interface that may lead to another host.

    If none of those `among` has a link, they count anyway, so that their paths are tried and fail.
    """
    found = {name: own for name, own in interfaces().items() if not own.is_loopback}
    named = [name for name in found if name in among]
    chosen = list(filter(_is_running, named if among else found)) or named
    return [(str(found[name]), nominal_speed(name)) for name in chosen[:_MOST_NETWORKS]]


def has_link_towards(address: str) -> bool:
    """False without a route, or if its interface has no carrier."""
    try:
        return _is_running(interface_towards(address))
    except SettingsError:
        return False


def own_addresses() -> list[str]:
    """The addresses at which another host may reach this one, the fastest first."""
    return [own.partition("/")[0] for own, _ in sorted(networks(), key=lambda each: -each[1])]


def requested_interfaces(settings: Settings) -> list[str]:
    """The interfaces that the user has named, if any. Raises SettingsError if none exists."""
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


def refuse_loopback_node_host(settings: Settings) -> None:
    """For a job with other hosts. Debian's /etc/hosts gives a host's own name 127.0.1.1."""
    name, scheduler = settings.node_host, settings.scheduler_host or "127.0.0.1"
    is_local = addresses.is_loopback(address_towards(scheduler) or "")
    if name and not is_local and addresses.is_loopback(address := addresses.resolve(name) or ""):
        raise SettingsError(
            f"DMLC_NODE_HOST is {name!r}, which resolves to {address} here, so other hosts cannot "
            "reach it; give this host's address instead, or correct /etc/hosts"
        )


def every_address(own_name: str | None = None) -> str:
    """Where to listen for other hosts. That includes IPv6 only if they cannot come by IPv4."""
    named = addresses.resolve(own_name) if own_name else None
    ways = [named] if named and not addresses.is_loopback(named) else own_addresses()
    return "::" if ways and all(map(addresses.is_ipv6, ways)) else "0.0.0.0"


def listen(address: str, port: int) -> socket.socket:
    family, both = addresses.family_of(address), address == "::"
    return socket.create_server(
        (address, port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=both
    )


def address_towards(host: str) -> str | None:
    """This host's address on the route to `host`; None if the name or the route is unknown."""
    for address in addresses.all_of(host):
        with (
            contextlib.suppress(OSError),
            socket.socket(addresses.family_of(address), socket.SOCK_DGRAM) as probe,
        ):
            probe.connect((address, 1))  # only looks up the route; nothing is sent
            return str(probe.getsockname()[0])
    return None


def is_this_host(host: str) -> bool:
    own = address_towards(host)
    return own is not None and (addresses.is_loopback(own) or own == addresses.resolve(host))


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
    if (address := addresses.resolve(host)) is None:
        raise SettingsError(f"{context}, which does not resolve")
    for name, own in interfaces().items():
        if address == str(own.ip) or (addresses.is_loopback(address) and own.is_loopback):
            return name
    for label, listed in _addresses().items():
        if any(address == str(each.ip) for each in listed):
            return label.partition(":")[0]
    raise _no_such_interface(context)


def _no_such_interface(context: str) -> SettingsError:
    present = ", ".join(f"{name} ({own.ip})" for name, own in interfaces().items())
    return SettingsError(f"{context}, but this host's interfaces are: {present}")
