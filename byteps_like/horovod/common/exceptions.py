"""The exceptions that Horovod's programs catch around their training loop."""

__all__ = ["HorovodInternalError", "HostsUpdatedInterrupt"]


class HorovodInternalError(RuntimeError):
    """A collective has failed."""


class HostsUpdatedInterrupt(RuntimeError):
    """The job's hosts have changed."""

    def __init__(self, skip_sync: bool) -> None:
        super().__init__(skip_sync)
        self.skip_sync = skip_sync
