"""The exceptions that Horovod's programs catch around their training loop."""

from byteps_like._elastic import HorovodInternalError, HostsUpdatedInterrupt

__all__ = ["HorovodInternalError", "HostsUpdatedInterrupt"]
