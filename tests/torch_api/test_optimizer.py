"""DistributedOptimizer, against one process on the combined batch."""

import copy
import gc
import pickle
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import byteps_like
import byteps_like.horovod.torch as hvd
import byteps_like.torch as bps
from support.processes import wait_until
from torch_api.checks import (
    ROWS,
    STOCK,
    alone,
    assert_matches,
    assert_same_everywhere,
    batch,
    both,
    either_dialect,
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


@pytest.mark.parametrize("name", STOCK)
@on_trio
def test_every_stock_optimizer(name):
    # Muon works in bfloat16, where one rounding more or less shows.
    both(train, make_optimizer=lambda m: stock(name, m), tolerance=2e-3 if name == "Muon" else 1e-5)


@either_path
@either_dialect
@pytest.mark.parametrize(
    "options", [{}, {"gradient_predivide_factor": 4, "groups": 2}], ids=["plain", "groups"]
)
@on_trio
def test_training(staged, api, options):
    with staging(staged):
        both(train, api=api, **options)


@pytest.mark.parametrize("name", ["LBFGS", "SGD"])
@on_trio
def test_closures(name):
    def run(model, optimizer, rank):
        model.double()
        for step in range(2):

            def closure(step=step):
                optimizer.zero_grad()
                x, y = batch(step, rank)
                (loss := nn.functional.mse_loss(model(x.double()), y.double())).backward()
                return loss

            optimizer.step(closure)

    options = {"max_iter": 4, "line_search_fn": "strong_wolfe"} if name == "LBFGS" else {}
    both(run, make_optimizer=lambda model: stock(name, model, **options))


@pytest.mark.parametrize("name", ["SGD", "SparseAdam", "Adagrad"])
@pytest.mark.parametrize("options", [{}, {"sparse_as_dense": True}, {"num_groups": 1}], ids=str)
@on_trio
def test_sparse_gradients_that_one_rank_lacks(name, options):
    def embedding(seed):
        torch.manual_seed(seed)
        return nn.Embedding(9, 3, sparse=True)

    def run(model, optimizer, rank):
        for step in range(3):
            optimizer.zero_grad()
            for each in range(3) if rank is None else [rank]:
                if each != step:
                    loss = model(torch.tensor([each, each, 4 + step])).sin().sum()
                    (loss / (3 if rank is None else 1)).backward()
            optimizer.step()

    with warnings.catch_warnings(action="ignore"):
        both(run, embedding, lambda model: stock(name, model), **options)


@either_dialect
@on_trio
def test_clipping_with_and_without_the_manual_pair(api):
    def run(model, optimizer, rank):
        for step in range(4):
            optimizer.zero_grad(set_to_none=step < 2)
            loss_of(model, step, rank).backward()
            is_manual = rank is not None and step % 2
            if is_manual:
                optimizer.synchronize()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            with (
                optimizer.skip_synchronize()
                if is_manual
                else warnings.catch_warnings(action="error")
            ):
                optimizer.step()

    both(run, api=api)


@on_trio
def test_a_step_after_synchronize_does_not_sum_twice():
    for api in (bps, hvd):
        model = mlp()
        optimizer = wrapped(model, sgd(model, lr=0.1 / 3), api, op=hvd.Sum)
        with warnings.catch_warnings(record=True, action="always") as given:
            train(model, optimizer, bps.rank(), before_step=lambda _, o=optimizer: o.synchronize())
        assert_matches(model, alone())
        expected = "optimizer.step() called without optimizer.skip_synchronize()"
        assert [str(each.message).startswith(expected) for each in given] == [True] * 4 * (
            api is hvd
        )
        assert all(each.filename.endswith("checks.py") for each in given)


@pytest.mark.parametrize("fused", [False, True])
@on_trio
def test_all_ranks_skip_the_step_that_overflows_on_one(fused):
    def run(model, optimizer, rank):
        scaler = torch.amp.GradScaler("cpu", init_scale=4)
        for step in range(4):
            model.zero_grad()
            overflow = torch.inf if step == 1 and rank in (None, 2) else 1
            scaler.scale(loss_of(model, step, rank) * overflow).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 2

    both(run, make_optimizer=lambda model: stock("Adam", model, fused=fused))


@on_trio
def test_accumulation_and_an_early_step():
    def run(model, optimizer, rank):
        for step in range(7):
            loss_of(model, step, rank).backward()
            if step in (2, 5, 6):
                optimizer.step()
                optimizer.zero_grad()

    both(run, backward_passes_per_step=3)


@on_pair
def test_one_pass_too_many_is_refused():
    optimizer = wrapped(model := mlp())
    loss_of(model, 0, bps.rank()).backward()
    torch.autograd.grad(loss_of(model, 0, bps.rank()), list(model.parameters()))
    with pytest.raises(AssertionError, match="backward_passes_per_step"):
        loss_of(model, 1, bps.rank()).backward()
    optimizer.set_backward_passes_per_step(2)
    optimizer.zero_grad()
    for step in (0, 1):
        loss_of(model, step, bps.rank()).backward()
    assert_same_everywhere(model[0].weight.grad)


@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
@on_trio
def test_gradients_that_are_never_cleared_or_are_set_by_hand(op):
    def run(model, optimizer, rank):
        scale = 3 if rank is None and op == hvd.Sum else 1
        for step in range(3):
            (loss_of(model, step, rank) * scale / 9).backward()
            optimizer.step()
        gradients = torch.autograd.grad(loss_of(model, 3, rank) * scale, list(model.parameters()))
        for parameter, gradient in zip(model.parameters(), gradients, strict=True):
            parameter.grad = gradient
        optimizer.step()

    both(run, op=op)


class Heads(nn.Module):
    def __init__(self, seed):
        super().__init__()
        self.trunk, self.heads = mlp(seed), nn.ModuleList(nn.Linear(2, 2) for _ in range(4))

    def forward(self, x, rank):
        if rank is None:
            return torch.cat([self(part, each) for each, part in enumerate(x.split(ROWS))])
        return self.heads[rank](self.trunk(x))


@either_path
@either_dialect
@on_trio
def test_ranks_use_different_parameters_and_none_uses_one(staged, api):
    def run(model, optimizer, rank):
        for step in range(3):
            loss_of(lambda x: model(x, rank), step, rank).backward()
            optimizer.step()
            assert model.heads[3].weight.grad is None
            optimizer.zero_grad()

    with staging(staged):
        both(run, Heads, lambda model: sgd(model, weight_decay=0.1), api=api, groups=1)


@on_trio
def test_parameters_that_are_frozen_unfrozen_or_added_later():
    def first_layers(model):
        model[0].requires_grad_(False)
        return torch.optim.SGD(model[:3].parameters(), 0.1, 0.9, weight_decay=0.1)

    def run(model, optimizer, rank):
        train(model, optimizer, rank, 2)
        model[0].requires_grad_(True)
        model[2].requires_grad_(False)
        model.zero_grad()
        optimizer.add_param_group({"params": model[4].parameters()})
        train(model, optimizer, rank, 2)

    both(run, make_optimizer=first_layers)


@pytest.mark.parametrize("reentrant", [True, False])
@either_path
@on_trio
def test_a_layer_in_two_checkpoints(reentrant, staged):
    def run(model, optimizer, rank):
        def forward(x):
            x = model[0](x)
            for _ in range(2):
                x = checkpoint(model[1:4], x, use_reentrant=reentrant)
            return model[4](x)

        train(forward, optimizer, rank)

    with staging(staged):
        both(run)


@on_trio
def test_a_gradient_that_is_a_view_of_another():
    def parameters(seed):
        torch.manual_seed(seed)
        return nn.ParameterList([torch.randn(300_000) for _ in range(3)])

    def run(model, optimizer, rank):
        for each in range(3) if rank is None else [rank]:
            hidden = model[0].sin().cos().view(1, -1) + model[1].view(1, -1) + model[2].view(1, -1)
            ((hidden * (each + 1)).sin().sum() / (3 if rank is None else 1)).backward()
            for parameter in model if rank is None else ():
                parameter.grad = parameter.grad.clone()
        optimizer.step()

    both(run, parameters)


@pytest.mark.parametrize("clears", ["module", "optimizer"])
@on_trio
def test_a_gan(clears):
    def run(rank, wrap):
        generator, critic = mlp(0)[:3], mlp(1)[2:]
        of_generator, of_critic = (wrap(each) for each in (generator, critic))
        for step in range(6):
            model, optimizer = (generator, of_generator) if step % 3 else (critic, of_critic)
            (model if clears == "module" else optimizer).zero_grad()
            hidden = generator(batch(step, rank)[0])
            critic(hidden if step % 3 else hidden.detach()).pow(2).mean().backward()
            optimizer.step()
        return nn.Sequential(generator, critic)

    assert_matches(run(bps.rank(), wrapped), run(None, sgd))


@on_trio
def test_twin_models_are_never_mixed():
    models = [mlp(0), mlp(1)]
    optimizers, oracles = [wrapped(each) for each in models], [mlp(0), mlp(1)]
    order = models[:: -1 if bps.rank() else 1]
    sum(loss_of(each, 0, bps.rank()) for each in order).backward()
    for model, optimizer, oracle in zip(models, optimizers, oracles, strict=True):
        optimizer.step()
        assert_matches(model, train(oracle, sgd(oracle), steps=1))


@on_pair
def test_a_hook_that_is_added_later_acts_before_the_exchange():
    model = nn.ParameterList([torch.zeros(100_000)])
    optimizer = wrapped(model)
    model[0].register_post_accumulate_grad_hook(lambda each: nn.utils.clip_grad_value_(each, 1))
    (model[0].sum() * (10 if bps.rank() else -6)).backward()
    optimizer.step()
    assert not model[0].any()


@on_pair
def test_an_optimizer_that_only_one_ranks_loss_reaches_raises_no_alarm():
    first, second = nn.Parameter(torch.zeros(1)), nn.Parameter(torch.ones(1))
    optimizers = [bps.DistributedOptimizer(torch.optim.SGD([p], 1)) for p in (first, second)]
    with logged() as lines:
        for step in range(4):
            (first + 2 * second if bps.rank() == step % 2 else first * 1).backward()
            for each in optimizers:
                each.step()
                each.zero_grad()
        bps.allgather_object(None)
    assert (first, second, lines) == (-4, -3, [])


@on_pair
def test_one_rank_may_wrap_the_same_parameters_again():
    model = mlp()
    if bps.rank():
        hvd.DistributedOptimizer(sgd(model), model.named_parameters())
    assert_matches(train(model, wrapped(model), bps.rank()), alone())


@on_pair
def test_channels_last_with_a_fused_optimizer():
    def convolution(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Unflatten(1, (2, 3, 1)), nn.Conv2d(2, 2, (3, 1)), nn.Flatten())
        return model.to(memory_format=torch.channels_last)

    def run(model, optimizer, rank):
        train(model, optimizer, rank)
        if rank is not None:
            hvd.broadcast_optimizer_state(optimizer, 0)
        train(model, optimizer, rank)

    both(run, convolution, lambda model: stock("AdamW", model, fused=True))


@either_dialect
@on_pair
def test_wrapping_keeps_state_defaults_hooks_and_schedulers(api):
    def run(wrap, rank):
        model = mlp(0)
        plain = stock("Adagrad", model, initial_accumulator_value=0.5)
        scheduler, calls = torch.optim.lr_scheduler.ExponentialLR(plain, 0.5), []
        plain.register_step_post_hook(lambda *_: calls.append(1))
        train(model, plain, steps=1)
        optimizer = wrap(wrap(plain))
        assert (type(optimizer).__name__, optimizer.defaults) == ("Adagrad", plain.defaults)
        optimizer.load_state_dict(optimizer.state_dict())
        with warnings.catch_warnings(action="error"):
            for _ in range(2):
                train(model, optimizer, rank, 1)
                scheduler.step()
        assert (len(calls), type(plain)) == (3, torch.optim.Adagrad)
        return model

    assert_matches(run(api.DistributedOptimizer, bps.rank()), run(lambda plain: plain, None))


@pytest.mark.parametrize("how", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@on_pair
def test_a_copy_is_wrapped_too(how):
    model, oracle = mlp(), mlp(0)
    train(model, optimizer := wrapped(model), bps.rank(), 2)
    before = weights_of(model)
    if bps.rank() == 0:
        how((model, optimizer))
    twin, twins_optimizer = how((model, optimizer))
    train(twin, twins_optimizer, bps.rank(), 2)
    train(oracle, plain := sgd(oracle), steps=2)
    assert_matches(twin, train(oracle, plain, steps=2))
    assert torch.equal(weights_of(model), before)


@pytest.mark.parametrize("overlap", [False, True])
@on_pair
def test_a_dropped_model_is_freed(overlap):
    model = mlp()
    train(model, wrapped(model, overlap_forward=overlap), bps.rank())
    parameter = weakref.ref(next(model.parameters()))
    del model
    for _ in range(2):
        gc.collect()
    assert parameter() is None


@on_pair
def test_wrong_arguments_are_refused():
    model = mlp()
    named, first = list(model.named_parameters()), model[0].weight
    for options, words in (
        ({"named_parameters": model.parameters()}, "tuples"),
        ({"named_parameters": named + named[:1]}, "0.weight"),
        ({"named_parameters": named[1:]}, "not named"),
        ({"backward_passes_per_step": 0}, "1 or more"),
        ({"op": hvd.Sum, "gradient_predivide_factor": 2}, "Average"),
        ({"groups": 0}, "above 0"),
        ({"groups": [[1]]}, "parameters"),
        ({"groups": [[first], [first]]}, "once"),
    ):
        with pytest.raises(ValueError, match=words):
            hvd.DistributedOptimizer(sgd(model), **options)
    with pytest.warns(DeprecationWarning, match="num_groups"):
        hvd.DistributedOptimizer(sgd(model), num_groups=1)


@on_pair
def test_different_numbers_of_passes_or_shapes_are_a_mismatch():
    model = nn.Linear(2 + bps.rank(), 1, bias=False)
    optimizer = hvd.DistributedOptimizer(sgd(model), model.named_parameters())
    with pytest.raises(hvd.HorovodInternalError, match=r"Gradient\.weight"):
        model.weight.sum().backward()
    optimizer = wrapped(model := mlp(), api=bps)

    def step():
        model[0].bias.sum().backward()
        if bps.rank():
            model[2].bias.sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    def steps():
        step()
        step()

    with pytest.raises(byteps_like.MismatchError, match="backward pass 2 of a step"):
        steps()
    optimizer.zero_grad()
    train(model, optimizer, bps.rank(), 1)
    assert_same_everywhere(model[2].bias.grad)


@on_trio
def test_a_subset_and_a_join():
    subset = bps.add_process_set([0, 1])
    model = mlp(0)
    train(model, hvd.DistributedOptimizer(sgd(model), process_set=subset), bps.rank())
    first, second, third = hvd.allgather_object(weights_of(model))
    assert torch.equal(first, second)
    assert not torch.allclose(first, third)
    bps.remove_process_set(subset)

    optimizer = wrapped(model := mlp())
    train(model, optimizer, bps.rank(), 1 + bps.rank())
    hvd.broadcast_parameters(model.state_dict(), last := hvd.join())
    hvd.broadcast_optimizer_state(optimizer, last)
    assert_same_everywhere(weights_of(train(model, optimizer, bps.rank())))


@either_path
@on_pair
def test_compression(staged):
    with staging(staged):
        model = both(train, compression=hvd.Compression.fp16, tolerance=1e-3)
    assert (weights_of(model) - weights_of(alone())).abs().max() > 1e-6
    model = nn.Linear(300, 300)
    optimizer = wrapped(model, compression=hvd.Compression.onebit())
    model(torch.randn(2, 300)).pow(2).sum().backward()
    optimizer.step()
    assert len(model.weight.grad.unique()) <= 4
    assert_same_everywhere(weights_of(model))


@on_pair
def test_adasum_merges_the_changes_of_two_unnamed_groups():
    model = nn.ParameterList([torch.zeros(2), torch.zeros(2)])
    plain = torch.optim.SGD([{"params": [each]} for each in model], lr=1)
    optimizer = hvd.DistributedOptimizer(plain, op=hvd.Adasum)
    (model[0][bps.rank()] + model[1].sum()).backward()  # orthogonal, and equal
    optimizer.step()
    assert weights_of(model).tolist() == [-1, -1, -1, -1]
    with pytest.raises(AssertionError), optimizer.skip_synchronize():
        pass


@pytest.mark.parametrize("forgotten", ["broadcast", "wrapper"])
@on_pair
def test_weights_that_differ_are_warned_of(forgotten):
    model = mlp()
    if forgotten == "wrapper":
        hvd.broadcast_parameters(model.state_dict(), 0)
    optimizer = sgd(model)
    if forgotten == "broadcast":
        optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
    with logged() as lines:
        train(model, optimizer, bps.rank())
        if bps.rank() == 0:
            wait_until(lambda: lines)
            assert len(lines) == 1
            assert "weights differ before update 2" in lines[0]
            assert "'0.weight" in lines[0]
