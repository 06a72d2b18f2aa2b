"""Process sets: subsets of the ranks, with collectives of their own."""

import itertools
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from byteps_like._control import tuning
from byteps_like._core import arrays, job as _job, multipart
from byteps_like._core.rank_lists import check_ranks, refuse_communicator, whole_numbers
from byteps_like._native import Collective, Request
from byteps_like.errors import MismatchError, UsageError

_SERIALS = 1 << 16


class ProcessSet:
    """Some of the job's ranks. Give it to `init` or `add_process_set`, on every rank."""

    process_set_id: int | None = None
    mpi_comm = None

    def __init__(self, ranks_or_comm: Iterable[int]) -> None:
        refuse_communicator(ranks_or_comm, "ProcessSet([0, 1])")
        self.ranks = sorted(whole_numbers(ranks_or_comm, "a process set"))

    def size(self) -> int | None:
        """The number of members; None until the set is registered."""
        if not _is_registered(self):
            return None
        _job.current()  # it raises outside a job
        return len(self.ranks)

    def rank(self) -> int | None:
        """This rank's position among the members; None until the set is registered."""
        if not _is_registered(self):
            return None
        if not self.included():
            raise UsageError(f"rank {_job.rank()} is not a member of {self}")
        return self.ranks.index(_job.current().index)

    def included(self) -> bool:
        """Whether this rank is a member."""
        return _job.current().index in self.ranks

    def __repr__(self) -> str:
        return (
            f"ProcessSet(process_set_id={self.process_set_id}, ranks={self.ranks}, mpi_comm=None)"
        )


global_process_set = ProcessSet([])
global_process_set.process_set_id = 0


@dataclass
class _Registry:
    # By id, the objects that stand for it. The first is the one that was registered.
    sets: dict[int, list[ProcessSet]] = field(default_factory=dict)
    serials: dict[int, int] = field(default_factory=dict)
    last_serial: int = 0
    asked_for_dynamic: bool = False


_registry = _Registry()


def add_process_set(process_set: ProcessSet | Iterable[int]) -> ProcessSet:
    """Registers a set, and returns it. Every rank calls this, member or not, in the same order."""
    with arrays.declining("process sets"):
        added = process_set if isinstance(process_set, ProcessSet) else ProcessSet(process_set)
        check_new([added], _job.size())
    _agree(f"adding the process set {arrays.summary(added.ranks)}")
    _register(added)
    return added


def remove_process_set(process_set: ProcessSet) -> bool:
    """Frees a set's id; False for the global set or an unregistered one. Every rank calls this."""
    number = process_set.process_set_id
    if not number or number not in _registry.sets:
        return False
    _agree(f"removing process set {number}")
    multipart.send_before_leaving(number)
    _job.worker().remove_process_set(number)
    del _registry.serials[number]
    for each in [process_set, *_registry.sets.pop(number)]:
        each.process_set_id = None
    return True


def id_of(process_set: ProcessSet) -> int:
    if process_set is global_process_set:  # the usual case, on the path of every exchange
        return 0
    if not isinstance(process_set, ProcessSet):
        raise TypeError(f"process_set must be a ProcessSet, not {type(process_set).__name__}")
    if process_set.process_set_id is None or not _is_registered(process_set):
        raise UsageError(
            f"{process_set} is not registered; give it to init() or add_process_set() on every rank"
        )
    return process_set.process_set_id


def _is_registered(process_set: ProcessSet) -> bool:
    """Whether the job knows the set. Before `init` any id passes, and the op checks it later."""
    number = process_set.process_set_id
    return number is not None and (number == 0 or number in _registry.sets or _job.running is None)


def serial_of(process_set: ProcessSet) -> int:
    """A number for the set that, unlike its id, is not reused for the next set."""
    number = id_of(process_set)
    return _registry.serials[number] if number else 0


def engine_root(root_rank: int, process_set: ProcessSet) -> int:
    """What the engine calls a root. One given before `init` is checked when its graph runs."""
    root = operator.index(root_rank)
    if _job.running is None:
        return root
    number = id_of(process_set)
    if root not in process_set.ranks:
        allowed = f"one of {process_set.ranks}" if number else f"from 0 to {_job.size() - 1}"
        raise UsageError(f"root_rank must be {allowed}, not {root}")
    return _job.running.launched[root]


def asked_for_dynamic() -> bool:
    return _registry.asked_for_dynamic or _job.current().settings.dynamic_process_sets


def static_sets(given: Any) -> list[ProcessSet]:
    if given is None or (isinstance(given, str) and given == "dynamic"):
        return []
    sets: list[Any] = list(given) if isinstance(given, Iterable) else [None]
    if not all(isinstance(each, ProcessSet) for each in sets):
        raise UsageError(f'process_sets must be a list of ProcessSet or "dynamic", not {given!r}')
    return [each for each in sets if each is not global_process_set]


def check_new(sets: Sequence[ProcessSet], size: int) -> None:
    known = [list(range(size)), *(objects[0].ranks for objects in _registry.sets.values())]
    for each in sets:
        check_ranks(each.ranks, size, "a process set")
        if each.ranks in known:
            raise UsageError(f"a process set with the ranks {each.ranks} exists already; use that")
        known.append(each.ranks)


def register_all(static: Sequence[ProcessSet]) -> None:
    job = _job.current()
    global_process_set.ranks = list(range(len(job.launched)))
    if job.launched != list(range(job.member.roster.workers)):
        _tell_engine(0, job.launched)
    for number, each in enumerate(static, 1):
        # An elastic job may have shrunk, and may grow again.
        if each.ranks[-1] < len(job.launched):
            _register(each, number)


def registered() -> list[ProcessSet]:
    return [objects[0] for _, objects in sorted(_registry.sets.items())]


def rounds_by_set() -> dict[ProcessSet, object]:
    """For each set that has this rank, a value that changes with each exchange that it begins."""
    sets = [global_process_set, *registered()] if _job.running else []
    own = (each for each in sets if each.included())
    return {each: _job.worker().progress(each.process_set_id or 0) for each in own}


def adopt(static: Sequence[ProcessSet], dynamic: bool) -> None:
    """Gives the ids of the registered sets to equal ones that a repeated `init` brings."""
    _registry.asked_for_dynamic |= dynamic
    for each, (number, objects) in itertools.product(static, _registry.sets.items()):
        if each.process_set_id is None and each.ranks == objects[0].ranks:
            each.process_set_id = number
            objects.append(each)


def forget_all() -> None:
    global _registry
    for each in itertools.chain(*_registry.sets.values()):
        each.process_set_id = None
    _registry = _Registry()


def _register(process_set: ProcessSet, number: int | None = None) -> None:
    number = number or next(each for each in itertools.count(1) if each not in _registry.sets)
    _tell_engine(number, [_job.current().launched[rank] for rank in process_set.ranks])
    _registry.sets[number] = [process_set]
    process_set.process_set_id = number


def _tell_engine(number: int, members: Sequence[int]) -> None:
    job = _job.current()
    # Ids are reused at once. Serials come round only after very many sets, and differ between the
    # jobs that `comm` makes of one launch.
    following = ((_registry.last_serial + step) % (_SERIALS - 1) + 1 for step in range(_SERIALS))
    serial = next(each for each in following if each not in _registry.serials.values())
    is_member = job.engine_rank in members
    layout = tuning.layout_among(members, job.member.plan, job.member.agreed) if is_member else None
    job.member.engine.add_process_set(
        number, min(job.launched) * _SERIALS + serial, members, layout
    )
    _registry.serials[number] = _registry.last_serial = serial


def _agree(action: str) -> None:
    request = Request(Collective.ALLREDUCE, detail=action)
    try:
        arrays.begin(request, "process sets", arrays.NOTHING).wait()
    except MismatchError as error:
        raise UsageError(str(error)) from None
