"""Recognises a worker that mpirun, srun or torchrun has started, and reads its place."""

import contextlib
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from byteps_like._config import pmi
from byteps_like.errors import SettingsError

# With any of these, bpslaunch or the user has placed this worker.
_OWN = ("DMLC_NUM_WORKER", "DMLC_WORKER_ID", "BYTEPS_LOCAL_RANK", "BYTEPS_RANK")
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # Slurm's batch script and interactive shell


@dataclass(frozen=True)
class Launch:
    rank: str
    size: str
    is_one_host: bool
    identity: str  # alike on all ranks of a host, and without `broadcast` on all hosts
    machine: str | None = None
    # How the others find rank 0: by its host's name, or by a broadcast from it.
    first_host: str | None = None
    broadcast: pmi.Broadcast | None = None

    def variables(self) -> dict[str, str]:
        """The rank, as settings. They stay out of os.environ, or a child would claim the rank."""
        own = {"BYTEPS_RANK": self.rank, "BYTEPS_SIZE": self.size}
        own |= {} if self.machine is None else {"DMLC_WORKER_ID": self.machine}
        if bool(os.environ.get("DMLC_PS_ROOT_PORT")) and not os.environ.get("DMLC_PS_ROOT_URI"):
            own |= {"DMLC_PS_ROOT_URI": self.first_host} if self.first_host else {}
        return own


def is_placed_by_settings(environment: Mapping[str, str] = os.environ) -> bool:
    return any(environment.get(name, "").strip() for name in _OWN)


def current(environment: Mapping[str, str] = os.environ) -> Launch | None:
    if is_placed_by_settings(environment):
        return None
    # The innermost first: torchrun and mpirun may themselves run under srun.
    readers: dict[str, Callable[[Mapping[str, str]], Launch | None]] = {
        "TORCHELASTIC_RUN_ID": _torchrun,
        "OMPI_COMM_WORLD_SIZE": _open_mpi,
        "MPI_LOCALNRANKS": _mpich,
        "SLURM_STEP_NUM_TASKS": _srun,
    }
    marker = next((name for name in readers if name in environment), None)
    try:
        return None if marker is None else readers[marker](environment)
    except KeyError as lacking:
        raise SettingsError(
            f"{marker} shows that a launcher has started this process, but {lacking.args[0]} is "
            f"not set; pass on all of its variables, or unset {marker} to run alone"
        ) from None


def _torchrun(environment: Mapping[str, str]) -> Launch:
    size, host = environment["WORLD_SIZE"], environment["MASTER_ADDR"]
    return Launch(
        environment["RANK"],
        size,
        environment["LOCAL_WORLD_SIZE"] == size,
        f"torchrun {environment['TORCHELASTIC_RUN_ID']} {environment['MASTER_PORT']}",
        environment["GROUP_RANK"],
        first_host=host,
    )


def _open_mpi(environment: Mapping[str, str]) -> Launch:
    size = environment["OMPI_COMM_WORLD_SIZE"]
    return Launch(
        environment["OMPI_COMM_WORLD_RANK"],
        size,
        environment["OMPI_COMM_WORLD_LOCAL_SIZE"] == size,
        f"Open MPI {environment.get('PMIX_NAMESPACE') or os.getppid()}",
        broadcast=pmi.by_pmix,
    )


def _mpich(environment: Mapping[str, str]) -> Launch:
    size = environment["PMI_SIZE"]
    return Launch(
        environment["PMI_RANK"],
        size,
        environment["MPI_LOCALNRANKS"] == size,
        f"MPICH {pmi.proxy_pid()}",
        broadcast=pmi.by_pmi,
    )


def _srun(environment: Mapping[str, str]) -> Launch | None:
    step = environment.get("SLURM_STEP_ID", "")
    if not step.isdecimal() or int(step) >= _FIRST_SPECIAL_STEP or _is_interactive(environment):
        return None
    return Launch(
        environment["SLURM_PROCID"],
        environment["SLURM_STEP_NUM_TASKS"],
        environment["SLURM_STEP_NUM_NODES"] == "1",
        f"srun {environment['SLURM_JOB_ID']}.{step} {environment.get('SLURM_STEP_LAUNCHER_PORT')}",
        environment["SLURM_NODEID"],
        first_host=first_of_host_list(environment["SLURM_STEP_NODELIST"]),
    )


def _is_interactive(environment: Mapping[str, str]) -> bool:
    """Whether the task is the shell of `srun --pty`. The step's other tasks will never join."""
    task = environment.get("SLURM_TASK_PID", "")
    if "SLURM_PTY_PORT" in environment and task.isdecimal():
        with contextlib.suppress(OSError):
            words = Path(f"/proc/{task}/cmdline").read_bytes().split(b"\0")[:-1]
            has_script = not all(word.startswith(b"-") for word in words[1:])
            terminal = Path(f"/proc/{task}/fd/0").readlink().parent == Path("/dev/pts")
            return terminal and not has_script
    return False


def first_of_host_list(hosts: str) -> str:
    """Slurm writes `gpu[01-04,07],cpu2`."""
    return re.sub(r"\[([0-9]+)[^]]*]", r"\1", hosts).partition(",")[0]
