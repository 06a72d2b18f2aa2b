"""`horovod.run`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from byteps_like import _run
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

    A worker's exception is the cause of a RuntimeError. The choice of Gloo or MPI changes nothing.
    """
    if hosts is not None and hostfile is not None:
        raise UsageError("give hosts or hostfile, not both")
    if use_gloo and use_mpi:
        raise UsageError("give use_gloo or use_mpi, not both; neither is needed")
    is_local = hosts is None or hosts.partition(":")[0] in ("localhost", "127.0.0.1")
    unavailable = {
        "hosts": None if is_local and "," not in (hosts or "") else hosts,
        "hostfile": hostfile,
        "host_discovery_script": host_discovery_script,
        "min_num_proc": min_num_proc or min_np,
        "max_num_proc": max_num_proc or max_np,
        "output_filename": output_filename,
        "executable": executable,
    }
    if given := [name for name, value in unavailable.items() if value is not None]:
        raise NotImplementedError(f"run() starts a job on this host alone; drop {given[0]}")
    env = {} if start_timeout is None else {"BYTEPS_START_TIMEOUT": str(start_timeout)}
    try:
        return _run.run(func, num_proc if np is None else np, args=args, kwargs=kwargs, env=env)
    except Exception as error:
        if error.__cause__ is None or isinstance(error, RuntimeError):
            raise
        raise RuntimeError(f"a worker raised {type(error).__name__}: {error}") from error
