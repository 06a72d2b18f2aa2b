"""Jobs whose roles are started one by one, as in BytePS."""

import re
import signal
import socket
import subprocess
import time

import pytest
import zmq

from benchmarks import testnet
from byteps_like._network.ucx import wheel_library
from support.bare import PRELUDE, status
from support.jobs import require
from support.processes import BPSLAUNCH, DEADLINE, python, wait_until
from support.tiers import slow

FIRST = {"DMLC_WORKER_ID": 0}
REPORT = python("""
import byteps_like as bps
bps.init()
total = bps.push_pull(1, op=bps.Sum)
print("rank", bps.rank(), "of", bps.size(), "local", bps.local_rank(), "sum", total)
""")


@pytest.mark.parametrize(
    "order", [slow("scheduler server 0 1"), "1 0 server scheduler", slow("server 1 scheduler 0")]
)
def test_roles_start_in_any_order_and_all_exit_by_themselves(sandbox, order):
    settings = sandbox.cluster_settings(2, 1)
    for role in order.split():
        if role.isdigit():
            sandbox.role(settings, "worker", *REPORT, DMLC_WORKER_ID=role, BYTEPS_LOCAL_SIZE=2)
        else:
            sandbox.role(settings, role, "ignored", "command")
        time.sleep(0.4)
    lines = "".join(process.expect(0) for process in sandbox.processes).splitlines()
    assert sorted(lines) == [f"[{r}] rank {r} of 4 local {r % 2} sum 4" for r in range(4)]
    sandbox.assert_nothing_left()


@pytest.mark.slow
def test_one_machine_needs_no_scheduler_or_server(sandbox):
    settings = {"DMLC_NUM_WORKER": 1, "DMLC_WORKER_ID": 0, "NVIDIA_VISIBLE_DEVICES": "0,1,2"}
    assert sandbox.role(settings, "worker", *REPORT).expect(0).count("sum 3") == 3
    for role in ("scheduler", "server"):
        assert "BYTEPS_FORCE_DISTRIBUTED" in sandbox.role(settings, role).expect(0)


@pytest.mark.slow
def test_one_machine_can_be_forced_through_a_server(sandbox):
    settings = sandbox.cluster_settings(1, 1, BYTEPS_FORCE_DISTRIBUTED="On")
    helpers = [sandbox.role(settings, role) for role in ("scheduler", "server")]
    assert "sum 1" in sandbox.role(settings, "worker", *REPORT).expect(0)
    assert [helper.expect(0) for helper in helpers] == ["", ""]


def test_one_machines_workers_may_be_started_by_hand(sandbox):
    for rank in (1, 0):
        sandbox.start(REPORT, {"BYTEPS_LOCAL_SIZE": 2, "BYTEPS_LOCAL_RANK": rank})
    assert all("sum 2" in process.expect(0) for process in sandbox.processes)
    sandbox.assert_nothing_left()


@pytest.mark.slow
def test_a_setting_made_on_one_process_holds_for_all(sandbox):
    settings = sandbox.cluster_settings(2, 1)
    script = "import numpy as np, byteps_like as bps; bps.init()\n"
    script += "uses_ucx = 'libucp' in open('/proc/self/maps').read()\n"
    script += "print(set(bps.push_pull(np.ones(99999)).tolist()), uses_ucx)"
    sandbox.role(settings, "scheduler", BYTEPS_TRANSPORT="ucx")
    sandbox.role(settings, "server")
    sandbox.role(
        settings, "worker", *python(script), DMLC_WORKER_ID=0, BYTEPS_PARTITION_BYTES="1 KiB"
    )
    sandbox.role(settings, "worker", *python(script), DMLC_WORKER_ID=1)
    assert "".join(process.expect(0) for process in sandbox.processes).count("{1.0} True") == 2


@pytest.mark.slow
def test_a_misfit_is_turned_away_and_the_job_goes_on(sandbox):
    settings = sandbox.cluster_settings(2, 0)
    scheduler = sandbox.role(settings, "scheduler", BYTEPS_PARTITION_BYTES="4KiB")
    twins = [sandbox.start(REPORT, {**settings, "DMLC_WORKER_ID": 0}) for _ in range(2)]
    refused = wait_until(lambda: next((t for t in twins if t.popen.poll() is not None), None))
    assert "has that rank already" in refused.expect(1)
    twins.remove(refused)

    for own, complaint in (
        ({"BYTEPS_PARTITION_BYTES": 8192}, "BYTEPS_PARTITION_BYTES is 8192 here, but 4096 for the"),
        ({"DMLC_NUM_WORKER": 3}, "DMLC_NUM_WORKER is 3 here, but 2 for the scheduler"),
        ({"BYTEPS_LOCAL_SIZE": 2, "BYTEPS_LOCAL_RANK": 0}, "BYTEPS_LOCAL_SIZE is 2 here, but 1"),
    ):
        assert complaint in sandbox.start(REPORT, {**settings, "DMLC_WORKER_ID": 1, **own}).expect(
            1
        )
    assert "has all 0 servers" in sandbox.role(settings, "server").expect(2)
    with zmq.Context() as context, context.socket(zmq.DEALER) as stranger:
        stranger.connect(f"tcp://127.0.0.1:{settings['DMLC_PS_ROOT_PORT']}")
        for junk in (b"", b"\xc1", b"\x92\xa8Register\x80", b"\x92\x90\x80"):
            stranger.send(junk)

    same = {"DMLC_WORKER_ID": 1, "BYTEPS_PARTITION_BYTES": 4096}
    for worker in (sandbox.start(REPORT, {**settings, **same}), *twins):
        assert "sum 2" in worker.expect(0)
    scheduler.expect(0)


def test_a_process_without_the_secret_is_turned_away_and_the_job_goes_on(sandbox):
    settings = sandbox.cluster_settings(2, 1, BYTEPS_SECRET="correct horse")
    job = [sandbox.role(settings, role) for role in ("scheduler", "server")]
    job.append(sandbox.role(settings, "worker", *REPORT, DMLC_WORKER_ID=0))
    for secret, complaint in (("wrong horse", "not its job's"), ("", "unset")):
        stranger = sandbox.start(REPORT, settings | {"DMLC_WORKER_ID": 1, "BYTEPS_SECRET": secret})
        assert f"turned this process away: BYTEPS_SECRET is {complaint}" in stranger.expect(1)
    assert not any("horse" in " ".join(process.cmdline()) for process in sandbox.alive())
    job.append(sandbox.role(settings, "worker", *REPORT, DMLC_WORKER_ID=1))
    assert "".join(process.expect(0) for process in job).count("sum 2") == 2
    assert "horse" not in sandbox.logs()


@pytest.mark.slow
def test_a_proxy_that_drops_connections_is_no_refusal(sandbox):
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        proxy.settimeout(DEADLINE)
        port = proxy.getsockname()[1]
        settings = sandbox.cluster_settings(1, 0, DMLC_PS_ROOT_PORT=port, BYTEPS_SECRET="s")
        settings["BYTEPS_FORCE_DISTRIBUTED"] = 1
        worker = sandbox.start(REPORT, settings)
        for _ in range(9):
            proxy.accept()[0].close()
    sandbox.role(settings, "scheduler")
    assert "sum 1" in worker.expect(0)


@pytest.mark.slow
def test_an_open_scheduler_warns_and_a_launched_job_has_a_secret(sandbox):
    require(testnet.obstacle() is None, testnet.obstacle())
    with testnet.EmulatedCluster([None]) as cluster:
        settings = sandbox.cluster_settings(2, 0, DMLC_PS_ROOT_URI=cluster.address(0))
        settings |= {"DMLC_ROLE": "scheduler", "BYTEPS_START_TIMEOUT": 0.1}
        for secret, warnings in (("", 1), ("s", 0)):
            scheduler = sandbox.start(
                cluster.on(0, [BPSLAUNCH]), settings | {"BYTEPS_SECRET": secret}
            )
            assert scheduler.expect(1).count("set BYTEPS_SECRET") == warnings
    script = "import os, byteps_like as bps; del os.environ['BYTEPS_SECRET']; bps.init()"
    assert "BYTEPS_SECRET is unset" in sandbox.launch("-np", 2, *python(script)).expect(1)
    script = "import os; assert os.environ['BYTEPS_SECRET'] == 'mine'"
    sandbox.launch("-np", 2, *python(script), env={"BYTEPS_SECRET": "mine"}).expect(0)


def test_a_worker_that_never_starts_is_named_and_every_role_fails(sandbox):
    settings = sandbox.cluster_settings(2, 1)
    helpers = [sandbox.role(settings, role) for role in ("scheduler", "server")]
    output = sandbox.role(
        settings, "worker", *REPORT, DMLC_WORKER_ID=0, BYTEPS_START_TIMEOUT=5
    ).expect(1)
    waiting = f"the scheduler at 127.0.0.1:{settings['DMLC_PS_ROOT_PORT']} is waiting for rank 1"
    assert f"byteps_like: {waiting}" in output
    assert f"DeadlineError: no job after 5 s (BYTEPS_START_TIMEOUT): {waiting}" in output
    for helper in helpers:
        assert "waiting for rank 1" in helper.expect(1)


@pytest.mark.slow
def test_a_scheduler_and_a_server_do_not_wait_for_ever(sandbox):
    scheduler = sandbox.role(sandbox.cluster_settings(2, 3), "scheduler", BYTEPS_START_TIMEOUT=1)
    server = sandbox.role(sandbox.cluster_settings(2, 3), "server", BYTEPS_START_TIMEOUT=1)
    assert "rank 1 (DMLC_WORKER_ID=1) and 3 of 3 servers" in scheduler.expect(1)
    assert "does not answer" in server.expect(1)


@pytest.mark.slow
def test_a_death_during_start_up_fails_it(sandbox):
    settings = sandbox.cluster_settings(2, 0)
    scheduler = sandbox.role(settings, "scheduler")
    worker = sandbox.start(REPORT, {**settings, "DMLC_WORKER_ID": 0, "BYTEPS_START_TIMEOUT": 8})
    worker.wait_for_output("is waiting for rank 1")
    script = "import sys, byteps_like as bps; print('up', flush=True); sys.stdin.read(); bps.init()"
    late = sandbox.start(python(script), settings | {"DMLC_WORKER_ID": 1}, stdin=subprocess.PIPE)
    late.wait_for_output("up")
    worker.popen.kill()
    wait_until(lambda: status(settings)["processes"][0]["state"] == "lost")
    late.popen.stdin.close()
    assert "lost rank 0" in late.expect(1)
    assert "lost rank 0" in scheduler.expect(1)


@pytest.mark.slow
@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_losing_the_scheduler_ends_a_start_up(sandbox, fate):
    settings = sandbox.cluster_settings(2, 1, BYTEPS_HEARTBEAT_TIMEOUT=4)
    scheduler = sandbox.role(settings, "scheduler")
    others = [sandbox.role(settings, "server"), sandbox.start(REPORT, settings | FIRST)]
    wait_until(lambda: len(status(settings)["processes"]) == 2)
    scheduler.popen.send_signal(fate)
    for process in others:
        assert f"the scheduler at 127.0.0.1:{settings['DMLC_PS_ROOT_PORT']}" in process.expect(1)


@pytest.mark.slow
def test_another_version_is_turned_away_and_the_job_goes_on(sandbox):
    settings = sandbox.cluster_settings(1, 0, BYTEPS_FORCE_DISTRIBUTED=1)
    scheduler = sandbox.role(settings, "scheduler")
    for change, complaint in (
        (
            "b._control.rendezvous.__version__ = '0.0'",
            "this process has byteps_like 0.0, but the job has",
        ),
        (
            "b._control.messages.Register.__name__ = 'Enrol'",
            "does not speak the protocol of byteps_like",
        ),
    ):
        script = python(f"import byteps_like as b; {change}; b.init()")
        assert complaint in sandbox.start(script, settings).expect(1)
    assert "sum 1" in sandbox.start(REPORT, settings).expect(0)
    scheduler.expect(0)


@pytest.mark.slow
def test_a_straggler_from_an_earlier_job_stays_out_of_the_next_on_its_port(sandbox):
    settings = sandbox.cluster_settings(1, 0, BYTEPS_FORCE_DISTRIBUTED=1)
    earlier = sandbox.role(settings, "scheduler")
    script = PRELUDE + "bps.shutdown(); print('idle', flush=True); wait_for_file(); bps.init()"
    straggler = sandbox.start(python(script), settings)
    straggler.wait_for_output("idle")
    earlier.popen.kill()
    earlier.wait()
    scheduler = sandbox.role(settings, "scheduler")
    status(settings)
    (sandbox.folder / "go").touch()
    assert re.search("is of an earlier job|lost the scheduler", straggler.expect(1))
    assert "sum 1" in sandbox.start(REPORT, settings).expect(0)
    scheduler.expect(0)


def test_every_missing_variable_is_named_at_once(sandbox):
    (line,) = sandbox.role({}, "server").expect(2).splitlines()
    assert "DMLC_NUM_WORKER, DMLC_NUM_SERVER, DMLC_PS_ROOT_URI, DMLC_PS_ROOT_PORT" in line


@pytest.mark.parametrize("choice", [{"DMLC_INTERFACE": "eth99"}, {"DMLC_NODE_HOST": "192.0.2.1"}])
def test_a_wrong_interface_is_answered_with_those_present(sandbox, choice):
    output = sandbox.role(sandbox.cluster_settings(2, 1), "server", **choice).expect(2)
    assert "{} is {!r}".format(*choice.popitem()) in output
    assert "lo (127.0.0.1)" in output


def test_a_port_that_is_taken_is_named(sandbox):
    with socket.create_server(("127.0.0.1", 0)) as squatter:
        port = squatter.getsockname()[1]
        output = sandbox.role(
            sandbox.cluster_settings(2, 0), "scheduler", DMLC_PS_ROOT_PORT=port
        ).expect(2)
    assert f"127.0.0.1:{port}" in output
    assert "DMLC_PS_ROOT_PORT" in output


@pytest.mark.slow
def test_a_missing_ucx_is_explained(sandbox):
    launcher = sandbox.launch(
        "-np", 2, "--transport", "ucx", *REPORT, env={"BYTEPS_UCX_LIBRARY": "/none"}
    )
    assert "cannot load UCX" in launcher.expect(1)


@pytest.mark.slow
def test_ucx_leaves_signals_and_the_environment_alone(sandbox):
    script = """
import os, re, byteps_like as bps
def handled():
    return int(re.search(r"SigCgt:\\s*(\\w+)", open("/proc/self/status").read())[1], 16) % 2**31
before = handled(), dict(os.environ)
bps.init()
print("unchanged", before == (handled(), dict(os.environ)))
"""
    output = sandbox.launch("-np", 2, "--transport", "ucx", *python(script)).expect(0)
    assert sorted(output.splitlines()) == ["[0] unchanged True", "[1] unchanged True"]


def test_a_job_that_insists_on_rdma_does_not_fall_back(sandbox):
    env = {"DMLC_ENABLE_RDMA": 1, "BYTEPS_UCX_LIBRARY": wheel_library()}  # it has no verbs
    job = sandbox.launch("-np", 2, "--transport", "ucx", *REPORT, env=env)
    assert re.search(
        r"DMLC_ENABLE_RDMA insists on RDMA, but rank 0 .* cannot use it", job.expect(1)
    )


def test_machines_of_different_sizes_state_their_ranks(sandbox):
    settings = sandbox.cluster_settings(2, 0, BYTEPS_SIZE=3)
    sandbox.role(settings, "scheduler")
    for machine, (first, workers) in enumerate([(0, 1), (1, 2)]):
        own = {"DMLC_WORKER_ID": machine, "BYTEPS_RANK": first, "BYTEPS_LOCAL_SIZE": workers}
        sandbox.role(settings, "worker", *REPORT, **own)
    lines = "".join(process.expect(0) for process in sandbox.processes).splitlines()
    assert sorted(lines) == [f"[{r}] rank {r} of 3 local {r // 2} sum 3" for r in range(3)]
