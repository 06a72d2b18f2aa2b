"""`bpsctl status`, the figures for Prometheus, and `bpsctl doctor`."""

import json
import re
import urllib.request

import pytest

from benchmarks import testnet
from byteps_like import _native
from byteps_like._network.rdma import active_ports
from support.bare import PRELUDE, BareJob, status
from support.jobs import require
from support.processes import BPSCTL, BPSLAUNCH, python, wait_until

SLOW_RANK_1 = """
print("training", flush=True)
while not bps.broadcast(os.path.exists("go"), 0):
    time.sleep(0.3 * (bps.rank() == 1))
    exchange()
"""


@pytest.fixture
def cluster():
    """Its hosts have no other job."""
    require(testnet.obstacle() is None, testnet.obstacle())
    with testnet.EmulatedCluster([None] * 3) as cluster:
        yield cluster


def test_a_job_on_this_host_is_found_and_its_straggler_named(sandbox, cluster):
    def ask(*options):
        return sandbox.start(cluster.on(0, [BPSCTL, "status", *options]))

    assert "none of your jobs" in ask().expect(1)
    command = [BPSLAUNCH, "-np", 3, "--servers", 1, *python(PRELUDE + SLOW_RANK_1)]
    launcher = sandbox.start(cluster.on(0, command), {"BYTEPS_SERVER_ENGINE_THREAD": 2})
    launcher.wait_for_output("training", 3)
    watcher = ask("--watch", "--json")

    def settled():
        lines = watcher.output.split("\n")[3:-1]
        return next((job for job in map(json.loads, lines) if job["straggler"]), None)

    job = wait_until(settled)
    assert job["straggler"]["rank"] == 1
    assert job["straggler"]["seconds"] > 0.05  # it is late for every other exchange
    listed = [(each["role"], each["index"], each["transport"]) for each in job["processes"]]
    assert listed == [*(("worker", rank, "shm") for rank in range(3)), ("server", 0, "shm")]
    assert all(each["bytes_per_second"] > 0 for each in job["processes"])
    assert {each["pid"] for each in job["processes"]} <= {each.pid for each in sandbox.alive()}

    other = sandbox.start(cluster.on(0, [BPSLAUNCH, "-np", 2, "sh", "-c", "echo up; sleep 200"]))
    other.wait_for_output("up")
    assert "choose one of your jobs on this host with --pid" in ask().expect(2)
    assert "is starting, and waits for rank 0" in ask("--pid", other.popen.pid).expect(0)
    assert "Rank 1 is the straggler, by" in ask("--pid", launcher.popen.pid).expect(0)
    (sandbox.folder / "go").touch()
    launcher.expect(0)
    assert "the job's scheduler has gone" in watcher.expect(0)


@pytest.mark.slow
def test_the_command_that_the_launcher_prints_shows_who_waits_for_whom(sandbox, cluster):
    settings = sandbox.cluster_settings(2, 0, BYTEPS_SECRET="hush", BYTEPS_LOCAL_SIZE=2)
    settings["DMLC_PS_ROOT_URI"] = cluster.address(0)
    sandbox.start(cluster.on(0, [BPSLAUNCH]), settings | {"DMLC_ROLE": "scheduler"})
    script = python(PRELUDE + "if bps.rank() == 3: wait_for_file()\nexchange('loss\\x1b[2J')")
    launchers = [
        sandbox.start(
            cluster.on(host, [BPSLAUNCH, *script]),
            settings | {"DMLC_ROLE": "worker", "DMLC_WORKER_ID": host},
        )
        for host in range(2)
    ]
    launchers[0].wait_for_output("BYTEPS_SECRET")
    words = re.search(r"`bpsctl (status .*)`", launchers[0].output)[1].split()
    command = cluster.on(2, [BPSCTL, *words])
    assert "BYTEPS_SECRET is unset" in sandbox.start(command).expect(2)

    watcher = sandbox.start([*command, "--watch"], {"BYTEPS_SECRET": "hush"})
    row = rf"rank 2 +{cluster.address(1)} +\d+ +running +shm\+ucx .* "
    row += r"tensor 'loss\\x1b\[2J' from rank 3, for"
    wait_until(lambda: re.search(row, watcher.output))
    watcher.wait_for_output("Rank 3 is the straggler")
    (sandbox.folder / "go").touch()
    for process in (*launchers, watcher):
        assert "hush" not in process.expect(0)


@pytest.mark.slow
def test_a_rank_that_holds_the_gil_is_shown_as_silent(sandbox):
    body = "import ctypes\nif bps.rank(): ctypes.PyDLL(None).sleep(200)\nexchange()"
    job = BareJob(sandbox, "ucx", body)

    def states():
        return [(each["state"], each["transport"]) for each in status(job.settings)["processes"]]

    wait_until(lambda: states() == [("running", "ucx"), ("silent", "ucx"), ("running", "ucx")])
    assert status(job.settings)["straggler"]["rank"] == 1


def test_prometheus_gets_the_same_figures(sandbox):
    from prometheus_client.parser import text_string_to_metric_families

    port = sandbox.free_port()
    job = BareJob(sandbox, "shm", SLOW_RANK_1, BYTEPS_METRICS_PORT=port).wait_until_training()

    def scrape():
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://127.0.0.1:{port}/metrics", timeout=30) as page:
            families = text_string_to_metric_families(page.read().decode())
            return {each.name: [sample.value for sample in each.samples] for each in families}

    wait_until(lambda: min(scrape()["byteps_process_bytes_per_second"]) > 0)
    wait_until(lambda: scrape()["byteps_straggler_rank"] == [1])
    assert scrape()["byteps_process_running"] == [1, 1, 1]
    taken = sandbox.role(sandbox.cluster_settings(2, 0), "scheduler", BYTEPS_METRICS_PORT=port)
    assert "choose another BYTEPS_METRICS_PORT" in taken.expect(2)
    job.go_on_and_succeed()


@pytest.mark.slow
def test_the_doctor_finds_nothing_wrong_here(sandbox):
    output = sandbox.start([BPSCTL, "doctor"]).expect(0)
    for finding in (_native.SUM_KERNEL, "tcp/lo", "lo 127.0.0.1", "the ops load", "locked memory"):
        assert finding in output
    assert output.count("got the right sums") == 2
    sandbox.assert_nothing_left()


def test_the_doctor_gives_a_remedy_beside_each_problem(sandbox):
    (sandbox.folder / "tensorflow.py").write_text("__version__ = '2.15.0'")
    wrong = {"BYTEPS_UCX_LIBRARY": "/none", "DMLC_INTERFACE": "eth99", "BYTEPS_TIMOUT": 1}
    command = ["sh", "-c", 'ulimit -n 200; exec "$0" doctor', BPSCTL]
    output = sandbox.start(command, wrong | {"PYTHONPATH": sandbox.folder}).expect(1)
    problems = re.findall(r"^PROBLEM +(.{14}).*\n +remedy +\S", output, re.MULTILINE)
    expected = ["TensorFlow", "settings", "settings", "UCX", "open files", "self-test ucx"]
    assert [each.strip() for each in problems] == expected, output


def test_only_active_ports_count_for_rdma(tmp_path):
    for port, state in (("mlx5_0/ports/1", "4: ACTIVE"), ("mlx5_1/ports/1", "1: DOWN")):
        (tmp_path / port).mkdir(parents=True)
        (tmp_path / port / "state").write_text(f"{state}\n")
        (tmp_path / port / "rate").write_text("100 Gb/sec (4X EDR)\n")
    assert active_ports(tmp_path) == {"mlx5_0:1": 100e9}
