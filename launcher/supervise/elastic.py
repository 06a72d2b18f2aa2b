"""Keeps an elastic job's slots filled, as processes fail and hosts come and go."""

import secrets
import signal
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from byteps_like._config.settings import Settings
from byteps_like._control.rendezvous import PROCESS_NAME
from byteps_like.launcher.start.group import Child
from byteps_like.launcher.start.site import Site
from byteps_like.launcher.supervise.supervisor import Supervisor, fate
from byteps_like.server.elastic import Memberships
from byteps_like.server.scheduler import Scheduler

_LONGEST_PAUSE = 60.0
_LAST_WORDS = 5.0


@dataclass(frozen=True)
class Slot:
    host: str
    number: int
    is_server: bool = False


@dataclass
class _Occupant:
    child: Child
    is_leaving: bool = False  # at the launcher's wish, so that its end is no failure


class ElasticSupervisor(Supervisor):
    def __init__(
        self,
        site: Site,
        scheduler: Scheduler[Memberships],
        settings: Settings,
        slots: Callable[[], Sequence[Slot]],
        start: Callable[[Slot, dict[str, str]], Child],
        max_restarts: int,
    ) -> None:
        super().__init__(site, None, settings)
        self._memberships, self._settings = scheduler.job, settings
        self._slots, self._start, self._restarts_left = slots, start, max_restarts
        self._occupants: dict[Slot, _Occupant] = {}
        self._not_before: dict[Slot, float] = {}
        self._pauses: dict[Slot, float] = {}
        self._is_finishing = False
        self._failures: list[_Occupant] = []  # of workers

    def _watch(self) -> None:
        while self._signal is None:
            wanted = self._wanted()
            with self._memberships() as job:
                self._note_exits(job)
                if job.failure is not None:
                    break
                self._end_the_unwanted(job, set(wanted))
            if not self._is_finishing:
                self._fill_slots(wanted)
            workers = [slot for slot in self._occupants if not slot.is_server]
            if not workers and (self._is_finishing or self._restarts_left < 0):
                break
            self._attend()
        self._wait(lambda: False, _LAST_WORDS)
        with self._memberships() as job:
            self._note_exits(job)
            if job.failure is not None and not self._is_finishing:
                self._console.say(job.failure.reason)

    def _conclude(self) -> int:
        self._stop(signal.SIGTERM)
        with self._memberships() as job:
            # No later membership has made up for these. One of them may have been saving.
            last = [each for each in self._failures if job.is_in_last_generation(each.child.name)]
        culprits = last if self._is_finishing else last or self._failures[-1:]
        if not culprits:
            return 0 if self._is_finishing else 1
        return self._blame(culprits[0].child, [each.child for each in culprits])

    def _wanted(self) -> Sequence[Slot]:
        usable = [slot for slot in self._slots() if self._not_before.get(slot) != float("inf")]
        usable.sort(key=lambda slot: slot not in self._occupants)  # nobody is moved
        workers = [slot for slot in usable if not slot.is_server]
        return workers[: self._settings.max_workers] + [slot for slot in usable if slot.is_server]

    def _fill_slots(self, wanted: Sequence[Slot]) -> None:
        for slot in wanted:
            is_due = slot not in self._occupants and time.monotonic() >= self._not_before.get(
                slot, 0
            )
            if is_due and not self._site.is_busy(slot.host):
                name = secrets.token_hex(8)
                self._occupants[slot] = _Occupant(self._start(slot, {PROCESS_NAME: name}))
                self._occupants[slot].child.name = name

    def _end_the_unwanted(self, job: Memberships, wanted: set[Slot]) -> None:
        for slot, each in self._occupants.items():
            if self._is_finishing and not slot.is_server and each.child.name not in job.seated:
                each.is_leaving = True
                self._group.kill(each.child)
            elif slot not in wanted and not each.is_leaving:
                each.is_leaving = True
                job.retire(each.child.name)
            waited = time.monotonic() - each.child.started_at
            is_absent = each.child.name not in job.pids and waited > self._settings.start_timeout
            if each.child.name in job.given_up or is_absent:
                self._group.kill(each.child, job.pids.get(each.child.name))

    def _note_exits(self, job: Memberships) -> None:
        for slot, each in list(self._occupants.items()):
            if each.child.running:
                continue
            del self._occupants[slot]
            self._group.children.remove(each.child)
            has_failed, is_worker = each.child.process.returncode != 0, not slot.is_server
            if has_failed and is_worker:
                self._failures.append(each)
            if has_failed and not (each.is_leaving or job.is_finishing or job.failure):
                self._plan_replacement(slot, each, job)
            elif is_worker and not (has_failed or each.is_leaving):
                job.is_finishing = True
        self._is_finishing = job.is_finishing

    def _plan_replacement(self, slot: Slot, failed: _Occupant, job: Memberships) -> None:
        self._restarts_left -= 1
        if self._restarts_left < 0:
            self._not_before[slot] = float("inf")
            self._console.say(f"{fate(failed.child)}; --max-restarts allows no replacement")
            return
        # A host on which nothing even starts would use up the restarts at once.
        pause = (
            0
            if failed.child.name in job.pids
            else min(2 * self._pauses.get(slot, 0) or 1, _LONGEST_PAUSE)
        )
        self._pauses[slot], self._not_before[slot] = pause, time.monotonic() + pause
        self._console.say(f"{fate(failed.child)}; starting another")
