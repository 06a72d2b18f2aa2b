"""overlap_forward and CrossBarrier give the bits of ordinary training."""

import concurrent.futures
import copy
import io
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import byteps_like.torch as bps
from byteps_like.torch import cross_barrier
from torch_api.checks import (
    STOCK,
    alone,
    assert_matches,
    either_path,
    logged,
    loss_of,
    mlp,
    on_pair,
    on_trio,
    sgd,
    staging,
    stock,
    train,
    weights_of,
    wrapped,
)

STEPS = 6


def is_owed(model):
    return [type(each) is not nn.Parameter for each in model.parameters()]


def same_bits(run, make_model=mlp, make_optimizer=sgd, notice=None, overlap=True, **options):
    """Runs `run(model, optimizer)` with and without overlap. It may return tensors to compare."""
    outcomes = []
    for overlaps in (False, overlap):
        model = make_model()
        optimizer = wrapped(model, make_optimizer(model), overlap_forward=overlaps, **options)
        with logged() as lines:
            seen = run(model, optimizer)
        outcomes.append([weights_of(model), seen if isinstance(seen, list) else []])
        outcomes[-1].append(optimizer.state_dict()["state"])
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)
    assert [notice in each for each in lines] == [True] * (bool(notice) and bps.rank() == 0)


def crossing(model, optimizer, **options):
    train(model, optimizer, bps.rank(), STEPS, **options)


@pytest.mark.parametrize("name", [*STOCK, "fused"])
@on_trio
def test_every_stock_optimizer_with_a_scheduler(name):
    def make(model):
        return stock("AdamW", model, fused=True) if name == "fused" else stock(name, model)

    def run(model, optimizer):
        scheduler, steps = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8), []
        optimizer.register_step_post_hook(lambda *_: steps.append(1))
        for step in range(STEPS):
            optimizer.zero_grad()
            loss_of(model, step, bps.rank()).backward()
            optimizer.step()
            scheduler.step()
        assert len(steps) == STEPS

    same_bits(run, make_optimizer=make)


@either_path
@pytest.mark.parametrize(
    "options",
    [{}, {"compression": bps.Compression.fp16}, {"op": bps.Sum}],
    ids=["plain", "fp16", "sum"],
)
@on_trio
def test_updates_stay_owed_until_the_weights_are_used(staged, options):
    def run(model, optimizer):
        crossing(model, optimizer)
        if optimizer._method._overlap is not None:
            model.zero_grad()
            assert [each.shape for each in model.parameters()]
            assert all(is_owed(model))
            model[0](torch.ones(6))
            assert not any(is_owed(model[0]))

    with staging(staged):
        same_bits(run, **options)


class Attention(nn.Module):
    """It uses weights outside their modules' forward, twice, in a list, and under a checkpoint."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(bps.rank())
        self.attention, self.rnn = nn.MultiheadAttention(6, 2), nn.GRU(6, 6)
        self.tied, self.unused = nn.Linear(6, 6), nn.Linear(1, 1)
        self.own = nn.Parameter(torch.randn(6, 2))

    def forward(self, x):
        x = self.tied(self.rnn(self.attention(x, x, x)[0])[0])
        return checkpoint(self.tied, x, use_reentrant=True) @ self.own


@on_pair
def test_weights_that_are_used_in_unusual_ways():
    same_bits(crossing, Attention, lambda model: stock("AdamW", model))


@pytest.mark.parametrize("clearing", ["module", "zeros", "by hand", "late", "never"])
@on_pair
def test_every_way_of_clearing(clearing):
    def run(model, optimizer):
        for step in range(STEPS):
            loss = loss_of(model, step, bps.rank())
            if clearing == "late":
                optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if clearing in ("module", "zeros"):
                model.zero_grad(set_to_none=clearing == "module")
            for parameter in model.parameters() if clearing == "by hand" else ():
                parameter.grad = None
        return [each.grad for each in model.parameters()]

    same_bits(run)


@on_pair
def test_direct_readers_see_the_updated_weights():
    def saved(model):
        torch.save(model, file := io.BytesIO())
        return weights_of(torch.load(io.BytesIO(file.getvalue()), weights_only=False))

    def in_threads(model):
        with concurrent.futures.ThreadPoolExecutor(3) as threads:
            return torch.stack(list(threads.map(model, torch.ones(3, 6)))).detach()

    def under_inference(model):
        with torch.inference_mode(), torch.autocast("cpu"):
            return model(torch.ones(6)).float()

    def run(model, optimizer):
        readers = [
            lambda: model.state_dict()["2.weight"].clone(),
            lambda: weights_of(copy.deepcopy(model)),
            lambda: saved(model),
            lambda: model[4].bias.data.clone(),
            lambda: model[4].weight.grad.clone(),
            lambda: optimizer.state[next(model.parameters())]["momentum_buffer"].clone(),
            lambda: under_inference(model),
            lambda: torch.func.jacrev(model)(torch.ones(6)).detach(),
            lambda: torch.jit.trace(model, torch.ones(6), check_trace=False)(
                torch.ones(6)
            ).detach(),
            *[lambda: in_threads(model)] * 4,
        ]
        return [crossing(model, optimizer) or read() for read in readers]

    same_bits(run)


@on_pair
def test_accumulation():
    def run(model, optimizer):
        for step in range(3 * STEPS):
            loss_of(model, step, bps.rank()).backward()
            if step % 3 == 2:
                optimizer.step()
                optimizer.zero_grad()

    same_bits(run, backward_passes_per_step=3)


class Normalized(torch.optim.SGD):
    def step(self, closure=None):
        parameters = [each for group in self.param_groups for each in group["params"]]
        nn.utils.clip_grad_norm_(parameters, 0.1)
        return super().step(closure)


class Own(torch.optim.Optimizer):
    def __init__(self, model):
        super().__init__(model.parameters(), {})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter -= parameter.grad


def scaling(model, optimizer):
    scaler = torch.amp.GradScaler("cpu")
    for step in range(STEPS):
        optimizer.zero_grad()
        overflow = torch.inf if (step, bps.rank()) == (3, 1) else 1
        scaler.scale(loss_of(model, step, bps.rank()) * overflow).backward()
        scaler.step(optimizer)
        scaler.update()


def with_closures(model, optimizer):
    for step in range(STEPS):
        optimizer.zero_grad()
        optimizer.step(lambda step=step: loss_of(model, step, bps.rank()).backward())


def with_an_alias(model, optimizer):
    alias, seen = model[2].weight.detach(), []
    for _ in range(STEPS):
        train(model, optimizer, bps.rank(), 1)
        seen.append(alias.clone())
    return seen


def with_kept_state(model, optimizer):
    crossing(model, optimizer)
    kept = optimizer.state_dict()
    crossing(model, optimizer)
    return [kept["state"][0]["momentum_buffer"].clone()]


def scripted():
    model = mlp()
    with warnings.catch_warnings(action="ignore"):
        model[2] = torch.jit.script(model[2])
    return model


@on_pair
def test_what_needs_the_barrier_gets_it_with_one_notice():
    def clipping(model, optimizer):
        crossing(
            model, optimizer, before_step=lambda m: nn.utils.clip_grad_norm_(m.parameters(), 0.1)
        )

    same_bits(clipping, notice="clipping")
    same_bits(scaling, notice="loss scaling")
    same_bits(with_closures, notice="closure")
    same_bits(with_an_alias, notice="holds on to")
    same_bits(with_kept_state, notice="holds on to")
    same_bits(crossing, make_optimizer=lambda m: Normalized(m.parameters()), notice="Normalized")
    same_bits(crossing, make_optimizer=Own, overlap="trusted")
    same_bits(crossing, scripted, notice="TorchScript")


@on_pair
def test_gradients_from_an_earlier_pass_by_hand_or_for_a_hook_are_all_applied():
    def stepping(*actions):
        def run(model, optimizer):
            for _ in range(STEPS):
                optimizer.zero_grad()
                for action in actions:
                    action(model)
                optimizer.step()

        return run

    def backward(layer):
        return lambda model: (model[layer].bias.sum() * (1 + bps.rank())).backward()

    def by_hand(model):
        model[2].bias.grad = torch.full((8,), 1.0 + bps.rank())

    def with_a_hook(model, optimizer):
        optimizer.register_step_pre_hook(
            lambda *_: nn.utils.clip_grad_value_(model.parameters(), 0.01)
        )
        crossing(model, optimizer)

    same_bits(stepping(backward(0), backward(2)), notice="second backward pass")
    same_bits(stepping(backward(0), by_hand), notice="does not come from")
    same_bits(with_a_hook, notice="clipping")


@on_pair
def test_two_optimizers_that_share_some_parameters():
    def run(wrap, rank):
        model = mlp(0)
        optimizers = [wrap(sgd(part)) for part in (model[:3], model[2:])]
        for step in range(STEPS):
            for each in optimizers:
                each.zero_grad()
            loss_of(model, step, rank).backward()
            for each in optimizers[:: -1 if step % 2 else 1]:
                each.step()
        return model

    model = run(lambda plain: bps.DistributedOptimizer(plain, overlap_forward=True), bps.rank())
    assert_matches(model, run(lambda plain: plain, None))


@on_pair
def test_a_use_that_is_not_seen_never_reads_an_old_weight():
    model = mlp()
    crossing(model, optimizer := wrapped(model, overlap_forward=True))
    assert torch.as_tensor(model[0].bias, dtype=torch.float64).isnan().all()
    optimizer.finish()
    assert_matches(model, alone(steps=STEPS))
    crossing(model, optimizer)
    with (
        warnings.catch_warnings(action="ignore"),
        pytest.raises(RuntimeError, match="before its update"),
    ):
        torch.jit.trace(torch.sum, torch.ones(8))(model[0].bias).backward()


@pytest.mark.slow
@on_pair
def test_a_model_that_is_compiled_later():
    def run(model, optimizer):
        torch.compiler.reset()
        crossing(model, optimizer)
        crossing(torch.compile(model, backend="aot_eager"), optimizer)

    try:
        same_bits(run, notice="torch.compile")
    finally:
        torch.compiler.reset()


@on_pair
def test_crossbarrier_needs_no_zero_grad_and_leaves_other_optimizers_alone():
    def adamw(model):
        return stock("AdamW", model, weight_decay=0.5)

    model = mlp()
    optimizer = cross_barrier.CrossBarrier(
        model, adamw(model), model.named_parameters(), num_steps=2
    )
    cross_barrier.broadcast_parameters(model.state_dict(), 0)
    cross_barrier.broadcast_optimizer_state(optimizer, 0)
    for step in range(STEPS):
        loss_of(model, step, cross_barrier.rank()).backward()
        optimizer.step()
    assert all(is_owed(model))
    assert_matches(model, alone(adamw, steps=STEPS))
    assert_matches(train(other := mlp(), wrapped(other, api=bps), bps.rank()), alone())
    assert not list(Path().glob("cross_barrier*"))
