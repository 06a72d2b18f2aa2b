"""TorchState and ElasticSampler."""

import sys

import pytest
import torch

import byteps_like.horovod.torch as hvd
from byteps_like.horovod.torch.elastic import state as states
from torch_api.checks import assert_matches, mlp, on_pair, on_trio, sgd, train, weights_of


@on_pair
def test_state_is_saved_restored_and_synced_in_place():
    model = mlp()
    optimizer = hvd.DistributedOptimizer(sgd(model, lr=0.1 + hvd.rank()))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    state = hvd.elastic.TorchState(model, optimizer, scheduler=scheduler, seen=[hvd.rank()])
    state.sync()
    assert_matches(model, mlp(0), 0)
    train(model, optimizer, hvd.rank(), 1)
    state.commit()
    weights, momentum = weights_of(model), optimizer.state[model[0].bias]["momentum_buffer"].clone()
    for _ in range(2):
        train(model, optimizer, hvd.rank(), 1)
        state.scheduler.step()
        state.seen.append(9)
        assert optimizer.param_groups[0]["lr"] == 0.05
        state.restore()
        assert (state.seen, state.scheduler, scheduler.last_epoch) == ([0], scheduler, 0)
        assert torch.equal(weights_of(model), weights)
        assert torch.equal(optimizer.state[model[0].bias]["momentum_buffer"], momentum)
    state.model = mlp(5)
    train(state.model, sgd(state.model))
    state.restore()
    assert_matches(state.model, mlp(5), 0)


@on_pair
def test_a_program_can_add_a_handler():
    class Doubling(states.StateHandler):
        def save(self):
            pass

        def sync(self):
            self.value *= 2

    usual = states.get_handler_registry()
    states.set_handler_registry([(bytearray, Doubling), *usual])
    try:
        (state := hvd.elastic.TorchState(text=bytearray(b"a"))).sync()
    finally:
        states.set_handler_registry(usual)
    assert (state.text, state.model) == (b"aa", None)


@on_trio
def test_the_sampler_deals_out_what_is_left():
    sampler = hvd.elastic.ElasticSampler(range(7), seed=3)
    state = hvd.elastic.TorchState(sampler=sampler)
    shares = hvd.allgather_object(list(sampler))
    order = [share[place] for place in range(3) for share in shares]
    assert (len(sampler), sorted(order[:7]), order[7:]) == (3, list(range(7)), order[:2])
    sampler.record_batch(0, 2)
    state.commit()
    state.sync()
    assert list(sampler) == [order[6]]  # more padding than samples
    sampler.set_epoch(1)
    assert (len(sampler), sampler.state_dict()) == (3, {"epoch": 1, "processed_num": 0})
    assert hvd.allgather_object(list(sampler)) != shares


PROGRAM = """
import os, sys, torch
import horovod.torch as hvd
from torch_api.checks import assert_matches, mlp, sgd

def take_step(model, optimizer, step, rank=0, size=1):
    x = torch.randn(6, 6, generator=torch.Generator().manual_seed(step))
    optimizer.zero_grad()
    model(x[rank::size]).pow(2).mean().backward()
    optimizer.step()

hvd.init()
model = mlp()
optimizer = hvd.DistributedOptimizer(sgd(model), overlap_forward=sys.argv[1] == "True")

@hvd.elastic.run
def train(state):
    while state.step < 12:
        if (state.step, hvd.rank(), hvd.size()) == (7, 1, 3):
            os.kill(os.getpid(), 9)
        take_step(model, optimizer, state.step, hvd.rank(), hvd.size())
        state.step += 1
        if state.step % 4 == 0:
            state.commit()

train(hvd.elastic.TorchState(model, optimizer, step=0))
plain = sgd(oracle := mlp(0))
for step in range(12):
    take_step(oracle, plain, step)
assert_matches(model, oracle)
print("matched on", hvd.size())
"""


@pytest.mark.slow
@pytest.mark.parametrize("overlap", [False, True])
def test_a_horovod_script_outlives_a_killed_rank(sandbox, overlap):
    options = "--alias", "horovod", "-np", 3, "--min-np", 2, "--max-restarts", 0
    output = sandbox.launch(*options, sys.executable, "-c", PROGRAM, overlap).expect(0)
    assert output.count("matched on 2") == 2, output
