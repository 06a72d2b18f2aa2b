"""Keeps an elastic job's bad hosts and dead networks out of its generations."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

from byteps_like._control.messages import Message
from byteps_like.server import subnets
from byteps_like.server.membership import Candidate, State
from byteps_like.server.subnets import Host
from byteps_like.server.survey import BadPath, Survey, name_of, tcp_networks

_FIRST_PAUSE, _LONGEST_PAUSE = 5.0, 600.0


class Worth(NamedTuple):
    workers: int
    processes: int
    commit: int  # the newest that it has; 0 for none
    is_unplugged: bool = False


class _Ban(NamedTuple):
    reason: str
    pause: float
    until: float


def best_group(
    worths: Mapping[Host, Worth], faults: Iterable[BadPath], required: Collection[Host] = ()
) -> set[Host]:
    """Hosts with no fault between them: the required ones, one with a commit, and many others."""
    foes = defaultdict[Host, set[Host]](set)
    for each in faults:
        foes[each.source].add(each.target)
        foes[each.target].add(each.source)

    def around(kept: Collection[Host]) -> set[Host]:
        group = set(worths).difference(*(foes[each] for each in kept))
        while quarrels := {each: own for each in group if (own := len(foes[each] & group))}:
            group.remove(
                max(quarrels, key=lambda each: (quarrels[each], -worths[each].workers, each))
            )
        return group

    if required or not foes:
        return around(required)
    return max((around([each]) for each in list(foes)), key=lambda each: merit(worths, each))


def merit(worths: Mapping[Host, Worth], group: Collection[Host]) -> tuple[int, ...]:
    """Nobody could join a host that is alone since it has no link, so it is the last choice."""
    own = [worths[each] for each in group]
    newest = max((each.commit for each in own), default=0)
    is_open = len(own) > 1 or not any(each.is_unplugged for each in own)
    workers, processes = sum(e.workers for e in own), sum(e.processes for e in own)
    return newest > 0, is_open, workers, len(own), processes, newest


class Reach:
    """Has the paths tried whenever a host is new or a generation has failed."""

    def __init__(self, outbox: list[tuple[bytes, Message]], say: Callable[[str], None]) -> None:
        self.survey: Survey | None = None
        self.dead = set[str]()  # networks
        self._outbox, self._say = outbox, say
        self._sound = set[Host]()  # they all reach each other
        self._bans: dict[Host, _Ban] = {}

    def trust(self, members: Iterable[Candidate]) -> None:
        self._sound = {subnets.host_of(each.register) for each in members}

    def doubt(self) -> None:
        """After a failure."""
        self.survey, self._sound = None, set()

    def review(
        self, state: State, may_begin: bool, is_short: Callable[[], bool], now: float
    ) -> None:
        """Begins or concludes a survey, and marks the processes that must not be seated."""
        present = {a: each for a, each in state.processes.items() if not each.is_absent}
        hosts = {a: subnets.host_of(each.register) for a, each in state.processes.items()}
        self._sound &= set(hosts.values())
        # The paths to a process that has died would seem bad.
        if self.survey is not None and not self.survey.speakers.keys() <= present.keys():
            self.survey = None
        if self.survey is None and may_begin:
            banned = {host for host, ban in self._bans.items() if now < ban.until}
            self._mark(state, hosts)
            if {hosts[a] for a in present} - banned - self._sound and is_short():
                # The hosts that were kept may be the bad ones, so all are weighed anew.
                banned, self._sound = set(), set()
            self._begin(state, {a: p for a, p in present.items() if hosts[a] not in banned}, now)
        if self.survey is not None and self.survey.is_over(now):
            self._conclude(self.survey, state, now)
            self.survey = None
        self._mark(state, hosts)

    def _mark(self, state: State, hosts: Mapping[bytes, Host]) -> None:
        state.is_surveying = self.survey is not None
        for address, each in state.processes.items():
            each.is_barred = each.is_waiting and hosts[address] not in self._sound
            each.fault = self._bans[hosts[address]].reason if hosts[address] in self._bans else ""

    def _begin(self, state: State, processes: Mapping[bytes, Candidate], now: float) -> None:
        hosts = list({subnets.host_of(each.register) for each in processes.values()})
        if new := [each for each in hosts if each not in self._sound]:
            networks = tcp_networks(processes.values(), state.agreement.texts())
            if not self._sound:
                self.dead = set()
            alive = {name: own for name, own in networks.items() if name not in self.dead}
            sound = set(self._sound)
            self.survey = Survey(
                processes,
                alive or networks,
                lambda source: new if source in sound else hosts,
                self._outbox,
                now,
            )

    def _conclude(self, survey: Survey, state: State, now: float) -> None:
        worths = {host: Worth(0, 0, 0, host in survey.unplugged) for host in survey.hosts}
        for each in state.processes.values():
            if own := worths.get(host := subnets.host_of(each.register)):
                worths[host] = own._replace(
                    workers=own.workers + (not each.is_server),
                    processes=own.processes + 1,
                    commit=max(own.commit, each.register.commit),
                )
        groups = [
            best_group(worths, [e for e in survey.faults if e.network == name], self._sound)
            for name in survey.networks
        ]
        group = max(groups, key=lambda each: merit(worths, each), default=survey.hosts)
        self._sound |= group
        for fault in survey.faults:
            if {fault.source, fault.target} <= group and fault.network not in self.dead:
                self.dead.add(fault.network)
                self._say(fault.as_loss_of_network())
        for host in survey.hosts:
            earlier = self._bans.pop(host, None)
            if host not in group:
                self._ban(
                    host, [e for e in survey.faults if host in (e.source, e.target)], earlier, now
                )

    def _ban(self, host: Host, faults: list[BadPath], earlier: _Ban | None, now: float) -> None:
        fault = min(faults, key=lambda each: (self._sound.isdisjoint(each[1:3]), each))
        pause = min(2 * earlier.pause, _LONGEST_PAUSE) if earlier else _FIRST_PAUSE
        self._bans[host] = _Ban(f"host {name_of(host)} is left out: {fault}", pause, now + pause)
        if earlier is None:
            self._say(f"{self._bans[host].reason}. It will be tried again")
