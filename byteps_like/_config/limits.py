"""The operating system's limits on this process."""

import contextlib
import resource


def raise_file_limit(needed: float = float("inf")) -> None:
    """Raises the limit on descriptors to the hard limit, if it is below `needed`."""
    files, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    if files < needed:
        with contextlib.suppress(ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
