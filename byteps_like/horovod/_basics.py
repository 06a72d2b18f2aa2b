"""Start-up, process sets, constants and probes, as Horovod has them."""

import os
from collections.abc import Iterable, Sequence
from typing import Any, Final

from byteps_like._core import job as _job, lifecycle, operations, process_sets as _process_sets
from byteps_like._core.process_sets import ProcessSet
from byteps_like.errors import UsageError

Average: Final = operations.AVERAGE
Sum: Final = operations.SUM
Adasum: Final = operations.ADASUM
Min: Final = operations.MIN
Max: Final = operations.MAX
Product: Final = operations.PRODUCT


def init(
    comm: Sequence[int] | None = None, process_sets: Sequence[ProcessSet] | str | None = None
) -> None:
    """Joins the job, and waits until all of it has started. A second call is harmless.

    `comm` lists the launcher's ranks that make up this rank's job, in their new order.
    `process_sets` is the same list on all of them, or "dynamic".
    """
    lifecycle.init(comm=comm, process_sets=process_sets)


def add_process_set(process_set: ProcessSet | Iterable[int]) -> ProcessSet:
    """Registers a set, and returns it. Every rank calls this, member or not, in the same order."""
    _expect_dynamic()
    return _process_sets.add_process_set(process_set)


def remove_process_set(process_set: ProcessSet) -> bool:
    """Frees a set's id; False for the global set or an unregistered one. Every rank calls this."""
    if process_set.process_set_id:
        _expect_dynamic()
    return _process_sets.remove_process_set(process_set)


def start_timeline(file_path: str | os.PathLike[str], mark_cycles: bool = False) -> None:
    """Starts or redirects the timeline. HOROVOD_TIMELINE must have been set for `init`."""
    if _job.current().settings.horovod_timeline is None:
        raise UsageError("start_timeline() needs HOROVOD_TIMELINE=DYNAMIC, or a file, at init()")
    _job.start_timeline(file_path, mark_cycles)


def check_num_rank_power_of_2(num_rank: int) -> bool:
    return operations.is_power_of_two(num_rank)


def handle_average_backwards_compatibility(op: Any, average: bool | None) -> Any:
    """The op that a call means by its `op` and its older `average` argument."""
    return operations.resolve_average(op, average)


def _absent() -> bool:
    """False: none of Horovod's libraries and controllers is in use."""
    return False


mpi_built = gloo_built = ddl_built = ccl_built = cuda_built = rocm_built = _absent
mpi_enabled = gloo_enabled = _absent


def nccl_built() -> int:
    """0: NCCL is not in use."""
    return 0


def mpi_threads_supported() -> bool:
    """Raises, as it does in a Horovod that runs without MPI."""
    raise UsageError("MPI is not enabled: byteps_like does not use it")


def _expect_dynamic() -> None:
    if not _process_sets.asked_for_dynamic():
        raise UsageError(
            'adding and removing process sets needs init(process_sets="dynamic") or '
            "HOROVOD_DYNAMIC_PROCESS_SETS=1"
        )
