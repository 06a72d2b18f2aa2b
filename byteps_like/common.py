"""BytePS's start-up and identity functions, as the methods of one object."""

from byteps_like._core import job as _job, lifecycle as _lifecycle

__all__ = ["BytePSBasics"]


class BytePSBasics:
    """All instances act on the process's one job."""

    def __init__(self, pkg_path: str = "", *args: str) -> None:
        """The arguments tell BytePS which library to load. Here there is only one."""

    init = staticmethod(_lifecycle.init)
    shutdown = staticmethod(_lifecycle.shutdown)
    suspend = staticmethod(_lifecycle.suspend)
    resume = staticmethod(_lifecycle.resume)
    rank = staticmethod(_job.rank)
    size = staticmethod(_job.size)
    local_rank = staticmethod(_job.local_rank)
    local_size = staticmethod(_job.local_size)
    get_pushpull_speed = staticmethod(_job.get_pushpull_speed)
