"""The broadcasts of state, BytePS's module wrapper, batch normalization, and half precision."""

import contextlib
import copy

import pytest
import torch
from torch import nn

import byteps_like
import byteps_like.horovod.torch as hvd
import byteps_like.torch as bps
from byteps_like.misc import imagenet18
from byteps_like.torch.parallel import DistributedDataParallel
from torch_api.checks import (
    STOCK,
    alone,
    assert_matches,
    assert_same_everywhere,
    either_dialect,
    either_path,
    loss_of,
    mlp,
    on_pair,
    on_trio,
    sgd,
    staging,
    stock,
    train,
    weights_of,
)


@either_path
@either_dialect
@on_trio
def test_broadcast_parameters_takes_every_form(staged, api):
    forms = nn.Module.state_dict, nn.Module.parameters, nn.Module.named_parameters
    with staging(staged):
        for form in forms:
            api.broadcast_parameters(form(model := mlp()), 2)
            assert_matches(model, mlp(2), 0)
        zeros = torch.zeros(2, 3, 4, 5).to(memory_format=torch.channels_last)
        api.broadcast_parameters([negative := -zeros if bps.rank() == 0 else zeros + 1], 0)
    assert negative.signbit().all()
    with pytest.raises(ValueError, match="state_dict"):
        api.broadcast_parameters(model, 0)


@on_pair
def test_models_that_differ_are_a_mismatch():
    for model, words in (
        (mlp()[: 3 + 2 * bps.rank()], "a list of 4"),
        (nn.Linear(2, 2 + bps.rank()), "bias"),
    ):
        with pytest.raises(byteps_like.MismatchError, match=words):
            bps.broadcast_parameters(model.state_dict(), 0)
    with pytest.raises(
        byteps_like.UsageError if bps.rank() else byteps_like.MismatchError,
        match="other parameters",
    ):
        bps.broadcast_optimizer_state(sgd(model), 0)


@pytest.mark.parametrize("name", STOCK)
@on_pair
def test_only_the_root_needs_any_state(name):
    def trained():
        train(model := mlp(0), optimizer := stock(name, model), steps=2)
        return optimizer

    optimizer = trained() if bps.rank() else stock(name, mlp())
    optimizer.param_groups[0]["lr"] = 0.01 * bps.rank()
    hvd.broadcast_optimizer_state(optimizer, 1)
    ours, expected = optimizer.state_dict(), trained().state_dict()
    torch.testing.assert_close(ours["state"], expected["state"], rtol=0, atol=0)
    assert ours["param_groups"] == expected["param_groups"]


@either_dialect
@on_pair
def test_broadcasting_no_state_moves_nothing_but_sends_the_options(api):
    model = mlp(0)
    optimizer = torch.optim.AdamW(model.parameters(), 0.1 + bps.rank(), weight_decay=0.5)
    optimizer = api.DistributedOptimizer(optimizer, model.named_parameters())
    api.broadcast_optimizer_state(optimizer, 0)
    assert not model[0].weight.grad.any()
    optimizer.step()
    assert (optimizer.param_groups[0]["lr"], dict(optimizer.state)) == (0.1, {})
    assert_matches(model, mlp(0), 0)
    with pytest.raises(ValueError, match="LBFGS"):
        api.broadcast_optimizer_state(torch.optim.LBFGS(model.parameters()), 0)


@either_path
@on_trio
def test_bytepss_ddp_with_two_models_and_no_sync(staged):
    def run(wrap, rank):
        first, second = wrap(0), wrap(1)
        optimizer = sgd(both := nn.ModuleList([first, second]))
        for step in range(4):
            is_local = rank is not None and step % 2 == 0
            with first.no_sync() if is_local else contextlib.nullcontext():
                (loss_of(first, step, rank) + loss_of(second, step, rank)).backward()
            if step % 2:
                optimizer.step()
                optimizer.zero_grad()
        return both

    with staging(staged):
        models = run(lambda n: DistributedDataParallel(mlp(n + 2 * bps.rank())), bps.rank())
    assert_matches(models, run(mlp, None))


@on_pair
def test_bytepss_ddp_shares_buffers_only_in_training():
    module = nn.Sequential(mlp(), nn.BatchNorm1d(2))
    module.register_parameter("mixed", nn.Parameter(torch.ones(1, dtype=torch.float64)))
    model = DistributedDataParallel(module, [0], compression=bps.Compression.fp16)
    for step in range(2):
        module[1].register_forward_pre_hook(
            lambda layer, _: assert_same_everywhere(layer.running_mean)
        )
        (loss_of(model, step, bps.rank()) * module.mixed).backward()
        model.synchronize()
    module[1]._forward_pre_hooks.clear()
    assert (module.mixed.grad.dtype, module[1].weight.grad.dtype) == (torch.float64, torch.float32)
    assert_same_everywhere(module.mixed.grad)
    if bps.rank() == 0:
        loss_of(copy.deepcopy(model).eval(), 0)
    with pytest.raises(AssertionError, match="one device"):
        DistributedDataParallel(module, [0, 1])


@either_path
@pytest.mark.parametrize(
    "options", [{}, {"momentum": None}, {"affine": False, "track_running_stats": False}], ids=str
)
@on_trio
def test_sync_batch_norm_with_uneven_batches(staged, options):
    def run(layer, rows):
        gradients = []
        for step in range(2):
            random = torch.Generator().manual_seed(step)
            x, upstream = (torch.randn(5, 3, 4, generator=random)[rows] for _ in range(2))
            y = layer(x := (x * 3 + 100).requires_grad_())
            y.backward(upstream)
            gradients += [y.detach(), x.grad]
        return gradients

    rows = [slice(0, 0), slice(0, 1), slice(1, 5)][bps.rank()]
    ours, oracle = hvd.SyncBatchNorm(3, **options), nn.BatchNorm1d(3, **options)
    with staging(staged):
        results = run(ours, rows)
    expected = [each[rows] for each in run(oracle, slice(5))]
    torch.testing.assert_close(results, expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(ours.state_dict(), oracle.state_dict())
    for own, whole in zip(ours.parameters(), oracle.parameters(), strict=True):
        torch.testing.assert_close(
            hvd.allreduce(own.grad, op=hvd.Sum), whole.grad, atol=1e-4, rtol=0
        )
    if bps.rank() == 0 and ours.track_running_stats:
        torch.testing.assert_close(ours.eval()(torch.ones(1, 3)), oracle.eval()(torch.ones(1, 3)))
    with pytest.raises(ValueError, match="2D"):
        ours(torch.ones(3))


@on_pair
def test_half_precision_with_float32_copies():
    model = mlp().half()
    imagenet18.broadcast_parameters(model.state_dict(), 0)
    halves = list(model.parameters())
    copies = [each.detach().float().requires_grad_() for each in halves]
    optimizer = imagenet18.DistributedOptimizer(
        torch.optim.SGD(copies, 0.1, 0.9),
        model.named_parameters(),
        half=True,
        model=model,
        fp16_params=halves,
        fp32_params=copies,
        loss_scale=64,
    )
    for step in range(4):
        optimizer.zero_grad()
        (loss_of(lambda x: model(x.half()).float(), step, bps.rank()) * 64).backward()
        optimizer.step(wait_for_finish=False)
    torch.testing.assert_close(weights_of(model).float(), weights_of(alone()), atol=2e-3, rtol=0)
    assert_same_everywhere(weights_of(model))
