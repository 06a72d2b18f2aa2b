"""The backend under each way of starting ranks, and when one of them fails."""

import sys
from pathlib import Path

import pytest

from support.processes import python

TORCHRUN = Path(sys.executable).with_name("torchrun")
START = """
import os, sys, time, datetime, torch, torch.distributed as dist
assert "byteps_like" not in sys.modules
"""
SUM = """
dist.all_reduce(x := torch.ones(100_000))
dist.all_reduce(x, group=dist.new_group(backend="gloo"))
print(f"rank {dist.get_rank()} has {x[-1]:.0f}, as {os.environ.get('LOCAL_RANK')}\\n", end="")
"""
PLAIN = f"{START}dist.init_process_group('byteps')\n{SUM}dist.destroy_process_group()"


def assert_summed(output):
    assert all(f"rank {rank} has 4, as {rank}" in output for rank in (0, 1)), output


def test_importing_torch_loads_nothing_and_leaves_other_backends_alone(sandbox):
    program = f"""{START}
assert "byteps" in dist.Backend.backend_list
try:
    dist.init_process_group("gloo")
except ValueError as error:
    print(error)
dist.init_process_group("cpu:gloo", store=dist.HashStore(), rank=0, world_size=1)
torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))(torch.ones(1)).backward()
dist.barrier()
assert "byteps_like" not in sys.modules

import _byteps_like_torch
dist.Backend.backend_list = None
_byteps_like_torch.register()
"""
    output = sandbox.start(python(program)).expect(0)
    assert "RANK expected, but not set" in output
    assert "may lack the backend 'byteps'" in output


def test_bpslaunch_gives_gloo_its_variables_and_byteps_can_follow(sandbox):
    gloo = "dist.init_process_group('gloo')\ndist.barrier()\ndist.destroy_process_group()\n"
    assert_summed(sandbox.launch("-np", 2, *python(PLAIN.replace(START, START + gloo))).expect(0))
    sandbox.assert_nothing_left()


@pytest.mark.slow
@pytest.mark.parametrize("servers", [0, 1])
def test_torchrun(sandbox, servers):
    (sandbox.folder / "train.py").write_text(PLAIN)
    settings = {}
    if servers:
        settings = sandbox.cluster_settings(
            0, servers, BYTEPS_SIZE=2, BYTEPS_SECRET="a long secret"
        )
        del settings["DMLC_NUM_WORKER"]
        server = sandbox.role(settings, "server")
    place = "--master-addr", "127.0.0.1", "--master-port", sandbox.free_port()
    assert_summed(
        sandbox.start([TORCHRUN, *place, "--nproc-per-node", 2, "train.py"], settings).expect(0)
    )
    if servers:
        server.expect(0)
    sandbox.assert_nothing_left()


@pytest.mark.slow
def test_a_launcher_that_sets_none_of_pytorchs_variables(sandbox):
    """As mpirun starts ranks on one host. `make test-cluster` runs the real ones."""
    shared = {
        "OMPI_COMM_WORLD_SIZE": 2,
        "OMPI_COMM_WORLD_LOCAL_SIZE": 2,
        "PMIX_NAMESPACE": sandbox.folder,
    }
    ranks = [sandbox.start(python(PLAIN), shared | {"OMPI_COMM_WORLD_RANK": r}) for r in (0, 1)]
    assert_summed("".join(each.expect(0) for each in ranks))
    sandbox.assert_nothing_left()


@pytest.mark.slow
def test_ranks_that_only_pytorch_knows_of_can_start_twice(sandbox):
    (sandbox.folder / "train.py").write_text("""
import os, torch, torch.distributed as dist

def main(rank):
    for turn in range(2):
        dist.init_process_group("byteps", f"file://{os.getcwd()}/{turn}", rank=rank, world_size=2)
        dist.all_reduce(x := torch.ones(1))
        dist.destroy_process_group()
        print(f"turn {turn} has {x.item()}\\n", end="")

if __name__ == "__main__":
    torch.multiprocessing.spawn(main, nprocs=2)
""")
    output = sandbox.start([sys.executable, "train.py"]).expect(0)
    assert [output.count(f"turn {turn} has 2.0") for turn in (0, 1)] == [2, 2], output
    sandbox.assert_nothing_left()


def failing(sandbox, body, timeout=1800):
    """Returns rank 0's error. No launcher is there to end that rank for it."""
    program = f"""{START}
dist.init_process_group("byteps")
group, rank = dist.new_group(timeout=datetime.timedelta(seconds={timeout})), dist.get_rank()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1), process_group=group)
loss = model(torch.ones(1))
{body}
"""
    shared = {"BYTEPS_LOCAL_SIZE": 2, "DMLC_PS_ROOT_PORT": sandbox.free_port()}
    first, _ = (sandbox.start(python(program), shared | {"BYTEPS_LOCAL_RANK": r}) for r in (0, 1))
    return first.expect(1)


@pytest.mark.slow
@pytest.mark.parametrize("call", ["loss.backward()", "dist.recv(torch.ones(1))"])
def test_a_dead_rank_is_named(sandbox, call):
    error = failing(sandbox, f"os.kill(os.getpid(), 9) if rank else {call}")
    assert "PeerLostError" in error
    assert "rank 1 (pid" in error


@pytest.mark.slow
def test_a_groups_timeout_names_the_late_rank(sandbox):
    error = failing(sandbox, "time.sleep(100) if rank else loss.backward()", timeout=8)
    assert "waited 8 s for rank 1 (pid" in error
    assert "the process group's timeout" in error


@pytest.mark.slow
def test_a_deadlock_is_named(sandbox):
    error = failing(sandbox, "dist.recv(torch.ones(1), 0) if rank else loss.backward()")
    assert "found a deadlock" in error
    assert "recv()" in error


@pytest.mark.slow
def test_a_rank_may_exit_with_updates_owed_while_another_still_needs_them(sandbox):
    program = """
import time
from torch_api.checks import alone, mlp, sgd, train, weights_of
import byteps_like.torch.cross_barrier as bps
bps.init()
model = mlp(0)
train(model, bps.CrossBarrier(model, sgd(model)), bps.rank(), 5)
if bps.rank() == 0:
    time.sleep(1)
    print("matches:", weights_of(model).allclose(weights_of(alone(steps=5)), atol=1e-5))
"""
    assert "matches: True" in sandbox.launch("-np", 2, *python(program)).expect(0)
    sandbox.assert_nothing_left()
