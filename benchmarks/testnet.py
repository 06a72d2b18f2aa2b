"""An emulated cluster on one machine: a network namespace for each host, joined by bridges.

The bridges have a namespace of their own, so no packet can leave the emulation. It needs root.
"""

import itertools
import os
import shutil
import socket
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from typing_extensions import Self

# A host's speed in Mbit/s each way, or one for each of its NICs. None leaves a link unshaped.
Speeds = int | None | tuple[int | None, ...]

_numbers = itertools.count()
# A host name and a /dev/shm of its own, so that no library takes a short cut between hosts.
_ENTER = 'echo "$1" > /proc/sys/kernel/hostname; mount -t tmpfs shm /dev/shm; shift; exec "$@"'


def obstacle() -> str | None:
    """Why no cluster can be made here, if so."""
    if os.geteuid() != 0:
        return "network namespaces need root"
    if not all(map(shutil.which, ["ip", "tc", "unshare"])):
        return "network namespaces need iproute2 and util-linux"
    if subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True).returncode:
        return "this container may not create network namespaces"
    return None


def has_congestion_control(name: str) -> bool:
    with socket.socket() as probe:
        try:
            probe.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, name.encode())
        except FileNotFoundError:
            return False
    return True


class EmulatedCluster:
    def __init__(
        self,
        mbits: Sequence[Speeds],
        congestion: str | None = None,
        round_trip_ms: float = 0,
        ipv6: bool = False,
    ) -> None:
        """One host for each entry. The hosts' NICs of one number share a bridge and a subnet.

        `congestion` is TCP's algorithm, such as "cubic". The round trip is between any two hosts.
        With `ipv6`, the NICs have no IPv4 addresses.
        """
        self.mbits = list(mbits)
        self._congestion, self._round_trip_ms = congestion, round_trip_ms
        self._ipv6 = ipv6
        self._prefix = f"bps{os.getpid()}.{next(_numbers)}"
        self._created: list[str] = []
        self._delay_line: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        try:
            self._build()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        if self._delay_line is not None:
            with self._delay_line as process:
                process.kill()
        while self._created:
            _run(f"ip netns delete {self._created.pop()}")

    def address(self, host: int, nic: int = 0) -> str:
        return f"fd77:{nic + 1}::{host + 1}" if self._ipv6 else f"10.77.{nic}.{host + 1}"

    def on(self, host: int, command: Sequence[str]) -> list[str]:
        """The command line that runs `command` on a host."""
        enter = [
            "ip",
            "netns",
            "exec",
            self._namespace(host),
            "unshare",
            "--uts",
            "--ipc",
            "--mount",
        ]
        return [*enter, "sh", "-c", _ENTER, "sh", self.address(host), *command]

    def bytes_sent(self, host: int, nic: int = 0) -> int:
        counter = f"/sys/class/net/eth{nic}/statistics/tx_bytes"
        return int(_run(f"ip netns exec {self._namespace(host)} cat {counter}"))

    def cut_off(self, host: int, nic: int = 0, directions: Sequence[str] = ("in", "out")) -> None:
        """Silently drops all that the host sends or should receive on that NIC."""
        for each in directions:
            self.drop(host, each, f"{each[0]}ifname eth{nic}")

    def drop(self, host: int, direction: str, condition: str) -> None:
        """Drops the packets that come "in" or go "out", if they meet a condition of nftables."""
        hook = f"{direction}put"
        chain = f"chain {hook} {{ type filter hook {hook} priority 0; {condition} drop; }}"
        self._feed_nft(host, f"table inet partition {{\n{chain}\n}}")

    def mend(self, host: int) -> None:
        """Undoes `cut_off` and `drop`."""
        self._feed_nft(host, "table inet partition\ndelete table inet partition")

    def limit_switch_port(self, host: int, mtu: int, nic: int = 0) -> None:
        _run(f"ip -n {self._namespace('switch')} link set port{host}n{nic} mtu {mtu}")

    def plug(self, host: int, nic: int, is_in: bool) -> None:
        """The host sees its card's carrier come or go."""
        state = "up" if is_in else "down"
        _run(f"ip -n {self._namespace('switch')} link set port{host}n{nic} {state}")

    def _feed_nft(self, host: int, rules: str) -> None:
        command = ["ip", "netns", "exec", self._namespace(host), "nft", "-f", "-"]
        subprocess.run(command, input=f"{rules}\n", check=True, text=True)

    def _namespace(self, host: int | str) -> str:
        return f"{self._prefix}-{host}"

    def _add(self, host: int | str) -> str:
        namespace = self._namespace(host)
        _run(f"ip netns add {namespace}")
        self._created.append(namespace)
        return namespace

    def _build(self) -> None:
        switch = self._add("switch")
        links = {
            (host, nic): mbit
            for host, speeds in enumerate(self.mbits)
            for nic, mbit in enumerate(speeds if isinstance(speeds, tuple) else [speeds])
        }
        for nic in {nic for _, nic in links}:
            _run(f"ip -n {switch} link add bridge{nic} mtu 9000 up type bridge")
        for host in range(len(self.mbits)):
            _run(f"ip -n {self._add(host)} link set lo up")
        if self._round_trip_ms:
            self._start_delay_line([f"near{host}n{nic}:far{host}n{nic}" for host, nic in links])
        for (host, nic), mbit in links.items():
            self._add_link(host, nic, mbit)

    def _start_delay_line(self, pairs: list[str]) -> None:
        seconds = self._round_trip_ms / 4e3  # a round trip crosses two links twice
        program = [sys.executable, "-I", str(Path(__file__).with_name("delay_line.py"))]
        enter = ["nice", "-n", "-20", "ip", "netns", "exec", self._namespace("switch")]
        self._delay_line = subprocess.Popen(
            [*enter, *program, str(seconds), *pairs], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        if not (self._delay_line.stdout and self._delay_line.stdout.readline()):
            raise RuntimeError("the delay line did not start")

    def _add_link(self, host: int, nic: int, mbit: int | None) -> None:
        own, switch = self._namespace(host), self._namespace("switch")
        device, link, bridge = f"eth{nic}", f"{host}n{nic}", f"bridge{nic}"
        if self._round_trip_ms:
            _run(f"ip -n {switch} link set far{link} mtu 9000 master {bridge} up")
            bridge = f"lead{link}"
            _run(f"ip -n {switch} link add {bridge} mtu 9000 up type bridge")
            _run(f"ip -n {switch} link set near{link} mtu 9000 master {bridge} up")
        port = f"port{link}"
        peer = f"peer name {port} mtu 9000 netns {switch}"
        _run(f"ip -n {own} link add {device} mtu 9000 type veth {peer}")
        _run(f"ip -n {switch} link set {port} master {bridge} up")
        prefix = "64 nodad" if self._ipv6 else "24"
        _run(f"ip -n {own} address add dev {device} {self.address(host, nic)}/{prefix}")
        _run(f"ip -n {own} link set {device} up")
        if self._congestion:
            route = f"10.77.{nic}.0/24 dev {device} src {self.address(host, nic)}"
            _run(f"ip -n {own} route replace {route} congctl {self._congestion}")
        for namespace, end in ((own, device), (switch, port)) if mbit else ():
            shape = f"tbf rate {mbit}mbit burst 256kb latency 50ms"
            _run(f"tc -n {namespace} qdisc add dev {end} root {shape}")


def _run(line: str) -> str:
    return subprocess.run(line.split(), check=True, stdout=subprocess.PIPE, text=True).stdout
