"""Plain Python under srun and sbatch."""

import pty
import shlex
import sys

import pytest

from cluster.slurm import Slurm
from support.hosts import WHEREABOUTS, named_cluster, places, reports
from support.processes import BPSLAUNCH, ROOT, Sandbox, python

TENSOR_BYTES = 4 << 20


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slurm")
    with named_cluster(folder, 4) as cluster, Sandbox(folder) as sandbox:
        cluster.add_dead_ends()
        yield Slurm(sandbox, cluster), cluster
        sandbox.assert_nothing_left(
            sparing=("munged", "slurmctld-wlm", "slurmd-wlm", "slurmscriptd")
        )


@pytest.fixture
def slurm(site):
    return site[0]


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ("-w node1 -n 2", ["node1 0/2", "node1 1/2"]),
        ("-w node[1-2] -n 3 -m block", ["node1 0/2", "node1 1/2", "node2 0/1"]),
        ("-w node[1-2] -n 3 -m cyclic", ["node1 0/2", "node2 0/1", "node1 1/2"]),
    ],
)
def test_tasks_find_their_ranks_and_each_other(slurm, options, wanted):
    spread = "--ntasks-per-node=2"
    assert places(slurm.start("srun", spread, *options.split(), *WHEREABOUTS).expect(0)) == wanted


def test_pytorchs_backend_needs_no_variables(slurm):
    options = "-w node[1-2] -n 3 -m cyclic --ntasks-per-node=2"
    job = slurm.start("srun", *options.split(), sys.executable, "-m", "cluster.torch_worker")
    assert places(job.expect(0)) == ["node1 0/2", "node2 0/1", "node1 1/2"]


@pytest.mark.parametrize("ports", ["", "41000-41015"])
def test_two_jobs_share_nodes(slurm, tmp_path, ports):
    env = {"HOLD": tmp_path / "go", "BYTEPS_PORT_RANGE": ports}
    command = "srun", "-w", "node[1-2]", "-n", 2, *WHEREABOUTS
    jobs = {tag: slurm.start(*command, env={**env, "TAG": tag}) for tag in "ab"}
    for job in jobs.values():
        job.wait_for_output("whereabouts {", 2)
    env["HOLD"].touch()
    for tag, job in jobs.items():
        assert [each["tag_of_rank_0"] for each in reports(job.expect(0))] == [tag, tag]


def test_a_lone_python_in_an_allocation_is_a_job_of_one(slurm, tmp_path):
    allocation = "-w", "node[1-2]", "-n", 4
    log = tmp_path / "log"
    slurm.start("sbatch", "-W", *allocation, "-o", log, "--wrap", shlex.join(WHEREABOUTS)).expect(0)
    assert places(log.read_text()) == ["node1 0/1"]
    assert places(slurm.start("salloc", *allocation, *WHEREABOUTS).expect(0)) == ["node0 0/1"]


@pytest.mark.parametrize("command", ["srun -w node[1-2] -n 2 --pty sh", "salloc -w node[1-2] -n 2"])
def test_so_is_one_typed_into_an_allocations_shell(slurm, tmp_path, command):
    outside, inside = pty.openpty()
    with open(outside, "r+b", 0) as user, open(inside) as terminal:  # noqa: PTH123
        streams = dict.fromkeys(["stdin", "stdout", "stderr"], terminal)
        shell = slurm.start("setsid", "-wc", *command.split(), env={"SHELL": "/bin/sh"}, **streams)
        while b"# " not in user.read(1024):
            continue
        user.write(f"{shlex.join(WHEREABOUTS)} > {tmp_path}/log; exit\n".encode())
        shell.expect(0)
    assert places((tmp_path / "log").read_text()) == ["node1 0/1"]


def test_bpslaunch_inside_a_step_makes_a_job_of_its_own(slurm):
    output = slurm.start("srun", "-w", "node1", BPSLAUNCH, "-np", 2, *WHEREABOUTS).expect(0)
    assert places(output) == ["node1 0/2", "node1 1/2"]


def test_the_death_of_rank_0_is_an_error_on_the_others(slurm):
    script = "import os, byteps_like as bps\nbps.init()\nbps.push_pull(1.0)\n"
    script += "os.kill(os.getpid(), 9) if bps.rank() == 0 else bps.push_pull(1.0)"
    job = slurm.start("srun", "-w", "node[1-2]", "-n", 2, *python(script))
    assert job.wait() != 0
    assert "PeerLostError" in job.output
    assert "rank 0" in job.output


def test_the_example_uses_spare_nodes_as_servers(site, tmp_path):
    slurm, cluster = site
    before = [cluster.bytes_sent(host) for host in range(4)]
    example = ROOT / "examples/slurm_with_servers.sbatch"
    # The job's two parts may share nodes, unless each takes all of its own.
    job = slurm.start(
        "sbatch", "-W", example, *WHEREABOUTS, cwd=tmp_path, env={"SBATCH_EXCLUSIVE": "exclusive"}
    )
    code = job.wait()
    output = job.output + "".join(log.read_text() for log in tmp_path.glob("slurm-*.out"))
    assert code == 0, output
    assert places(output) == ["node0 0/2", "node0 1/2", "node1 0/2", "node1 1/2"]
    assert all(cluster.bytes_sent(host) - before[host] > TENSOR_BYTES for host in (2, 3))
    assert "error" not in output.lower()


def test_the_example_ends_when_the_program_fails_to_start(slurm, tmp_path):
    example = ROOT / "examples/slurm_with_servers.sbatch"
    # Slurm would report the signal of a task that it ends before that has failed by itself.
    script = """
import glob, os, signal, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
open(f"ready-{os.environ['SLURM_PROCID']}", "w").close()
while len(glob.glob("ready-*")) < 4: time.sleep(0.05)
exit(3)
"""
    slurm.start("sbatch", "-W", example, *python(script), cwd=tmp_path).expect(3)
