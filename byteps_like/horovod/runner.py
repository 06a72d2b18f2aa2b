"""`horovod.run`."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from byteps_like._arguments import whole_number
from byteps_like.errors import UsageError

__all__ = ["run"]


def run(
    func: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int = 1,
    min_num_proc: int | None = None,
    max_num_proc: int | None = None,
    slots: int | None = None,
    reset_limit: int | None = None,
    cooldown_range: Sequence[int] | None = None,
    hosts: str | None = None,
    hostfile: str | None = None,
    host_discovery_script: str | None = None,
    start_timeout: float | None = None,
    ssh_port: int | None = None,
    ssh_identity_file: str | None = None,
    disable_cache: bool | None = None,
    output_filename: str | None = None,
    verbose: int | None = None,
    use_gloo: bool | None = None,
    use_mpi: bool | None = None,
    mpi_args: str | None = None,
    network_interface: str | None = None,
    network_interfaces: Sequence[str] | None = None,
    executable: str | None = None,
    np: int | None = None,
    min_np: int | None = None,
    max_np: int | None = None,
) -> list[Any]:
    """Calls `func` in `num_proc` new processes, and returns their results by rank.

    An elastic job returns the first `min_num_proc`.
    A worker's exception is the cause of a RuntimeError. The choice of Gloo or MPI changes nothing.
    """
    from byteps_like.launcher.call.caller import call_on_ranks

    if hosts is not None and hostfile is not None:
        raise UsageError("give hosts or hostfile, not both")
    if use_gloo and use_mpi:
        raise UsageError("give use_gloo or use_mpi, not both; neither is needed")
    if reset_limit is not None:
        raise UsageError("reset_limit is not supported; a job replaces up to ten processes")
    least = min_num_proc or min_np
    flags = {
        "-np": whole_number("num_proc", num_proc if np is None else np, 1),
        "--min-np": least,
        "--max-np": max_num_proc or max_np,
        "--slots-per-host": slots,
        "--hosts": hosts,
        "--hostfile": hostfile,
        "--host-discovery-script": host_discovery_script,
        "--start-timeout": start_timeout,
        "--ssh-port": ssh_port,
        "--ssh-identity-file": ssh_identity_file,
        "--output-filename": output_filename,
        "--network-interface": network_interface or ",".join(network_interfaces or []) or None,
    }
    options = [f"{flag}={value}" for flag, value in flags.items() if value is not None]
    options += ["--verbose"] if verbose else []
    try:
        results = call_on_ranks(func, args, kwargs or {}, options, {}, executable or sys.executable)
    except Exception as error:
        if error.__cause__ is None or isinstance(error, RuntimeError):
            raise
        raise RuntimeError(f"a worker raised {type(error).__name__}: {error}") from error
    return results[:least]
