"""PyTorch's own parallel training on the backend "byteps"."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

import byteps_like as bps
from torch_api.checks import (
    alone,
    assert_matches,
    assert_same_everywhere,
    either_path,
    loss_of,
    mlp,
    on_cluster,
    on_pair,
    on_trio,
    sgd,
    staging,
    train,
    weights_of,
    world,
)

SMALL_BUCKETS = {"bucket_cap_mb": 1e-4}
needs_fsdp2 = pytest.mark.skipif(torch.__version__ < "2.7", reason="its FSDP2 needs a GPU")


@either_path
@pytest.mark.parametrize(
    "options",
    [
        {},
        SMALL_BUCKETS,
        {"gradient_as_bucket_view": True},
        {"find_unused_parameters": True},
        {"static_graph": True},
    ],
    ids=lambda options: next(iter(options), "plain"),
)
@on_trio
def test_ddp_matches_one_process(staged, options):
    rank, _ = world()
    with staging(staged):
        model = DistributedDataParallel(mlp(), **options)
        train(model, sgd(model), rank)
    assert_matches(model, alone())


def on_both_backends(run):
    """Two ranks add in either order to the same bits, so the backends must agree exactly."""
    world()
    ours, gloos = (run(group) for group in (None, dist.new_group(backend="gloo")))
    assert torch.equal(weights_of(ours), weights_of(gloos))
    assert_same_everywhere(weights_of(ours))


@on_pair
def test_no_sync_and_buffers_are_as_on_gloo():
    def run(group):
        model = nn.Sequential(mlp(), nn.BatchNorm1d(2))
        model = DistributedDataParallel(model, process_group=group)
        optimizer = sgd(model)
        for step in range(6):
            with contextlib.nullcontext() if step % 2 else model.no_sync():
                loss_of(model, step, bps.rank()).backward()
            if step % 2:
                optimizer.step()
                optimizer.zero_grad()
        return model

    on_both_backends(run)


@pytest.mark.parametrize("by_initial_size", [True, False])
@on_pair
def test_join_is_as_on_gloo(by_initial_size):
    def run(group):
        model = nn.Sequential(mlp(), nn.BatchNorm1d(2))
        model = DistributedDataParallel(model, process_group=group, **SMALL_BUCKETS)
        with model.join(divide_by_initial_world_size=by_initial_size):
            return train(model, sgd(model), bps.rank(), steps=2 + 3 * bps.rank())

    on_both_backends(run)


@on_pair
def test_sparse_gradients_are_as_on_gloo():
    def run(group):
        torch.manual_seed(bps.rank())
        model = DistributedDataParallel(nn.Embedding(9, 3, sparse=True), process_group=group)
        optimizer = sgd(model, momentum=0)
        for step in range(3):
            optimizer.zero_grad()
            model(torch.tensor([step, 3 + bps.rank()])).pow(2).sum().backward()
            optimizer.step()
        return model

    on_both_backends(run)


@pytest.mark.parametrize("hook", ["fp16_compress_hook", "allreduce_hook", "powerSGD_hook"])
@on_pair
def test_hooks_are_as_on_gloo(hook):
    def run(group):
        # On Gloo, PowerSGD's order of collectives is certain only with one bucket.
        is_power = hook == "powerSGD_hook"
        model = DistributedDataParallel(
            mlp(), process_group=group, **({} if is_power else SMALL_BUCKETS)
        )
        state = powerSGD_hook.PowerSGDState(group, start_powerSGD_iter=2) if is_power else group
        model.register_comm_hook(state, getattr(powerSGD_hook if is_power else default_hooks, hook))
        return train(model, sgd(model), bps.rank(), steps=5)

    on_both_backends(run)


@on_trio
def test_powersgd_with_several_buckets_keeps_the_ranks_equal():
    rank, _ = world()
    torch.manual_seed(rank)
    layers = [nn.Linear(6, 16), *(nn.Linear(16, 16) for _ in range(5)), nn.Linear(16, 2)]
    model = DistributedDataParallel(nn.Sequential(*layers), bucket_cap_mb=1e-3)
    model.register_comm_hook(
        powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2), powerSGD_hook.powerSGD_hook
    )
    train(model, sgd(model), rank, steps=12)
    assert weights_of(model).isfinite().all()
    assert_same_everywhere(weights_of(model))


@on_pair
def test_a_mismatch_in_backward_is_an_exception():
    rank, _ = world()
    model = DistributedDataParallel(mlp(), process_group=(group := dist.new_group()))
    with pytest.raises(RuntimeError, match="Mismatched calls"):
        loss_of(model, 0, rank).backward() if rank else dist.all_reduce(torch.ones(1), group=group)


@on_trio
def test_zero_redundancy_optimizer():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    rank, _ = world()
    model = DistributedDataParallel(mlp())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1, momentum=0.9)
    assert_matches(train(model, optimizer, rank), alone())
    optimizer.consolidate_state_dict()
    assert rank or len(optimizer.state_dict()["state"]) == 6


def sharded(mesh, seed=0):
    from torch.distributed.fsdp import fully_shard

    model = mlp(seed)
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    return model


def assert_shards_match(model, oracle):
    whole = torch.cat([each.full_tensor().flatten() for each in model.parameters()])
    torch.testing.assert_close(whole, weights_of(oracle), atol=1e-5, rtol=0)


@needs_fsdp2
@pytest.mark.slow
@either_path
@on_trio
def test_fsdp2(staged):
    rank, size = world()
    with staging(staged):
        model = sharded(dist.init_device_mesh("cpu", (size,)))
        assert_shards_match(train(model, sgd(model), rank), alone())


@needs_fsdp2
@on_cluster
def test_fsdp2_on_a_mesh_of_two_by_two():
    rank, _ = world()
    model = sharded(dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("copies", "shards")))
    assert_shards_match(train(model, sgd(model), rank), alone())


@needs_fsdp2
@pytest.mark.slow
def test_distributed_checkpoints(torch_trio, tmp_path):
    def body():
        import torch.distributed.checkpoint as checkpoint

        rank, size = world()
        mesh = dist.init_device_mesh("cpu", (size,))
        model, fresh = sharded(mesh), sharded(mesh, seed=1)
        checkpoint.save(model.state_dict(), checkpoint_id=tmp_path / "first")
        train(model, sgd(model), rank)
        checkpoint.async_save(model.state_dict(), checkpoint_id=tmp_path / "last").result()
        checkpoint.load(state := fresh.state_dict(), checkpoint_id=tmp_path / "last")
        fresh.load_state_dict(state)
        assert_shards_match(fresh, alone())

    torch_trio.run(body)


@pytest.mark.slow
@on_pair
def test_compiled_ddp_and_functional_collectives():
    from torch.distributed import _functional_collectives as functional

    rank, size = world()
    model = DistributedDataParallel(mlp())
    try:
        train(torch.compile(model, backend="aot_eager"), sgd(model), rank)
        total = torch.compile(
            lambda x: functional.all_reduce(x + 1, "sum", dist.group.WORLD) * 2,
            backend="aot_eager",
            fullgraph=True,
        )
        assert total(torch.zeros(2)).tolist() == [2 * size] * 2
    finally:
        torch.compiler.reset()
    assert_matches(model, alone())
