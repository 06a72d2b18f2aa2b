"""Local SGD, DiLoCo and asynchronous mode; even_out, step times and the timeline."""

import copy
import json
import time

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import byteps_like
import byteps_like.torch as bps
from support.jobs import running_job
from torch_api.checks import (
    assert_matches,
    assert_same_everywhere,
    loss_of,
    mlp,
    on_pair,
    on_trio,
    sgd,
    train,
    weights_of,
    world,
    wrapped,
)


def nesterov(model):
    return torch.optim.SGD(model.parameters(), 0.7, 0.9, nesterov=True)


def take_step(model, optimizer, step, rank):
    optimizer.zero_grad()
    loss_of(model, step, rank).backward()
    optimizer.step()


def local_sgd_in_one_process(has_outer, steps, period):
    start, models = mlp(0), [mlp(0) for _ in range(bps.size())]
    outer, inners = (
        nesterov(start) if has_outer else sgd(start, lr=1, momentum=0),
        list(map(sgd, models)),
    )
    for step in range(steps):
        for rank, model in enumerate(models):
            take_step(model, inners[rank], step, rank)
        is_unfinished = step == steps - 1 and steps % period
        if is_unfinished or step % period == period - 1:
            for shared, *own in zip(*(each.parameters() for each in [start, *models]), strict=True):
                shared.grad = (shared - sum(own) / len(own)).detach()
            (sgd(start, lr=1, momentum=0) if is_unfinished else outer).step()
            for model in models:
                model.load_state_dict(start.state_dict())
    return start


@pytest.mark.parametrize("has_outer", [False, True], ids=["local SGD", "DiLoCo"])
@on_trio
def test_local_sgd_also_across_a_checkpoint(has_outer):
    def make(seed):
        model = mlp(seed)
        outer = nesterov(model) if has_outer else None
        return model, bps.optimizers.LocalSGDOptimizer(sgd(model), 3, outer)

    model, optimizer = make(bps.rank() if has_outer else 0)
    if has_outer:  # its first step has the gradient of the rank's own weights, so all begin alike
        bps.broadcast_parameters(model.state_dict(), 0)
    for step in range(8):
        if step == 4:
            saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
            model, optimizer = make(9)
            model.load_state_dict(saved[0])
            optimizer.load_state_dict(saved[1])
        take_step(model, optimizer, step, bps.rank())
    optimizer.finish()
    assert_matches(model, local_sgd_in_one_process(has_outer, 8, 3))


@pytest.mark.slow
def test_asynchronous_mode_adds_every_ranks_changes_to_rank_0s_weights(tmp_path):
    def body():
        model = torch.nn.ParameterList([torch.full((3,), 100.0 * (bps.rank() + 1))])
        optimizer = bps.DistributedOptimizer(sgd(model, lr=1, momentum=0), model.named_parameters())
        for _ in range(2 + 3 * bps.rank()):
            optimizer.zero_grad()
            model[0].sum().backward()
            optimizer.step()
        optimizer.finish()
        assert model[0].tolist() == [100 - 2 - 5 - 8] * 3
        with pytest.raises(AssertionError), optimizer.skip_synchronize():
            pass
        with pytest.raises(ValueError, match="compression"):
            bps.DistributedOptimizer(sgd(model), compression=bps.Compression.fp16)

    with running_job("host", tmp_path, {"BYTEPS_ENABLE_ASYNC": 1}) as job:
        job.run(body)


@on_pair
def test_even_out_on_a_forking_loader_and_on_a_reused_tensor():
    loader = DataLoader(torch.ones(8 + 4 * bps.rank(), 6), 2, num_workers=1)
    model = mlp()
    optimizer, evened, steps = wrapped(model), bps.even_out(loader), 0
    for _ in range(2):
        for x in evened:
            optimizer.zero_grad()
            model(x).sum().backward()
            optimizer.step()
            steps += 1
    assert steps == 12
    assert_same_everywhere(weights_of(model))

    def reusing():
        tensor = torch.zeros(())
        for _ in range(4 - bps.rank()):
            yield tensor.add_(1)

    assert [each.item() for each in bps.even_out(reusing, "drop")] == [1, 2, 3]


@pytest.mark.parametrize("is_ddp", [False, True], ids=["wrapped", "DDP"])
@on_pair
def test_step_times_name_the_slow_rank(is_ddp):
    rank, _ = world()
    model = DistributedDataParallel(mlp()) if is_ddp else mlp()
    optimizer, timed = sgd(model) if is_ddp else wrapped(model), bps.time_steps(range(5), 4, 0)
    for step in timed:
        time.sleep(0.2 * rank)
        take_step(model, optimizer, step, rank)
    assert (timed.summary["cause"], timed.summary["slowest_rank"]) == ("straggler", 1)
    assert timed.summary["waiting_for_peers"][0] > timed.summary["own_work"][0]


def test_the_timeline_has_each_gradient(torch_pair, tmp_path):
    def body():
        optimizer = wrapped(model := torch.nn.ModuleDict({"timed": mlp()}))
        bps.start_timeline(tmp_path / "timeline.json")
        byteps_like.barrier()
        train(model["timed"], optimizer, bps.rank(), 2)
        byteps_like.barrier()
        bps.stop_timeline()

    torch_pair.run(body)
    text = json.dumps(json.loads((tmp_path / "timeline.json").read_text()))
    assert all(f"Gradient.timed.{layer}.weight" in text for layer in (0, 2, 4))
