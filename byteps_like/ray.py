"""Runs a job on a Ray cluster, with the interface of Horovod's `RayExecutor`."""

import os
import secrets
import socket
import subprocess
import sys
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

from byteps_like._arguments import whole_number
from byteps_like._config.environment import read_settings
from byteps_like._core import lifecycle
from byteps_like._network import ports
from byteps_like._old_python import RUN_MODULE
from byteps_like.errors import DeadlineError, JobError, UsageError

__all__ = ["RayExecutor"]

_TIME_TO_LEAVE = 15.0


@dataclass(frozen=True)
class _Settings:
    timeout_s: float | None = None
    placement_group_timeout_s: float = 100
    nics: tuple[str, ...] = ()


class _Process:
    """The actor of one worker, or of one server."""

    def __init__(self) -> None:
        self._executable: Any = None
        self._server: subprocess.Popen[bytes] | None = None

    def describe(self) -> tuple[str, str, list[str]]:
        node = ray.get_runtime_context().get_node_id()
        return node, ray.util.get_node_ip_address(), list(map(str, ray.get_gpu_ids()))

    def free_ports(self, variables: Mapping[str, str]) -> list[int]:
        """Two different ones: for the scheduler, and for PyTorch's store."""
        among = read_settings(os.environ | variables).ports
        first = ports.for_torch_store(among)
        with socket.create_server(("127.0.0.1", first)):
            return [first, ports.for_torch_store(among)]

    def become_worker(self, variables: Mapping[str, str], make: Callable[[], Any] | None) -> None:
        """Without `make` it keeps its executable."""
        os.environ.update(variables)
        if make is not None:
            self._executable = make()

    def become_server(self, variables: Mapping[str, str]) -> None:
        command = [sys.executable, *RUN_MODULE, "byteps_like.server"]
        self._server = subprocess.Popen(command, env=os.environ | variables)

    def call(self, function: Callable[[Any], Any]) -> tuple[None, Any]:
        """The first value shows whether it has failed, without a fetch of the result."""
        return None, function(self._executable)

    def finish(self) -> None:
        lifecycle.suspend()
        if self._server is not None:
            self._server.kill()
            self._server.wait()


class RayExecutor:
    """Places workers and servers on the cluster that `ray.init` has reached.

    Give `num_workers`, or else `num_hosts` and `num_workers_per_host`. The servers go to nodes that
    have no worker, as far as there are any.
    """

    @classmethod
    def create_settings(
        cls,
        timeout_s: float | None = None,
        ssh_identity_file: str | None = None,
        ssh_str: str | None = None,
        placement_group_timeout_s: float = 100,
        nics: Iterable[str] | None = None,
    ) -> _Settings:
        """`timeout_s` is for `init()`. No ssh is used, so its two arguments have no effect."""
        names = (nics,) if isinstance(nics, str) else tuple(nics or ())
        return _Settings(timeout_s, placement_group_timeout_s, names)

    def __init__(
        self,
        settings: _Settings | None = None,
        num_workers: int | None = None,
        num_hosts: int | None = None,
        num_workers_per_host: int = 1,
        cpus_per_worker: float = 1,
        use_gpu: bool = False,
        gpus_per_worker: float | None = None,
        use_current_placement_group: bool = True,
        *,
        num_servers: int = 0,
        cpus_per_server: float = 1,
        **elastic: Any,
    ) -> None:
        if given := [name for name, value in elastic.items() if value is not None]:
            raise UsageError(
                f"RayExecutor has no argument {given[0]!r}, and runs only jobs of a fixed size; "
                "start an elastic job with `bpslaunch --min-np`"
            )
        if (num_workers is None) == (num_hosts is None):
            raise UsageError("give either num_workers, or num_hosts and num_workers_per_host")
        if gpus_per_worker and not use_gpu:
            raise UsageError("gpus_per_worker needs use_gpu=True")
        self.settings, self._is_by_host = settings or _Settings(), num_hosts is not None
        self._bundles = whole_number(
            "num_hosts" if num_hosts else "num_workers", num_hosts or num_workers, 1
        )
        self._in_a_bundle = (
            whole_number("num_workers_per_host", num_workers_per_host, 1) if num_hosts else 1
        )
        self.num_workers = self._bundles * self._in_a_bundle
        self._needs = {"CPU": cpus_per_worker, "GPU": (gpus_per_worker or 1) if use_gpu else 0}
        self._uses_current_group = use_current_placement_group and not self._is_by_host
        self._server_needs = [cpus_per_server] * whole_number("num_servers", num_servers, 0)
        if num_servers and self.num_workers == 1:
            raise UsageError("one worker runs alone; give more workers, or no servers")
        self.workers: list[Any] = []  # the actors, by rank
        self._servers: list[Any] = []
        self._own_group: Any = None
        self._extra: Mapping[str, str] = {}
        self._watcher: threading.Thread | None = None  # of the latest call
        self._renewing = threading.Lock()
        self._is_closing = False
        self._failed_renewal: Exception | None = None

    def start(
        self,
        executable_cls: type | None = None,
        executable_args: Sequence[Any] | None = None,
        executable_kwargs: Mapping[str, Any] | None = None,
        extra_env_vars: Mapping[str, str] | None = None,
    ) -> None:
        """Starts the processes. Each worker makes an `executable_cls`, for `execute`."""
        if self.workers:
            raise UsageError("this executor has been started; call shutdown() first")

        def make() -> Any:
            return executable_cls and executable_cls(
                *executable_args or (), **executable_kwargs or {}
            )

        self._extra, self._is_closing, self._failed_renewal = extra_env_vars or {}, False, None
        try:
            places = self._place_workers()
            self._place_servers({node for node, _, _ in places})
            job = self._begin_job()
            pairs = zip(self.workers, _variables_by_rank(places), strict=True)
            ray.get([worker.become_worker.remote(own | job, make) for worker, own in pairs])
        except BaseException:
            self.shutdown()
            raise

    def run(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
    ) -> list[Any]:
        """Calls `fn` on every worker, and returns the results by rank."""
        return self.execute(lambda _: fn(*args or (), **kwargs or {}))

    def run_remote(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
    ) -> list[Any]:
        """Begins `run` once the last call has ended. Returns Ray's references to the results."""
        return self._call_all(lambda _: fn(*args or (), **kwargs or {}))[0]

    def execute(self, fn: Callable[[Any], Any]) -> list[Any]:
        """Calls `fn` with each worker's `executable_cls`."""
        results, end = self._call_all(fn)
        end.result()
        return list(ray.get(results))

    def execute_single(self, fn: Callable[[Any], Any]) -> Any:
        """The same on rank 0 alone."""
        return ray.get(self._idle_workers()[0].call.options(num_returns=2).remote(fn)[1])

    def shutdown(self) -> None:
        """Ends the processes, and gives their resources back."""
        with self._renewing:
            self._is_closing = True
        for actors in self.workers, self._servers:
            if leaving := [each.finish.remote() for each in actors]:
                ray.wait(leaving, num_returns=len(leaving), timeout=_TIME_TO_LEAVE)
            for each in actors:
                ray.kill(each)
        if self._own_group is not None:
            ray.util.remove_placement_group(self._own_group)
        if self._watcher is not None:
            self._watcher.join(_TIME_TO_LEAVE)
        self.workers, self._servers, self._own_group, self._watcher = [], [], None, None

    def _idle_workers(self) -> list[Any]:
        """Waits for the last call, or one worker's next call could pair with another's last."""
        if not self.workers:
            raise UsageError("this executor has no workers; call start() first")
        if self._watcher is not None:
            self._watcher.join()
        if self._failed_renewal is not None:
            raise JobError(
                "this executor has lost a worker or a server; call shutdown() and start()"
            ) from self._failed_renewal
        return self.workers

    def _call_all(self, function: Callable[[Any], Any]) -> tuple[list[Any], Future[None]]:
        """Returns the references to the results, and the calls' end or their first failure."""
        calls = [each.call.options(num_returns=2).remote(function) for each in self._idle_workers()]
        ends, end = [each for each, _ in calls], Future[None]()
        self._watcher = threading.Thread(target=self._watch, args=[ends, end], daemon=True)
        self._watcher.start()
        return [result for _, result in calls], end

    def _watch(self, pending: list[Any], end: Future[None]) -> None:
        try:
            while pending:
                ended, pending = ray.wait(pending)
                ray.get(ended)
            end.set_result(None)
        except Exception as error:
            end.set_exception(error)
            try:
                self._renew_job()
            except Exception as failure:
                self._failed_renewal = failure

    def _renew_job(self) -> None:
        """Ends the job, so that no worker waits on, and prepares another for the next `init`."""

        def is_wanted() -> bool:
            """After `ray.shutdown`, a call would start another Ray."""
            return ray.is_initialized() and not self._is_closing

        for actors in self.workers, self._servers:
            if is_wanted() and (leaving := [each.finish.remote() for each in actors]):
                ray.wait(leaving, num_returns=len(leaving))
        with self._renewing:  # so that no server starts after `shutdown` has ended them
            if is_wanted():
                job = self._begin_job()
                ray.get([each.become_worker.remote(job, None) for each in self.workers])

    def _place_workers(self) -> list[tuple[str, str, list[str]]]:
        """Orders them by node, and returns each one's node, address and GPUs."""
        group = ray.util.get_current_placement_group() if self._uses_current_group else None
        if group is None:
            bundle = {name: each * self._in_a_bundle for name, each in self._needs.items() if each}
            strategy = "STRICT_SPREAD" if self._is_by_host else "PACK"
            group = self._own_group = ray.util.placement_group([bundle] * self._bundles, strategy)
            self._in_time([group.ready()], f"{self._bundles} x {bundle}")
        for number in range(self.num_workers):
            index = number // self._in_a_bundle if self._own_group else -1
            where = PlacementGroupSchedulingStrategy(group, index)
            self.workers.append(_start_actor(self._needs["CPU"], self._needs["GPU"], where))
        places = self._in_time([each.describe.remote() for each in self.workers], "the workers")
        nodes = list(dict.fromkeys(node for node, _, _ in places))
        order = sorted(range(len(places)), key=lambda number: nodes.index(places[number][0]))
        self.workers = [self.workers[number] for number in order]
        return [places[number] for number in order]

    def _place_servers(self, taken: set[str]) -> None:
        alive = [each for each in ray.nodes() if each["Alive"] and each["Resources"].get("CPU")]
        spare = [each["NodeID"] for each in alive if each["NodeID"] not in taken]
        for number, cpus in enumerate(self._server_needs):
            where: Any = "SPREAD"
            if spare:
                where = NodeAffinitySchedulingStrategy(spare[number % len(spare)], soft=True)
            self._servers.append(_start_actor(cpus, 0, where))
        self._in_time([each.describe.remote() for each in self._servers], "the servers")

    def _begin_job(self) -> dict[str, str]:
        """Starts the servers. Returns the variables that all workers have alike."""
        given = {"BYTEPS_SECRET": secrets.token_hex(16)}
        if self.settings.nics:
            given["DMLC_INTERFACE"] = ",".join(self.settings.nics)
        if self.settings.timeout_s:
            given["BYTEPS_START_TIMEOUT"] = str(self.settings.timeout_s)
        given |= {name: str(value) for name, value in self._extra.items()}
        _, address, _ = ray.get(self.workers[0].describe.remote())
        own_port, torch_port = map(str, ray.get(self.workers[0].free_ports.remote(given)))
        job = {
            "DMLC_PS_ROOT_URI": address,
            "DMLC_PS_ROOT_PORT": own_port,
            "DMLC_NUM_SERVER": str(len(self._servers)),
            "MASTER_ADDR": address,
            "MASTER_PORT": torch_port,
            **given,
        }
        # The scheduler starts only when the workers call init(), which may be much later.
        own = {
            "DMLC_ROLE": "server",
            "BYTEPS_SIZE": str(self.num_workers),
            "BYTEPS_START_TIMEOUT": "8760h",
        }
        ray.get([each.become_server.remote(job | own) for each in self._servers])
        return job

    def _in_time(self, calls: list[Any], what: str) -> list[Any]:
        seconds = self.settings.placement_group_timeout_s
        try:
            return list(ray.get(calls, timeout=seconds))
        except ray.exceptions.GetTimeoutError:
            raise DeadlineError(
                f"Ray has found no room for {what} in {seconds:g} s; it has "
                f"{ray.available_resources()} free. Ask for less, or raise "
                "placement_group_timeout_s"
            ) from None


def _start_actor(cpus: float, gpus: float, where: Any) -> Any:
    actor: Any = ray.remote(_Process)
    return actor.options(num_cpus=cpus, num_gpus=gpus, scheduling_strategy=where).remote()


def _variables_by_rank(places: Sequence[tuple[str, str, list[str]]]) -> list[dict[str, str]]:
    """As in Horovod, a worker sees the GPUs of all workers on its node, and picks by local rank."""
    sizes, earlier = Counter(node for node, _, _ in places), Counter[str]()
    gpus = defaultdict[str, list[str]](list)
    for node, _, own in places:
        gpus[node] += own
    variables = []
    for rank, (node, _, _) in enumerate(places):
        place = {"RANK": rank, "LOCAL_RANK": earlier[node]}
        place |= {f"HOROVOD_{name}": value for name, value in place.items()}
        place |= {"WORLD_SIZE": len(places), "LOCAL_WORLD_SIZE": sizes[node]}
        place |= {"HOROVOD_SIZE": len(places), "HOROVOD_LOCAL_SIZE": sizes[node]}
        variables.append({name: str(value) for name, value in place.items()})
        if gpus[node]:
            variables[-1]["CUDA_VISIBLE_DEVICES"] = ",".join(dict.fromkeys(gpus[node]))
        earlier[node] += 1
    return variables
