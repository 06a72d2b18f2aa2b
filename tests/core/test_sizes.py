"""Jobs with unusual pieces, tensors, servers and sizes, and with an older UCX."""

from pathlib import Path

import numpy as np
import psutil
import pytest

import byteps_like as bps
from benchmarks import testnet
from support.jobs import NAMESPACES, ONE_HOST, require, running_job, system_ucx
from support.processes import BPSLAUNCH, python
from support.sums import check_random_sums

LAYOUTS = [*ONE_HOST, *NAMESPACES]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2 * len(LAYOUTS)))
def test_random_sums_with_random_pieces_and_windows(seed, tmp_path):
    random = np.random.default_rng(seed)
    # Each layout gets a tiny piece size and a larger one.
    lowest, highest = (6, 11) if seed < len(LAYOUTS) else (11, 22)
    piece_bytes = int(2 ** random.uniform(lowest, highest))
    settings = {
        "BYTEPS_PARTITION_BYTES": piece_bytes,
        "BYTEPS_SCHEDULING_CREDIT": random.integers(1, 10),
    }
    with running_job(LAYOUTS[seed % len(LAYOUTS)], tmp_path, settings) as job:
        assert len(set(job.run(check_random_sums, seed, min(piece_bytes * 100, 1 << 21)))) == 1


@pytest.mark.slow
def test_the_systems_ucx_works_too(tmp_path):
    library = system_ucx()

    def loaded_ucx():
        return {each.path for each in psutil.Process().memory_maps() if "libucp" in each.path}

    with running_job("ucx-mixed", tmp_path, {"BYTEPS_UCX_LIBRARY": library}) as job:
        assert len(set(job.run(check_random_sums, 2, 1 << 20))) == 1
        assert job.run(loaded_ucx)[0] == {str(library.resolve())}


@pytest.mark.slow
def test_the_same_topology_gives_the_same_bits_on_every_run(tmp_path_factory):
    def noisy_mean():
        values = np.random.default_rng(bps.rank()).standard_normal(500_000, np.float32)
        return bps.push_pull(values).tobytes()

    results = set()
    for _ in range(2):
        with running_job("ucx-mixed", tmp_path_factory.mktemp("job")) as job:
            results.update(job.run(noisy_mean))
    assert len(results) == 1


HUGE = """
import numpy as np, byteps_like as bps
bps.init()
values = np.ones(2**29 + 1, np.float32)
values[-1] += bps.rank()
total = bps.push_pull(values, op=bps.Sum)
print("range", total[:-1].min(), total[:-1].max(), "last", total[-1], "of", total.nbytes)
"""


@pytest.mark.alone
@pytest.mark.parametrize("transport", ["shm", "ucx"])
def test_a_tensor_of_over_2_gib(sandbox, transport):
    require(psutil.virtual_memory().available > 12 << 30, "needs 12 GiB of memory")
    output = sandbox.launch("-np", 2, "--transport", transport, *python(HUGE)).expect(0)
    assert output.count(f"range 2.0 2.0 last 3.0 of {2**31 + 4}") == 2


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["servers", "ucx-mixed", "cluster"])
def test_a_server_with_several_threads(layout, tmp_path):
    with running_job(layout, tmp_path, {"BYTEPS_SERVER_ENGINE_THREAD": 3}) as job:
        assert len(set(job.run(check_random_sums, 3, 1 << 20))) == 1
        server = next(
            each for each in job.sandbox.alive() if each.environ().get("DMLC_ROLE") == "server"
        )
        names = [each.read_text() for each in Path(f"/proc/{server.pid}/task").glob("*/comm")]
        assert names.count("bps-engine\n") == 3


@pytest.mark.slow
def test_a_spare_machine_on_a_slow_link_gets_a_small_share(sandbox):
    require(testnet.obstacle() is None, testnet.obstacle())
    script = "import numpy as np, byteps_like as bps; bps.init()\n"
    script += "assert (bps.push_pull(np.ones(1 << 21), op=bps.Sum) == 2).all()"
    with testnet.EmulatedCluster([None] * 4) as cluster:
        job = sandbox.cluster_settings(2, 2, DMLC_PS_ROOT_URI=cluster.address(0))
        for host, role, speed in (
            (0, "scheduler", ""),
            (0, "worker", "100G"),
            (1, "worker", ""),
            (2, "server", "100G"),
            (3, "server", "10G"),
        ):
            own = {"DMLC_ROLE": role, "DMLC_WORKER_ID": host, "BYTEPS_LINK_SPEED": speed}
            sandbox.start(cluster.on(host, [BPSLAUNCH, *python(script)]), job | own)
        for process in sandbox.processes:
            process.expect(0)
        assert 0.05 < cluster.bytes_sent(3) / cluster.bytes_sent(2) <= 0.1


@pytest.mark.alone
def test_64_workers_and_16_servers(sandbox):
    script = "import numpy as np, byteps_like as bps; bps.init()\n"
    script += "print(set(bps.push_pull(np.full(300_000, bps.rank()), op=bps.Sum).tolist()))"
    output = sandbox.launch("-np", 64, "--servers", 16, *python(script)).expect(0)
    assert output.count("{2016}") == 64


@pytest.mark.slow
def test_a_large_tensor_on_a_host_with_only_loopback_and_a_small_dev_shm(sandbox):
    require(testnet.obstacle() is None, testnet.obstacle())
    script = "import numpy as np, byteps_like as b; b.init()\n"
    script += "total = b.push_pull(np.ones(1 << 26, np.float32), op=b.Sum)\n"
    script += "print(total.min(), total.max())"
    container = 'mount -t tmpfs -o size=64m shm /dev/shm && ip link set lo up && exec "$@"'
    enter = ["unshare", "--net", "--mount", "sh", "-c", container, "sh"]
    job = sandbox.start([*enter, BPSLAUNCH, "-np", 2, "--servers", 1, *python(script)])
    assert job.expect(0).count("2.0 2.0") == 2
