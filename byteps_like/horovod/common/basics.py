"""Horovod's start-up and identity functions, as the methods of one object."""

from byteps_like._core import job as _job, lifecycle as _lifecycle
from byteps_like.horovod import _basics

__all__ = ["HorovodBasics"]


class HorovodBasics:
    """All instances act on the process's one job."""

    def __init__(self, pkg_path: str = "", *args: str) -> None:
        """The arguments tell Horovod which library to load. Here there is only one."""

    Average, Sum, Adasum = _basics.Average, _basics.Sum, _basics.Adasum
    Min, Max, Product = _basics.Min, _basics.Max, _basics.Product

    shutdown = staticmethod(_lifecycle.shutdown)
    init = staticmethod(_basics.init)
    start_timeline = staticmethod(_basics.start_timeline)
    mpi_threads_supported = staticmethod(_basics.mpi_threads_supported)
    mpi_enabled = staticmethod(_basics.mpi_enabled)
    gloo_enabled = staticmethod(_basics.gloo_enabled)
    mpi_built = staticmethod(_basics.mpi_built)
    gloo_built = staticmethod(_basics.gloo_built)
    nccl_built = staticmethod(_basics.nccl_built)
    ddl_built = staticmethod(_basics.ddl_built)
    ccl_built = staticmethod(_basics.ccl_built)
    cuda_built = staticmethod(_basics.cuda_built)
    rocm_built = staticmethod(_basics.rocm_built)
    stop_timeline = staticmethod(_job.stop_timeline)
    is_initialized = staticmethod(_job.is_initialized)
    is_homogeneous = staticmethod(_job.is_homogeneous)
    rank = staticmethod(_job.rank)
    size = staticmethod(_job.size)
    local_rank = staticmethod(_job.local_rank)
    local_size = staticmethod(_job.local_size)
    cross_rank = staticmethod(_job.cross_rank)
    cross_size = staticmethod(_job.cross_size)
