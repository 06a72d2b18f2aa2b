"""Process sets that only their members make, each by itself and without an exchange.

torch.distributed needs them: it tells only a group's members of the group.
"""

import itertools
import threading
import weakref
from collections.abc import Sequence

import xxhash

from byteps_like._control import tuning
from byteps_like._core import job as _job
from byteps_like.errors import UsageError

# Far above the ids and the serials of the sets that all ranks register together.
_FIRST_ID, _FIRST_SERIAL = 1 << 30, 1 << 31

_lock = threading.Lock()
_ids = itertools.count(_FIRST_ID)
# For each job, by serial: the members and the id.
_made = weakref.WeakKeyDictionary[_job.Job, dict[int, tuple[list[int], int]]]()


def id_among(ranks: Sequence[int]) -> int:
    """The id of the set of these ranks, in this order. This rank is one of them.

    The members agree on its serial since that is a hash of their ranks. Two sets that have no
    member in common may get the same serial, so their exchanges must have different names.
    """
    job = _job.current()
    if list(ranks) == list(range(len(job.launched))):
        return 0
    members = [job.launched[rank] for rank in ranks]
    serial = _FIRST_SERIAL | xxhash.xxh32_intdigest(repr(members).encode())
    with _lock:
        made = _made.setdefault(job, {})
        if serial not in made:
            layout = tuning.layout_among(members, job.member.plan, job.member.agreed)
            job.member.engine.add_process_set(number := next(_ids), serial, members, layout)
            made[serial] = members, number
    known, number = made[serial]
    if known != members:
        raise UsageError(
            f"the groups of the ranks {known} and {members} happen to have the same hash; choose "
            "other ranks for one of them"
        )
    return number
