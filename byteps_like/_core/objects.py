"""The collectives on Python objects. They unpickle what the other ranks send."""

import json
import pickle
from typing import Any

import cloudpickle
import numpy as np

from byteps_like._core import job as _job
from byteps_like._core.arrays import Array, begin, checked_name, declining
from byteps_like._core.handles import Handle, counts_of, then
from byteps_like._core.process_sets import ProcessSet, engine_root, global_process_set, id_of
from byteps_like._exporting import export as _export
from byteps_like._native import Collective, Request


def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    name: str | None = None,
    *,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Returns a copy of the root's object. The other ranks may give anything."""
    return broadcast_object_async(obj, root_rank, name, process_set=process_set).wait()


def broadcast_object_async(
    obj: Any,
    root_rank: int = 0,
    name: str | None = None,
    *,
    process_set: ProcessSet = global_process_set,
) -> Handle[Any]:
    """Begins `broadcast_object`, and returns once the object is pickled."""
    name = checked_name(name)
    with declining(name, process_set):
        is_root = engine_root(root_rank, process_set) == _job.current().engine_rank
        # An allgather to which only the root gives rows needs no exchange of the size.
        pickled = cloudpickle.dumps(obj) if is_root else b""
        handle = _gather(pickled, f"the object of rank {root_rank}", name, process_set)
    return then(handle, lambda joined: pickle.loads(joined.data))


def allgather_object(
    obj: Any, name: str | None = None, *, process_set: ProcessSet = global_process_set
) -> list[Any]:
    """Returns every rank's object, in rank order."""
    return allgather_object_async(obj, name, process_set=process_set).wait()


def allgather_object_async(
    obj: Any, name: str | None = None, *, process_set: ProcessSet = global_process_set
) -> Handle[list[Any]]:
    """Begins `allgather_object`, and returns once the object is pickled."""
    name = checked_name(name)
    with declining(name, process_set):
        handle = _gather(cloudpickle.dumps(obj), "every rank's object", name, process_set)

    def unpickle(joined: Array) -> list[Any]:
        parts = np.split(joined, np.cumsum(counts_of(handle))[:-1])
        return [pickle.loads(part.data) for part in parts]

    return then(handle, unpickle)


_export(__name__)  # the rest is for this package alone


def broadcast_json(value: Any, root_rank: int, name: str) -> Any:
    """Unlike `broadcast_object`, it unpickles nothing, and works in a job of any size."""
    is_root = _job.current().index == root_rank
    own = np.frombuffer(json.dumps(value).encode() if is_root else b"", np.uint8)
    request = Request(Collective.BROADCAST, root=engine_root(root_rank, global_process_set))
    length = begin(request, name, np.array(len(own))).wait()
    given = own if is_root else np.empty(int(length), np.uint8)
    return json.loads(begin(request, name, given).wait().tobytes())


def _gather(pickled: bytes, detail: str, name: str, process_set: ProcessSet) -> Handle[Array]:
    request = Request(Collective.ALLGATHER, process_set=id_of(process_set), detail=detail)
    return begin(request, name, np.frombuffer(pickled, np.uint8), blocking=False)
