"""An emulated cluster whose hosts have names, several interfaces and firewalls, like real ones."""

import contextlib
import json
import re
import subprocess
import sys

from benchmarks import testnet
from support.jobs import require

_ENTER = 'echo "$1" > /proc/sys/kernel/hostname; mount --bind "$2" /etc/hosts; shift 2; exec "$@"'
# A worker that checks a sum, and says where it is.
WHEREABOUTS = [sys.executable, "-m", "support.whereabouts"]


class NamedCluster(testnet.EmulatedCluster):
    """Host 0 is node0. As on Debian, a host's own name stands for loopback there."""

    def __init__(self, folder, count):
        super().__init__([None] * count)
        self.folder = folder
        self.name_hosts({f"node{host}": host for host in range(count)})

    def name_hosts(self, names):
        """Processes that are running see the change."""
        for host in range(len(self.mbits)):
            lines = ["127.0.0.1 localhost", f"127.0.1.1 node{host}"]
            lines += [f"{self.address(h)} {n}" for n, h in names.items() if n != f"node{host}"]
            (self.folder / f"hosts{host}").write_text("\n".join([*lines, ""]))

    def on(self, host, command):
        own = [f"node{host}", self.folder / f"hosts{host}"]
        return super().on(host, ["sh", "-c", _ENTER, "sh", *own, *command])

    def add_dead_ends(self):
        """Docker's bridge, and a network that seems to join the hosts, with the default route."""
        for host in range(len(self.mbits)):
            lines = []
            for name, address in (
                ("docker0", "172.17.0.1/16"),
                ("mgmt0", f"10.66.0.{host + 1}/24"),
            ):
                lines += [f"link add {name} up type veth peer name {name}p", f"link set {name}p up"]
                lines += [f"address add {address} dev {name}"]
            self._feed(host, "ip -batch -", [*lines, "route add default via 10.66.0.254"])

    def add_firewalls(self, ports):
        """They drop each new connection, unless it is for ssh or for one of these ports."""
        rules = f"iifname eth0 tcp flags syn / syn,ack tcp dport != {{ 22, {ports} }} drop"
        chain = f"chain input {{ type filter hook input priority 0; {rules}; }}"
        for host in range(len(self.mbits)):
            self._feed(host, "nft -f -", ["table ip firewall {", chain, "}"])

    def _feed(self, host, program, lines):
        command = self.on(host, program.split())
        subprocess.run(command, input="\n".join([*lines, ""]), check=True, text=True)


@contextlib.contextmanager
def named_cluster(folder, count):
    require(testnet.obstacle() is None, testnet.obstacle())
    with NamedCluster(folder, count) as cluster:
        yield cluster


def reports(output):
    """What the workers of WHEREABOUTS said, by rank."""
    found = [json.loads(text) for text in re.findall(r"whereabouts (\{.*\})", output)]
    return sorted(found, key=lambda each: each["rank"])


def places(output):
    """By rank: the host, and the worker's place on it. The ranks must make one whole job."""
    found = reports(output)
    ranks = [(each["rank"], each["size"]) for each in found]
    assert ranks == [(rank, len(found)) for rank in range(len(found))], output
    return [f"{each['host']} {each['local_rank']}/{each['local_size']}" for each in found]
