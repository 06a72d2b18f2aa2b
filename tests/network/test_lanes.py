"""Several connections, networks and engine threads, between two hosts with two NICs each."""

import re

import pytest

from benchmarks import connection_cap, testnet
from byteps_like._network import lanes
from byteps_like.launcher.tools.bottleneck import Load, describe
from support.bare import FOREVER, PRELUDE
from support.jobs import require
from support.processes import BPSCTL, BPSLAUNCH, python, wait_until
from support.tiers import slow

COUNT_LANES = """
from byteps_like._core import job
engine = job.current().member.engine
print("lanes:", sorted((name, thread) for _, name, thread, up, *_ in engine.lanes() if up))
exchange()
"""


@pytest.fixture
def cluster():
    require(testnet.obstacle() is None, testnet.obstacle())
    with testnet.EmulatedCluster([(200, 200)] * 3) as cluster:
        yield cluster


def start(sandbox, cluster, command, hosts=2, **more):
    settings = sandbox.cluster_settings(hosts, 0, **more)
    settings["DMLC_PS_ROOT_URI"] = cluster.address(0)
    sandbox.start(cluster.on(0, [BPSLAUNCH]), settings | {"DMLC_ROLE": "scheduler"})
    return [
        sandbox.start(cluster.on(host, command), settings | {"DMLC_WORKER_ID": host})
        for host in range(hosts)
    ]


def test_both_nics_and_all_threads_carry_pieces_that_are_added_in_rank_order(sandbox, cluster):
    body = """
    def values(rank, step):
        return np.random.default_rng([rank, step]).standard_normal(1 << 19, np.float32)
    step = 0
    while not bps.broadcast(os.path.exists("go"), 0):
        total = bps.push_pull(values(bps.rank(), step), "x", bps.Sum)
        assert total.tobytes() == (values(0, step) + values(1, step) + values(2, step)).tobytes()
        if (step := step + 1) == 2: print("training", flush=True)
    """.replace("\n    ", "\n")
    workers = start(sandbox, cluster, python(PRELUDE + body), 3, BYTEPS_WORKER_ENGINE_THREAD=4)
    workers[0].wait_for_output("training")
    watcher = sandbox.start(cluster.on(0, [BPSCTL, "status", "--lanes", "--watch"]))

    def busy_rails():
        rows = re.findall(
            r"^rank 1 +rank [02] +\d+ +(eth\d) +(\d) +([\d.]+) ", watcher.output, re.M
        )
        return {(name, int(thread)) for name, thread, rate in rows if float(rate) > 0}

    wait_until(lambda: busy_rails() == {("eth0", 0), ("eth1", 1), ("eth0", 2), ("eth1", 3)})
    (sandbox.folder / "go").touch()
    for worker in workers:
        assert "warning" not in worker.expect(0).lower()
    assert all(cluster.bytes_sent(1, nic) > 1 << 20 for nic in (0, 1))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [("eth0", 0)] * 6 + [("eth1", 1)] * 6),
        ({"BYTEPS_TCP_CONNECTIONS": 1}, [("eth0", 0), ("eth1", 1)]),
        ({"DMLC_INTERFACE": "eth1"}, [("eth1", 0)] * 3 + [("eth1", 1)] * 3),
        ({"UCX_NET_DEVICES": "eth0"}, [("eth0", 0)] * 3 + [("eth0", 1)] * 3),
        ({"BYTEPS_PORT_RANGE": "41000-41007"}, [("eth0", 0)] * 6),
    ],
)
def test_settings_limit_the_lanes(sandbox, cluster, settings, expected):
    command = python(PRELUDE + COUNT_LANES)
    for worker in start(sandbox, cluster, command, BYTEPS_WORKER_ENGINE_THREAD=2, **settings):
        assert f"lanes: {expected}" in worker.expect(0)
    for nic in (0, 1):
        is_used = any(name == f"eth{nic}" for name, _ in expected)
        assert (cluster.bytes_sent(1, nic) > 200_000) == is_used


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["carries nothing", "drops packets of 9000 bytes"])
def test_a_bad_further_network_is_left_out_with_one_warning(sandbox, cluster, fault):
    if "9000" in fault:
        cluster.limit_switch_port(1, 1500, nic=1)
    else:
        cluster.cut_off(1, nic=1)
    command = python(f"{PRELUDE}bps.shutdown(); bps.init()\n{COUNT_LANES}")
    workers = start(sandbox, cluster, command, BYTEPS_WORKER_ENGINE_THREAD=1)
    outputs = [worker.expect(0) for worker in workers]
    assert all(f"lanes: {[('eth0', 0)] * 6}" in each and "UCX" not in each for each in outputs)
    assert [each.count("does without the network 10.77.1.0/24") for each in outputs] == [1, 0]
    assert fault in outputs[0]


@pytest.mark.slow
def test_lanes_that_do_not_come_up_are_left_out_with_a_warning(sandbox, cluster):
    """The trial of the paths passes, since its packets are full."""
    cluster.drop(1, "in", "iifname eth1 tcp flags & psh == psh ip length < 1000")
    command = python(PRELUDE + COUNT_LANES)
    for rank, worker in enumerate(start(sandbox, cluster, command, BYTEPS_WORKER_ENGINE_THREAD=1)):
        output = worker.expect(0)
        assert f"lanes: {[('eth0', 0)] * 6}" in output
        assert f"a lane on eth1 does not reach rank {1 - rank}" in output


@pytest.mark.slow
def test_a_first_network_that_carries_nothing_is_named(sandbox):
    require(testnet.obstacle() is None, testnet.obstacle())
    with testnet.EmulatedCluster([(None, None, None)] * 2) as cluster:
        cluster.cut_off(1, nic=2)
        settings = {"DMLC_INTERFACE": "eth1,eth2", "BYTEPS_HEARTBEAT_TIMEOUT": 6}
        errors = [each.expect(1) for each in start(sandbox, cluster, python(PRELUDE), **settings)]
        assert any("its lane 0 to eth2 of rank" in each for each in errors), errors


@pytest.mark.slow
@pytest.mark.parametrize("is_busy", [True, False])
@pytest.mark.parametrize("nic", [0, 1])
def test_a_lane_that_falls_silent_is_named(sandbox, cluster, nic, is_busy):
    body = FOREVER if is_busy else FOREVER.replace("while True:", "while not time.sleep(15):")
    workers = start(sandbox, cluster, python(PRELUDE + body), BYTEPS_HEARTBEAT_TIMEOUT=6)
    workers[0].wait_for_output("training")
    cluster.cut_off(1, nic)
    errors = [worker.expect(1) for worker in workers]
    assert all("PeerLostError" in each for each in errors)
    named = rf"lost rank \d .*: its lane \d+ to eth{nic} of rank \d .* has fallen silent"
    assert any(re.search(named, each) for each in errors)


@pytest.mark.parametrize("threads", [slow(1), 3])
def test_a_lane_that_breaks_is_named(sandbox, cluster, threads):
    body = f"""
    import psutil, socket
    exchange()
    if bps.rank() == 1:
        own = psutil.Process().net_connections()
        lane = next(c for c in own if c.raddr and c.raddr.ip == {cluster.address(0, 1)!r})
        socket.socket(fileno=os.dup(lane.fd)).shutdown(socket.SHUT_RDWR)
    while True: exchange()
    """.replace("\n    ", "\n")
    workers = start(sandbox, cluster, python(PRELUDE + body), BYTEPS_WORKER_ENGINE_THREAD=threads)
    for worker in workers:
        assert re.search(
            r"PeerLostError: .* its lane \d+ to eth1 of rank \d .* broke", worker.expect(1)
        )


@pytest.mark.slow
def test_bench_measures_one_connection_by_itself(sandbox, cluster):
    command = [BPSCTL, "bench", "--sizes", "8MiB", "--warm-up", 1, "--steps", 1]
    workers = start(sandbox, cluster, command, **connection_cap.environment(20))
    output = workers[0].expect(0)
    assert "on 12 lanes" in output
    assert 0 < float(re.search(r"one connection alone carries (\S+) Gbit/s", output)[1]) < 0.03
    assert "limit: " in output


@pytest.mark.parametrize(
    ("thread", "host", "count", "one_connection", "limit"),
    [
        (0.3, 0.2, 6, 600, "the link"),
        (0.3, 0.2, 6, 150, "the link"),
        (0.3, 0.2, 6, 105, "a single connection"),
        (0.3, 0.2, 1, 600, "the link, or a single connection."),
        (0.95, 0.2, 6, 600, "a processor; a thread of rank 3"),
        (0.5, 0.99, 6, 600, "the processors; the cores of rank 3's host"),
    ],
)
def test_bench_names_the_limit(thread, host, count, one_connection, limit):
    load = Load(3, thread, host, thread, {0: 600.0}, [(0, "eth0")] * count)
    named = describe([load], load, one_connection).partition("limit: ")[2]
    assert named == limit or named.startswith((f"{limit};", f"{limit} "))


@pytest.mark.parametrize(
    ("cores", "gigabits", "processes", "threads"),
    [
        (2, 100, 1, 1),
        (64, 1, 1, 1),
        (64, 25, 1, 4),
        (64, 400, 1, 8),
        (64, 0, 1, 4),
        (96, 100, 8, 2),
    ],
)
def test_the_threads_follow_the_cores_and_the_links(cores, gigabits, processes, threads):
    assert lanes.engine_threads(cores, gigabits * 1e9, processes) == threads


def test_many_peers_get_one_connection_each():
    rails = lanes.rails(["eth0"], 4)
    assert [lanes.connections(peers, rails, 25e9) for peers in (1, 3, 8, 79)] == [8, 3, 1, 1]
