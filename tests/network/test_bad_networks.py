"""Hosts that reach the scheduler but not their peers, wrong MTUs, outages, and IPv6."""

import contextlib
import re
import time
from pathlib import Path

import pytest

from benchmarks import testnet
from support.bare import PRELUDE, UNTIL_GO
from support.elastic import TRAINING
from support.jobs import require
from support.processes import BPSCTL, BPSLAUNCH, python
from support.ssh import serving_ssh
from support.tiers import slow

PORT = 9000
# With single ports, nftables 1.0.6 would merge the two comparisons into one.
NOT_CONTROL = f"tcp sport != {PORT}-{PORT + 1} tcp dport != {PORT}-{PORT + 1}"


class Job:
    """One worker on each host, and the scheduler on host 0."""

    def __init__(self, sandbox, cluster, body, workers, **more):
        self.sandbox, self.cluster, self.body = sandbox, cluster, body
        self.settings = {
            "DMLC_NUM_WORKER": workers,
            "DMLC_NUM_SERVER": 0,
            "DMLC_PS_ROOT_URI": cluster.address(0),
            "DMLC_PS_ROOT_PORT": PORT,
            "BYTEPS_SECRET": "s",
            **more,
        }
        own = self.settings | {"DMLC_ROLE": "scheduler"}
        self.scheduler = sandbox.start(cluster.on(0, [BPSLAUNCH]), own)
        self.workers = []
        for _ in range(workers):
            self.add_worker()

    def add_worker(self):
        host = len(self.workers)
        command = self.cluster.on(host, python(PRELUDE + self.body))
        self.workers.append(self.sandbox.start(command, self.settings | {"DMLC_WORKER_ID": host}))
        return self.workers[-1]

    def wait_until_training(self):
        for each in self.workers:
            each.wait_for_output("training")
        return self

    def finish(self):
        (self.sandbox.folder / "go").touch()
        for each in (*self.workers, self.scheduler):
            each.expect(0)

    def hosts_left_out(self):
        return re.findall(r"host (\S+) is left out", self.scheduler.output)


def elastic(sandbox, cluster, workers, **more):
    limits = {"BYTEPS_MIN_WORKERS": 1, "BYTEPS_HEARTBEAT_TIMEOUT": 5}
    return Job(sandbox, cluster, TRAINING, workers, **limits, **more)


@contextlib.contextmanager
def hosts(count, nics=1, **more):
    require(testnet.obstacle() is None, testnet.obstacle())
    with testnet.EmulatedCluster([(None,) * nics] * count, **more) as cluster:
        yield cluster


def spoil(cluster, host, fault):
    """Returns what the scheduler will say of it."""
    if fault == "MTU":
        cluster.limit_switch_port(host, 1500)
        return "drops packets of 9000 bytes, though those of 1500 pass"
    cluster.drop(host, fault, f"{fault[0]}ifname != lo {NOT_CONTROL}")
    return "carries nothing"


def mend(cluster, host):
    cluster.limit_switch_port(host, 9000)
    cluster.mend(host)


@pytest.mark.parametrize("fault", ["in", slow("out"), slow("MTU")])
def test_a_bad_newcomer_is_named_and_left_out_until_it_is_mended(sandbox, fault):
    with hosts(3) as cluster:
        reason = spoil(cluster, 2, fault)
        job = elastic(sandbox, cluster, 2).wait_until_training()
        newcomer = job.add_worker()
        job.scheduler.wait_for_output(reason)
        assert job.hosts_left_out() == [cluster.address(2)]
        assert "reset" not in job.workers[0].output  # they have trained on
        mend(cluster, 2)
        newcomer.wait_for_output("rank 2 of 3")
        job.finish()


@pytest.mark.slow
def test_a_job_begins_without_a_bad_host(sandbox):
    with hosts(3) as cluster:
        spoil(cluster, 1, "in")
        job = elastic(sandbox, cluster, 3)
        job.workers[2].wait_for_output("rank 1 of 2")
        assert job.hosts_left_out() == [cluster.address(1)]
        job.workers[1].wait_for_output(f"host {cluster.address(1)} is left out")
        job.finish()


@pytest.mark.slow
@pytest.mark.parametrize("host", [0, 2])
def test_a_member_whose_card_fails_is_left_out_and_comes_back(sandbox, host):
    with hosts(3) as cluster:
        job = elastic(sandbox, cluster, 3).wait_until_training()
        spoil(cluster, host, "in")
        job.workers[1].wait_for_output("of 2 is")
        assert job.hosts_left_out() == [cluster.address(host)]
        mend(cluster, host)
        job.workers[host].wait_for_output("of 3 is", 2)
        job.finish()
        assert len({re.search(r"result .*", each.output)[0] for each in job.workers}) == 1


@pytest.mark.slow
@pytest.mark.parametrize("host", [0, 1])
def test_of_two_hosts_the_one_without_a_link_is_left_out_and_status_says_so(sandbox, host):
    with hosts(2, nics=2) as cluster:
        job = elastic(sandbox, cluster, 2, DMLC_INTERFACE="eth1").wait_until_training()
        cluster.plug(host, 1, is_in=False)
        job.workers[1 - host].wait_for_output("rank 0 of 1 is")
        assert job.hosts_left_out() == [cluster.address(host)]
        status = sandbox.start(cluster.on(0, [BPSCTL, "status"])).expect(0)
        assert f"host {cluster.address(host)} is left out" in status
        cluster.plug(host, 1, is_in=True)
        job.workers[host].wait_for_output("of 2 is", 2)
        job.finish()


@pytest.mark.slow
@pytest.mark.parametrize("nic", [0, 1])
def test_all_members_go_on_over_the_cards_that_are_left(sandbox, nic):
    with hosts(3, nics=2) as cluster:
        job = elastic(sandbox, cluster, 3).wait_until_training()
        cluster.drop(1, "in", f"iifname eth{nic} {NOT_CONTROL}")
        job.workers[1].wait_for_output("of 3 is", 2)
        assert f"does without the network 10.77.{nic}.0/24" in job.scheduler.output
        assert job.hosts_left_out() == []
        job.finish()


@pytest.mark.slow
def test_a_member_that_only_the_scheduler_cannot_hear_stays(sandbox):
    with hosts(3) as cluster:
        job = elastic(sandbox, cluster, 2).wait_until_training()
        cluster.drop(1, "in", f"tcp sport {PORT}")
        job.workers[1].wait_for_output("the membership cannot change until it is back")
        time.sleep(5)
        cluster.mend(1)
        assert "reset" not in job.workers[0].output
        job.add_worker().wait_for_output("rank 2 of 3")
        job.finish()


@pytest.mark.slow
def test_a_fixed_job_names_a_path_with_a_smaller_mtu(sandbox):
    with hosts(3) as cluster:
        reason = spoil(cluster, 2, "MTU")
        job = Job(sandbox, cluster, UNTIL_GO, 3)
        for each in (*job.workers, job.scheduler):
            assert f"at {cluster.address(2)} {reason}" in each.expect(1)


@pytest.mark.slow
def test_a_fixed_job_outlives_an_outage(sandbox):
    can_resend_often = Path("/proc/sys/net/ipv4/tcp_rto_max_ms").exists()
    with hosts(2) as cluster:
        job = Job(sandbox, cluster, UNTIL_GO, 2).wait_until_training()
        cluster.cut_off(1, directions=["in"])
        time.sleep(22 if can_resend_often else 11)
        cluster.mend(1)
        job.finish()


def test_roles_and_status_over_ipv6(sandbox):
    with hosts(3, nics=2, ipv6=True) as cluster:
        job = elastic(sandbox, cluster, 2).wait_until_training()
        place = f"[{cluster.address(0)}]:{PORT}"
        assert f"--scheduler '{place}'" in job.scheduler.output
        command = cluster.on(2, [BPSCTL, "status", "--scheduler", place])
        assert cluster.address(1) in sandbox.start(command, job.settings).expect(0)
        job.add_worker().wait_for_output("rank 2 of 3")
        job.finish()
        assert all(cluster.bytes_sent(1, nic) > 1 << 20 for nic in range(2))


@pytest.mark.slow
def test_a_launch_over_ipv6(sandbox):
    with hosts(3, ipv6=True) as cluster, serving_ssh(sandbox, cluster, [1, 2]) as ssh:
        (sandbox.folder / "hosts").write_text(f"[{cluster.address(1)}]:2\n{cluster.address(2)}\n")
        script = python(f"{PRELUDE}exchange(); print('one of', bps.size())")
        command = cluster.on(0, [BPSLAUNCH, "--hostfile", "hosts", *script])
        assert sandbox.start(command, {"BYTEPS_SSH": ssh}).expect(0).count("one of 3") == 3
        call = f"print(b.run(lambda: b.init() or b.size(), np=2, hosts='[{cluster.address(1)}]:2'))"
        command = cluster.on(0, python(f"import byteps_like as b; {call}"))
        assert "[2, 2]" in sandbox.start(command, {"BYTEPS_SSH": ssh}).expect(0)


@pytest.mark.slow
def test_pytorch_over_ipv6(sandbox):
    script = """
import torch, torch.distributed as dist
dist.init_process_group("byteps"); own = torch.ones(1); dist.all_reduce(own); print(own.item())
"""
    with hosts(2, ipv6=True) as cluster:
        job = {"WORLD_SIZE": 2, "MASTER_ADDR": cluster.address(0), "MASTER_PORT": PORT}
        ranks = [sandbox.start(cluster.on(n, python(script)), job | {"RANK": n}) for n in range(2)]
        assert all("2.0" in each.expect(0) for each in ranks)
