"""Recognises a worker that another launcher or an operator has started, and reads its place."""

import contextlib
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import msgspec

from byteps_like._config import pmi
from byteps_like.errors import SettingsError

# With any of these, bpslaunch or the user has placed this worker.
_OWN = ("DMLC_NUM_WORKER", "DMLC_WORKER_ID", "BYTEPS_LOCAL_RANK", "BYTEPS_RANK")
# The names of a rank, the size, the local size, the first host, and what tells jobs apart.
_VARIABLES = (
    ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"),
    ("PET_NODE_RANK", "PET_NNODES", "", "PET_MASTER_ADDR", "PET_MASTER_PORT"),  # Kubeflow's
    ("HOROVOD_RANK", "HOROVOD_SIZE", "HOROVOD_LOCAL_SIZE", "", "HOROVOD_GLOO_RENDEZVOUS_PORT"),
    ("PMI_RANK", "PMI_SIZE", "PMI_LOCAL_SIZE", "", "PMI_JOBID"),
)
_SIZES = *(names[1] for names in _VARIABLES), "OMPI_COMM_WORLD_SIZE"
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # Slurm's batch script and interactive shell
_CLAIM = "_BYTEPS_RANK_TAKEN_BY"
ALONE = "set DMLC_NUM_WORKER=1"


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
    source: str = ""  # the variables, if they are not a known launcher's own
    hosts_scheduler: bool | None = None  # by default rank 0 does
    servers: int = 0  # that have been started too
    is_server: bool = False

    def variables(self) -> dict[str, str]:
        """The rank, as settings. They stay out of os.environ, or a child would claim the rank."""
        own = {"DMLC_ROLE": "server"} if self.is_server else {"BYTEPS_RANK": self.rank}
        own["BYTEPS_SIZE"] = self.size
        own |= {} if self.machine is None else {"DMLC_WORKER_ID": self.machine}
        if bool(os.environ.get("DMLC_PS_ROOT_PORT")) and not os.environ.get("DMLC_PS_ROOT_URI"):
            own |= {"DMLC_PS_ROOT_URI": self.first_host} if self.first_host else {}
        return own


def is_placed_by_settings(environment: Mapping[str, str] = os.environ) -> bool:
    return any(environment.get(name, "").strip() for name in _OWN)


def current(environment: Mapping[str, str] = os.environ) -> Launch | None:
    if is_placed_by_settings(environment):
        return None
    if (launch := _by_launcher(environment)) is None:
        return _by_variables(environment)
    # Ray, say, may run under srun, and then its workers inherit srun's variables.
    with contextlib.suppress(SettingsError):
        stated = _by_variables(environment)
        if (
            stated
            and stated.source.startswith("RANK")
            and stated.first_host
            and stated.size != launch.size
        ):
            return stated
    return launch


def sign_of_others(environment: Mapping[str, str] = os.environ) -> str:
    """For a process that runs alone: what says that it is one of several, unless it is meant to."""
    if environment.get("DMLC_NUM_WORKER", "").strip():
        return ""
    for name in _SIZES:
        if (size := environment.get(name, "").strip()).isdecimal() and int(size) > 1:
            return f"{name} is {size}"
    with contextlib.suppress(KeyError, SettingsError):
        config = _decoded_tf_config(environment)
        tasks = sum(len(own) for kind, own in config.cluster.items() if kind != "evaluator")
        if tasks > 1 and config.task.type != "evaluator":
            return f"TF_CONFIG has {tasks} tasks, and calls this one {config.task.type!r}"
    return ""


def claim(launch: Launch) -> None:
    """Tells this process's children that the rank in their environment is taken."""
    os.environ[_CLAIM] = f"{os.getpid()} {launch.identity} {launch.rank}"


def is_inherited(launch: Launch) -> bool:
    pid, _, claimed = os.environ.get(_CLAIM, "").partition(" ")
    return claimed == f"{launch.identity} {launch.rank}" and pid != str(os.getpid())


def _by_launcher(environment: Mapping[str, str]) -> Launch | None:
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


def _by_variables(environment: Mapping[str, str]) -> Launch | None:
    """For Ray Train, the operators of Kubernetes, and whatever else says only who is who."""
    given = {name: text.strip() for name, text in environment.items() if text.strip()}
    if "TF_CONFIG" in given and (launch := _tf_config(given)):
        return launch
    for rank, size, local_size, host, port in _VARIABLES:
        if not host and size not in given and given.get(rank, "0") != "0":
            raise SettingsError(
                f"{rank} is {given[rank]}, but {size} is not set; set it, or {ALONE}"
            )
        # PyTorch's libraries take a rank of -1 for none.
        if given.get(rank, "-1") == "-1" or given.get(size, "1") == "1":
            continue
        if not (
            given[rank].isdecimal()
            and given[size].isdecimal()
            and int(given[rank]) < int(given[size])
        ):
            raise SettingsError(
                f"{rank} is {given[rank]!r} and {size} is {given[size]!r}, which is no place in a "
                f"job; correct them, or {ALONE}"
            )
        return Launch(
            given[rank],
            given[size],
            given.get(local_size) == given[size] or _is_loopback(given.get(host, "")),
            f"{size} {given[size]} {given.get(port) or (0 if host in given else os.getppid())}",
            first_host=given.get(host),
            source=f"{rank} and {size}",
        )
    return None


class _Task(msgspec.Struct):
    type: str = "worker"
    index: int = 0


class _TfConfig(msgspec.Struct):
    cluster: dict[str, list[str] | dict[int, str]] = {}
    task: _Task = msgspec.field(default_factory=_Task)


def _decoded_tf_config(given: Mapping[str, str]) -> _TfConfig:
    try:
        return msgspec.json.decode(given["TF_CONFIG"], type=_TfConfig, strict=False)
    except msgspec.DecodeError as error:
        raise SettingsError(f"TF_CONFIG cannot be read ({error}); correct it, or {ALONE}") from None


def _tf_config(given: Mapping[str, str]) -> Launch | None:
    """The chief and the workers are the ranks. An evaluator, or any other task, stays alone."""
    config = _decoded_tf_config(given)
    addresses = {
        (kind, index): address
        for kind in ("chief", "master", "worker", "ps")
        for own in [config.cluster.get(kind, [])]
        for index, address in (sorted(own.items()) if isinstance(own, dict) else enumerate(own))
    }
    ranks, own_task = (
        [each for each in addresses if each[0] != "ps"],
        (config.task.type, config.task.index),
    )
    servers = 0 if given.get("DMLC_NUM_SERVER") == "0" else len(addresses) - len(ranks)
    is_server = own_task[0] == "ps"
    if own_task[0] not in {kind for kind, _ in addresses} or (is_server and not servers):
        return None
    if own_task not in addresses or not ranks:
        lack = f"no {own_task[0]} {own_task[1]}" if ranks else "no worker"
        raise SettingsError(f"TF_CONFIG's cluster has {lack}; correct it, or {ALONE}")
    if len(ranks) + servers == 1:
        return None
    hosts = [address.rpartition(":")[0].strip("[]") for address in addresses.values()]
    return Launch(
        str(0 if is_server else ranks.index(own_task)),
        str(len(ranks)),
        all(map(_is_loopback, hosts)),
        f"TF_CONFIG {addresses[ranks[0]]}",
        first_host=hosts[0],
        source="TF_CONFIG",
        servers=servers,
        is_server=is_server,
    )


def _is_loopback(host: str) -> bool:
    return host in ("localhost", "::1") or host.startswith("127.")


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
    # Rank 0 need not be on the list's first host, which is the one that all ranks know of.
    first, here = (
        first_of_host_list(environment["SLURM_STEP_NODELIST"]),
        environment.get("SLURMD_NODENAME"),
    )
    is_by_name = here is not None and environment.get("DMLC_PS_ROOT_URI") in (None, "", first)
    return Launch(
        environment["SLURM_PROCID"],
        environment["SLURM_STEP_NUM_TASKS"],
        environment["SLURM_STEP_NUM_NODES"] == "1",
        f"srun {environment['SLURM_JOB_ID']}.{step} {environment.get('SLURM_STEP_LAUNCHER_PORT')}",
        environment["SLURM_NODEID"],
        first_host=first,
        hosts_scheduler=(here, environment["SLURM_LOCALID"]) == (first, "0")
        if is_by_name
        else None,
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
