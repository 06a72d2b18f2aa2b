"""Decides whether a process that has lost its connection to the scheduler is gone.

The connection may only have been reset, or cut. So what the process's peers say counts for more.
"""

from dataclasses import dataclass

from byteps_like._config.settings import Settings
from byteps_like._control.messages import RECONNECT_TIME
from byteps_like.server.assembly import Assembly
from byteps_like.server.elastic import Memberships
from byteps_like.server.generations import Generations
from byteps_like.server.participant import Participant


@dataclass
class _Absence:
    since: float
    was_silent: bool  # otherwise the connection was closed, as by an exit
    doubted_since: float  # from when nothing has spoken for the process
    not_before: float = 0.0  # for workers that wake up one after another


class Absences:
    def __init__(self, settings: Settings) -> None:
        self.has_launcher = False  # which reports the exits
        self.is_orphaned = False  # the process that started this scheduler has exited
        self._settings = settings
        self._absent: dict[bytes, _Absence] = {}

    def addresses(self) -> set[bytes]:
        return set(self._absent)

    def begin(self, address: bytes, assembly: Assembly, now: float) -> None:
        member = assembly.participants.get(address)
        was_silent = member is not None and self._is_silent(member, now)
        self._absent.setdefault(address, _Absence(now, was_silent, now))

    def end(self, address: bytes) -> None:
        self._absent.pop(address, None)

    def gone(self, job: Generations | Memberships, now: float) -> list[bytes]:
        assembly, connected = job.current, job.connected - self.addresses()
        there = [each for address, each in assembly.participants.items() if address in connected]
        awake = [each for each in there if each.done or not self._is_silent(each, now)]
        is_heard = assembly.started and any(each.is_present for each in awake)
        is_heard &= not any(each.has_failed for each in there)
        # Without a worker nobody could go on, so there is no hurry. They may all be suspended.
        is_idle = assembly.started and not job.is_ending and all(e.is_server for e in awake)
        losses = assembly.losses()

        def is_gone(absence: _Absence, member: Participant | None, hung_up: bool | None) -> bool:
            """`hung_up` is None if no peer has lost the process."""
            is_running = member is not None and member.is_present
            can_wait = is_running or self._settings.is_elastic
            if hung_up is not None and not self._settings.is_elastic:
                return True
            if hung_up:  # it has exited, unless all its connections were reset at once
                return now > absence.since + RECONNECT_TIME / 2
            if hung_up is None and is_running and is_heard:
                absence.doubted_since = now
                return False
            if can_wait and (is_idle or member is None) and not self.is_orphaned:
                absence.doubted_since, absence.not_before = now, now + RECONNECT_TIME
                return now - absence.since > self._patience(absence, member is None)
            if hung_up is not None:  # it has fallen silent towards its peers too
                return now > absence.not_before
            return now > absence.doubted_since + RECONNECT_TIME

        return [
            address
            for address, absence in self._absent.items()
            if is_gone(absence, assembly.participants.get(address), losses.get(address))
        ]

    def _is_silent(self, member: Participant, now: float) -> bool:
        return now - member.heard_at > max(self._settings.heartbeat_timeout, 2) * 0.6

    def _patience(self, absence: _Absence, is_newcomer: bool) -> float:
        if absence.was_silent or self.has_launcher or is_newcomer:
            return self._settings.elastic_timeout
        return self._settings.heartbeat_timeout
