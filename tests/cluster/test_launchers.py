"""Plain Python under mpirun and torchrun. Each job has two ranks on node1, and one on node2."""

import shutil
import sys
from pathlib import Path

import pytest

from benchmarks.peers import programs_of
from support.hosts import WHEREABOUTS, named_cluster, places, reports
from support.jobs import require
from support.processes import python
from support.ssh import serving_ssh

pytestmark = pytest.mark.timeout(900)  # the first use of a launcher installs it
MPI = ["Open MPI 4", "Open MPI 5", "MPICH"]
LAUNCHERS = [*MPI, "torchrun"]


def installed(program):
    require(shutil.which(program), f"needs {program}; run `make test-cluster`")
    return program


class Site:
    def __init__(self, sandbox, cluster, ssh):
        self.sandbox, self.cluster = sandbox, cluster
        self._ssh = sandbox.folder / "ssh"
        self._ssh.write_text(f'#!/bin/sh\nexec {ssh} "$@"\n')
        self._ssh.chmod(0o755)
        self._port = 29500

    def start(self, launcher, command, env=None, slots=(2, 1)):
        """Returns the launcher's processes."""
        env, hosts = env or {}, {f"node{n}": count for n, count in enumerate(slots, 1)}
        if launcher == "torchrun":
            return self._torchrun(command, env, slots)
        listed = ",".join(f"{host}:{count}" for host, count in hosts.items())
        if launcher == "MPICH":
            line = [installed("mpirun.mpich"), "-launcher", "ssh", "-launcher-exec", self._ssh]
            line += ["-iface", "eth0", "-hosts", listed]
        else:
            is_debians = launcher == "Open MPI 4"
            line = [
                installed("mpirun.openmpi") if is_debians else programs_of("Open MPI") / "mpirun"
            ]
            line += ["--allow-run-as-root", "--bind-to", "none", "-H", listed]
            line += ["--mca", "plm_rsh_agent", self._ssh, "--mca", "oob_tcp_if_include", "eth0"]
            line += [word for name in ["PYTHONPATH", *env] for word in ("-x", name)]
        return [self.sandbox.start(self.cluster.on(0, [*line, "-np", sum(slots), *command]), env)]

    def _torchrun(self, command, env, slots):
        self._port += 1
        line = [programs_of("Gloo") / "torchrun", f"--nnodes={len(slots)}", "--no-python"]
        line += ["--master-addr=node1", f"--master-port={self._port}"]
        return [
            self.sandbox.start(
                self.cluster.on(
                    n + 1, [*line, f"--node-rank={n}", f"--nproc-per-node={count}", *command]
                ),
                env,
            )
            for n, count in enumerate(slots)
        ]


def output_of(processes):
    return "".join(each.expect(0) for each in processes)


@pytest.fixture
def site(sandbox):
    with (
        named_cluster(sandbox.folder, 3) as cluster,
        serving_ssh(sandbox, cluster, [1, 2]) as ssh,
    ):
        cluster.add_dead_ends()
        yield Site(sandbox, cluster, ssh)
        sandbox.assert_nothing_left(20, sparing=("sshd", "unshare"))


@pytest.mark.parametrize("launcher", LAUNCHERS)
@pytest.mark.parametrize(
    ("slots", "wanted"),
    [((2, 1), ["node1 0/2", "node1 1/2", "node2 0/1"]), ((2,), ["node1 0/2", "node1 1/2"])],
    ids=["two hosts", "one host"],
)
def test_two_jobs_on_the_same_hosts_each_find_their_own_ranks(site, launcher, slots, wanted):
    go = site.sandbox.folder / "go"
    jobs = {tag: site.start(launcher, WHEREABOUTS, {"HOLD": go, "TAG": tag}, slots) for tag in "ab"}
    for job in jobs.values():
        job[0].wait_for_output("whereabouts {", 2)
    go.touch()
    for tag, job in jobs.items():
        output = output_of(job)
        assert places(output) == wanted
        assert {each["tag_of_rank_0"] for each in reports(output)} == {tag}


@pytest.mark.parametrize("launcher", MPI)
def test_pytorchs_backend_needs_no_variables(site, launcher):
    job = site.start(launcher, [sys.executable, "-m", "cluster.torch_worker"])
    assert places(output_of(job)) == ["node1 0/2", "node1 1/2", "node2 0/1"]


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_job_may_start_again_and_then_fail(site, launcher):
    script = """
import os, byteps_like as bps
for restart in (bps.shutdown, bps.suspend, lambda: None):
    bps.init()
    os.write(1, b"sum %d\\n" % int(bps.push_pull(1, op=bps.Sum)))
    restart()
bps.barrier()
exit(3) if bps.rank() == 2 else bps.push_pull(1.0)
"""
    job = site.start(launcher, python(script))
    assert all(each.wait() != 0 for each in job)
    assert "".join(each.output for each in job).count("sum 3") == 9


@pytest.mark.parametrize("launcher", MPI)
def test_a_rank_that_never_calls_init_is_an_error_and_no_hang(site, launcher):
    script = """
import socket, time, byteps_like as bps
time.sleep(20) if socket.gethostname() == "node2" else bps.init()
"""
    (job,) = site.start(launcher, python(script), {"BYTEPS_START_TIMEOUT": "3s"})
    assert job.wait() != 0
    assert "have not called init()" in job.output


@pytest.mark.parametrize(
    ("launcher", "first"), [("Open MPI 5", "MPI"), ("MPICH", "MPI"), ("MPICH", "byteps_like")]
)
def test_the_program_may_use_mpi_too(site, launcher, first):
    (packages,) = programs_of("Open MPI").parent.glob("lib/*/site-packages")
    library = packages.parents[1] / "libmpi.so.40"
    if launcher == "MPICH":  # Debian has renamed it
        library = site.sandbox.folder / "libmpi.so.12"
        library.symlink_to(next(Path("/usr/lib").glob("*/libmpich.so.12")))
    steps = ["from mpi4py import MPI", "bps.init()"][:: 1 if first == "MPI" else -1]
    script = f"""
import os, sys, byteps_like as bps
sys.path.append({str(packages)!r})
{"; ".join(steps)}
assert bps.rank() == MPI.COMM_WORLD.rank
os.write(1, b"sums %d %d\\n" % (int(bps.push_pull(1, op=bps.Sum)), MPI.COMM_WORLD.allreduce(1)))
"""
    env = {
        "MPI4PY_LIBMPI": library,
        "LD_LIBRARY_PATH": site.sandbox.folder,
        "UCX_NET_DEVICES": "eth0",
        "OMPI_MCA_btl_tcp_if_include": "eth0",
    }
    assert output_of(site.start(launcher, python(script), env)).count("sums 3 3") == 3
