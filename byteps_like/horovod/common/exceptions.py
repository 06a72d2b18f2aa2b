"""The exceptions that Horovod's programs catch around their training loop."""

from byteps_like._core.elastic import HorovodInternalError, HostsUpdatedInterrupt

__all__ = ["HorovodInternalError", "HostsUpdatedInterrupt"]
