"""A real Ray cluster of three nodes, all in one network namespace that leads nowhere."""

import textwrap

import pytest

from support.hosts import named_cluster
from support.processes import python

pytestmark = pytest.mark.timeout(600)

WITH_CLUSTER = """
import numpy as np, pytest, ray, byteps_like as bps
from ray.cluster_utils import Cluster
cluster = Cluster()
for _ in range(3):
    cluster.add_node(num_cpus=2, node_ip_address={address!r},
                     include_dashboard=False, object_store_memory=10**8)
ray.init(cluster.address, _node_ip_address={address!r})
try:
{body}
finally:
    ray.shutdown(); cluster.shutdown()
"""


def run_on_ray(sandbox, body):
    settings = {"RAY_USAGE_STATS_ENABLED": 0, "HOME": sandbox.folder}
    with named_cluster(sandbox.folder, 1) as cluster:
        script = WITH_CLUSTER.format(body=textwrap.indent(body, "    "), address=cluster.address(0))
        command = cluster.on(0, python(script))
        output = sandbox.start(command, settings).expect(0, 500)
        sandbox.assert_nothing_left(30)
    return output


EXECUTOR = """
bps.alias("horovod")
from horovod.ray import RayExecutor
from byteps_like.tables import Table

def work(factor, fails=None):
    bps.init()
    if bps.rank() == fails: raise KeyError("its own")
    total = bps.push_pull(np.full(1 << 20, factor * bps.rank()), op=bps.Sum)
    servers = bps._core.job.current().member.roster.labels[bps.size():]
    node = ray.get_runtime_context().get_node_id()
    return (bps.rank(), bps.size(), int(total.max()), len(set(servers))), node

settings = RayExecutor.create_settings(timeout_s=60, placement_group_timeout_s=60)
executor = RayExecutor(settings, num_hosts=2, num_workers_per_host=2, num_servers=1)
executor.start(dict, executable_kwargs={"a": 5}, extra_env_vars={"BYTEPS_TRANSPORT": "ucx"})
results, nodes = zip(*executor.run(work, [10]))
assert list(results) == [(rank, 4, 60, 1) for rank in range(4)], results
assert nodes[0] == nodes[1] != nodes[2] == nodes[3]
assert ray.get(executor._servers[0].describe.remote())[0] not in nodes
with pytest.raises(KeyError, match="its own"): executor.run(work, [1], {"fails": 2})
assert ray.get(executor.run_remote(work, [1]))[3][0] == (3, 4, 6, 1)
first, second = (executor.run_remote(work, [1], {"fails": 1}), executor.run_remote(work, [100]))
assert [each[0][2] for each in ray.get(second)] == [600] * 4
with pytest.raises(bps.PeerLostError): ray.get(first[0])

def crash_the_job():
    bps.init()
    if bps.rank() == 2: bps._core.job.worker().abort("on purpose")
    bps.barrier()

with pytest.raises(bps.JobError): executor.run(crash_the_job)  # its server exits
assert executor.run(work, [1])[0][0] == (0, 4, 6, 1)
assert executor.execute(lambda own: bps.push_pull(own["a"], op=bps.Sum)) == [20] * 4
assert executor.execute_single(lambda _: bps.rank()) == 0
ray.kill(executor._servers[0])
with pytest.raises(KeyError): executor.execute(lambda own: own["b"])
with pytest.raises(bps.JobError, match="call shutdown.. and start"): executor.run(work, [1])
executor.shutdown()

executor = RayExecutor(settings, num_workers=2, cpus_per_worker=2)  # the resources are free again
executor.start()
assert [each[0] for each in executor.run(work, [1])] == [(0, 2, 1, 0), (1, 2, 1, 0)]
executor.shutdown()
with pytest.raises(bps.DeadlineError, match="no room for 7 x"):
    RayExecutor(RayExecutor.create_settings(placement_group_timeout_s=2), num_workers=7).start()
with pytest.raises(bps.UsageError, match="only jobs of a fixed size"):
    RayExecutor(settings, min_workers=1)
"""


def test_the_executor_places_workers_and_servers_and_outlives_a_failed_call(sandbox):
    assert "to run it alone" not in run_on_ray(sandbox, EXECUTOR)


TRAINER = """
import os, ray.train.torch, torch

def loop():
    rank = ray.train.get_context().get_world_rank()
    torch.manual_seed(rank)
    model = ray.train.torch.prepare_model(torch.nn.Linear(1, 1, bias=False))
    before = model.module.weight.item()
    model(torch.tensor([1.0 + 2 * rank])).backward()
    torch.optim.SGD(model.parameters(), 1).step()
    assert torch.distributed.get_backend() == "byteps"
    assert (bps.rank(), bps.size()) == (rank, 2)
    assert model.module.weight.item() == pytest.approx(before - 2)
    open(f"{folder}/trained-{rank}", "w").close()

folder = os.getcwd()
ray.train.torch.TorchTrainer(
    loop,
    torch_config=ray.train.torch.TorchConfig(backend="byteps"),
    scaling_config=ray.train.ScalingConfig(num_workers=2, placement_strategy="STRICT_SPREAD"),
    run_config=ray.train.RunConfig(storage_path=folder),
).fit()
"""


def test_ray_trains_torch_trainer_runs_on_the_backend(sandbox):
    run_on_ray(sandbox, TRAINER)
    assert len(list(sandbox.folder.glob("trained-*"))) == 2
