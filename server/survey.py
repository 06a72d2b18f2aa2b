"""One trial of the paths between hosts. A process on each listens, and then tries the others."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from byteps_like._control import messages
from byteps_like._control.messages import Message
from byteps_like.server import subnets
from byteps_like.server.participant import Process, printable
from byteps_like.server.planning import uses_rdma
from byteps_like.server.subnets import Host

# For the answers. Whatever has not been found faulty by then counts as sound.
_TIME, _TIME_FOR_EACH_PATH = 15.0, 0.1

_numbers = itertools.count(1)


class BadPath(NamedTuple):
    network: str
    source: Host
    target: Host
    address: str  # the target's
    own_mtu: int = 0  # both are 0 if nothing passes
    passing_mtu: int = 0

    def __str__(self) -> str:
        path = f"the path from {name_of(self.source)} to {name_of(self.target)} at {self.address}"
        if not self.passing_mtu:
            return f"{path} carries nothing; check the network cards and the firewalls"
        return (
            f"{path} drops packets of {self.own_mtu} bytes, though those of {self.passing_mtu} "
            "pass; give the hosts and the switch ports one MTU"
        )

    def as_loss_of_network(self) -> str:
        return f"the job does without the network {self.network}: {self}"


def name_of(host: Host) -> str:
    return printable(host[0])


def tcp_networks(everyone: Iterable[Process], agreed: dict[str, str]) -> dict[str, dict[Host, str]]:
    """The networks whose paths can be tried. A job that uses RDMA has none."""
    registers = [each.register for each in everyone]
    return {} if uses_rdma(registers, agreed) else subnets.networks(registers)


class Survey:
    """Takes in messages, and leaves its own in `outbox`."""

    def __init__(
        self,
        processes: Mapping[bytes, Process],
        networks: Mapping[str, Mapping[Host, str]],
        targets_of: Callable[[Host], list[Host]],
        outbox: list[tuple[bytes, Message]],
        now: float,
    ) -> None:
        self.networks = networks
        self.faults: list[BadPath] = []
        self.unplugged = set[Host]()  # those that see the fault in their own interface
        self._number, self._outbox, self._targets_of = next(_numbers), outbox, targets_of
        hosts = {address: subnets.host_of(each.register) for address, each in processes.items()}
        speakers = {host: address for address, host in hosts.items()}
        self.hosts = set(speakers)
        self._with_workers = {hosts[a] for a, each in processes.items() if not each.is_server}
        self.speakers = {address: host for host, address in speakers.items()} if networks else {}
        self._ports: dict[Host, int] = {}
        self._pending: dict[bytes, list[BadPath]] | None = None if self.speakers else {}
        self._deadline = now + _TIME + _TIME_FOR_EACH_PATH * len(speakers) * len(networks)
        outbox.extend((address, messages.Listen(self._number)) for address in self.speakers)

    def is_over(self, now: float) -> bool:
        return self._pending == {} or now > self._deadline

    def on_message(self, sender: bytes, message: Message) -> None:
        is_answer = isinstance(message, messages.Listening | messages.PathsTried)
        if not is_answer or sender not in self.speakers:
            return
        if isinstance(message, messages.Listening) and message.survey == self._number:
            self._ports[self.speakers[sender]] = message.port
            if self._pending is None and len(self._ports) == len(self.speakers):
                self._pending = {address: self._ask(address) for address in self.speakers}
        elif isinstance(message, messages.PathsTried) and message.survey == self._number:
            paths = self._pending.pop(sender, []) if self._pending else []
            if message.is_unplugged:
                self.unplugged.add(self.speakers[sender])
            self.faults += [
                paths[position]._replace(own_mtu=own, passing_mtu=passing)
                for position, own, passing in message.faults
                if position < len(paths)
            ]

    def _ask(self, address: bytes) -> list[BadPath]:
        """Returns the paths that the process is asked to try."""
        source = self.speakers[address]
        paths = [
            BadPath(name, source, target, own[target])
            for name, own in self.networks.items()
            for target in self._targets_of(source)
            if target != source and own[target] and self._ports[target] and self._ports[source]
            if not self._with_workers.isdisjoint((source, target))  # servers need no such path
        ]
        places = [(each.address, self._ports[each.target]) for each in paths]
        self._outbox.append((address, messages.TryPaths(self._number, places)))
        return paths
