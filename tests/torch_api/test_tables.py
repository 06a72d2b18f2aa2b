"""Tables in PyTorch models, against one process with stock modules on the combined batch."""

import copy
import io
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

import byteps_like as bps
import byteps_like.horovod.torch as hvd
import byteps_like.torch as bpt
from byteps_like import tables
from support.tiers import slow
from tables.dictionary import new_table
from torch_api.checks import logged, on_pair, on_trio, world

WORDS, DIM, ROWS = 12, 4, 3
IDS = torch.arange(WORDS) * 2**58 - 2**62  # the table's id of each word; the first is padding
PADDING = int(IDS[0])


@pytest.mark.parametrize(
    ("ours", "stock"),
    [
        (tables.SGD(0.1), lambda p: torch.optim.SGD(p, 0.1)),
        (
            tables.Adagrad(0.1, 0.2),
            lambda p: torch.optim.Adagrad(p, 0.1, initial_accumulator_value=0.2),
        ),
        (
            tables.Adam(0.01, 0.8, 0.9, 1e-3),
            lambda p: torch.optim.SparseAdam(p, 0.01, (0.8, 0.9), 1e-3),
        ),
    ],
    ids=["SGD", "Adagrad", "Adam"],
)
@on_pair
def test_an_optimizer_matches_its_sparse_counterpart(ours, stock):
    table, random = new_table(19, ours), np.random.default_rng(0)
    first = torch.from_numpy(table.pull(np.arange(30)))
    module = nn.Embedding.from_pretrained(first, freeze=False, sparse=True)
    optimizer = stock(list(module.parameters()))
    for _ in range(20):
        ids, gradients = random.integers(30, size=(2, 6)), random.normal(size=(2, 6, 19))
        table.push(ids[bps.rank()], gradients[bps.rank()])
        optimizer.zero_grad()
        module(torch.from_numpy(ids)).backward(torch.from_numpy(gradients / 2).float())
        with torch.sparse.check_sparse_tensor_invariants():
            optimizer.step()
    np.testing.assert_allclose(table.pull(np.arange(30)), module.weight.detach(), atol=1e-6, rtol=0)


@on_trio
def test_whatever_follows_a_step_sees_its_whole_push(tmp_path):
    """The step returns while the shards are still at work. Push number n adds n to every row."""
    first, table = (new_table(8, tables.SGD(lambda pushes: pushes + 1), "zeros") for _ in range(2))
    layers = nn.ModuleList(map(bpt.Embedding, (first, table)))
    ids, state = torch.arange(60_000), bps.elastic.ObjectState()
    bpt.push_tables_with(optimizer := torch.optim.SGD(layers.parameters(), 1))

    def step():
        optimizer.zero_grad()
        (-sum(layer(ids).sum() for layer in layers)).backward()
        optimizer.step()

    step()
    assert len(table) == len(ids)
    step()
    assert (table.pull_async(ids).wait() == 1 + 2).all()
    step()
    table.push(ids, -np.ones((len(ids), 8)))
    step()
    table.save(tmp_path)
    step()
    state.save()
    step()
    state.restore()
    step()
    assert (table.to_arrays()[1] == sum(range(8))).all()
    step()
    table.load(tmp_path)
    assert (table.pull(ids) == sum(range(6))).all()


class Model(nn.Module):
    """Two features share one table. Without a table it is the oracle, with stock modules."""

    def __init__(self, table=None, like=None, mode="mean"):
        super().__init__()
        torch.manual_seed(0 if table is None else bps.rank())
        self.ids, self.out = IDS if table else torch.arange(WORDS), nn.Linear(2 * DIM, 1)
        if table:
            self.word, self.bag = (
                bpt.Embedding(table, PADDING),
                bpt.EmbeddingBag(table, mode, padding_idx=PADDING),
            )
        else:
            first = torch.from_numpy(like.pull(IDS)).index_fill(0, torch.tensor(0), 0)
            self.word = nn.Embedding.from_pretrained(first, freeze=False, padding_idx=0)
            self.bag = nn.EmbeddingBag(WORDS, DIM, mode=mode, padding_idx=0)
            self.bag.weight = self.word.weight

    def forward(self, words, weights):
        ids, weights = self.ids[words], weights if self.bag.mode == "sum" else None
        both = self.word(ids[:, 0]) + self.word(ids[:, 1]), self.bag(ids, None, weights)
        return self.out(torch.cat(both, 1).tanh())


def loss_of(model, step, is_own):
    random = torch.Generator().manual_seed(step)
    size = (ROWS * bps.size(), 5)
    batch = torch.randint(WORDS, size, generator=random), torch.rand(size, generator=random)
    words, weights = (each.split(ROWS)[bps.rank()] if is_own else each for each in batch)
    return (model(words, weights) - weights[:, :1]).square().mean()


def pair_of_models(mode="mean"):
    table = new_table(DIM, tables.SGD(0.5), tables.Normal(0, 1))
    model, oracle = Model(table, mode=mode), Model(like=table, mode=mode)
    hvd.broadcast_parameters(model.state_dict(), 0)
    return model, oracle


def wrapped(model, **options):
    stock = torch.optim.SGD(model.parameters(), 0.5, fused=options.pop("fused", None))
    return hvd.DistributedOptimizer(stock, model.named_parameters(), **options)


def train(model, optimizer, is_own, passes=1, steps=range(4), factor=1):
    for step in steps:
        optimizer.zero_grad()
        for number in range(passes):
            (loss_of(model, step * passes + number, is_own) * factor).backward()
        optimizer.step()


def assert_matches(model, oracle):
    rows = torch.from_numpy(model.word.table.pull(IDS[1:]))
    torch.testing.assert_close(rows, oracle.word.weight[1:].detach(), atol=1e-5, rtol=0)
    torch.testing.assert_close(model.out.weight, oracle.out.weight, atol=1e-5, rtol=0)
    assert PADDING not in model.word.table.to_arrays()[0]


@pytest.mark.parametrize(
    ("mode", "passes", "op"),
    [("mean", 1, hvd.Average), ("sum", 3, hvd.Sum), slow("max", 2, hvd.Average)],
)
@on_trio
def test_the_wrapped_optimizer_trains_as_one_process_does(mode, passes, op):
    model, oracle = pair_of_models(mode)
    optimizer = wrapped(model, backward_passes_per_step=passes, op=op)
    train(model, optimizer, True, passes, factor=0.1)
    factor = 0.1 * (bps.size() if op == hvd.Sum else 1)
    train(oracle, torch.optim.SGD(oracle.parameters(), 0.5), False, passes, factor=factor)
    assert_matches(model, oracle)


@on_pair
def test_under_stock_ddp_one_line_does_it():
    world()
    model, oracle = pair_of_models()
    parallel = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    bpt.push_tables_with(optimizer := torch.optim.SGD(model.parameters(), 0.5))
    for step in range(3):
        optimizer.zero_grad(set_to_none=False)
        with parallel.no_sync():
            loss_of(parallel, 2 * step, True).backward()
        optimizer.step(lambda step=step: loss_of(parallel, 2 * step + 1, True).backward())
    train(oracle, torch.optim.SGD(oracle.parameters(), 0.5), False, 2, range(3))
    assert_matches(model, oracle)


@pytest.mark.parametrize("fused", [False, True])
@on_pair
def test_loss_scaling_and_a_step_that_overflows_only_in_one_ranks_rows(fused):
    model, oracle = pair_of_models()
    optimizer, scaler = wrapped(model, fused=fused), torch.amp.GradScaler("cpu")
    for step in range(4):
        optimizer.zero_grad()
        overflow = torch.inf if (step, bps.rank()) == (1, 1) else 0
        loss = loss_of(model, step, True) + overflow * model.word(IDS[3]).sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    train(oracle, torch.optim.SGD(oracle.parameters(), 0.5), False, steps=[0, 2, 3])
    assert_matches(model, oracle)
    assert scaler.get_scale() == 2**15


@on_pair
def test_only_the_gradients_that_the_optimizer_sees_are_pushed():
    model, oracle = pair_of_models()
    optimizer, table = wrapped(model), model.word.table
    loss_of(model, 9, True).backward()  # zero_grad drops these
    assert len(table) == 0
    for step in range(2):
        optimizer.zero_grad()
        if bps.rank() == 1:
            torch.autograd.grad(loss_of(model, 8, True), [model.word.anchor])
        loss_of(model, step, True).backward()
        torch.autograd.grad(loss_of(model, 8, True), [model.bag.anchor])
        optimizer.step()
    train(oracle, torch.optim.SGD(oracle.parameters(), 0.5), False, steps=range(2))
    assert_matches(model, oracle)


@on_pair
def test_a_penalty_on_all_parameters_is_harmless_and_a_changed_anchor_is_refused():
    module = bpt.Embedding(table := new_table(1, initializer="zeros"))
    nn.init.normal_(module.anchor)
    optimizer = bpt.DistributedOptimizer(torch.optim.Adam(module.parameters(), 0.1))
    for _ in range(5):
        optimizer.zero_grad()
        (module(torch.tensor(3)).sum() + module.anchor.abs().sum()).backward()
        optimizer.step()
    optimizer.zero_grad()
    module(torch.tensor(3)).sum().backward()
    nn.utils.clip_grad_value_(module.parameters(), 1e-5)
    with pytest.raises(ValueError, match="clipped by value or added to"):
        optimizer.step()
    assert table.pull(3).tolist() == [-5]


@on_pair
def test_a_module_that_only_one_rank_uses():
    module = bpt.Embedding(table := new_table(1, initializer="zeros"))
    optimizer = wrapped(both := nn.ModuleList([copy.deepcopy(module), nn.Linear(1, 1)]))
    (both[1](both[0](torch.tensor([5])) if bps.rank() else torch.ones(1))).sum().backward()
    weight = bps.broadcast(both[1].weight.item(), 1)
    optimizer.step()
    assert table.pull(5) == pytest.approx(-weight / 2)


@on_pair
def test_a_table_that_is_never_pushed_gets_a_warning():
    module = bpt.Embedding(new_table())
    with logged() as lines:
        for _ in range(120):
            module(torch.tensor([1])).sum().backward()
    assert [each.count("push_tables_with") for each in lines] == [1]
    with pytest.raises(ValueError, match="without overlap_forward"):
        bpt.DistributedOptimizer(torch.optim.SGD(module.parameters(), 1), overlap_forward=True)


@on_pair
def test_ragged_bags_match_the_stock_module():
    table = new_table(DIM)
    first = torch.from_numpy(table.pull(np.arange(9)))
    ids, offsets, weights = torch.tensor([1, 2, 8, 8, 4]), torch.tensor([0, 2, 2, 5]), torch.rand(5)
    expected = nn.EmbeddingBag.from_pretrained(first, mode="sum")(ids, offsets[:-1], weights)
    ours = bpt.EmbeddingBag(table, "sum")
    torch.testing.assert_close(ours(ids.int(), offsets[:-1].int(), weights), expected)
    nested = (torch.nested.nested_tensor_from_jagged(each, offsets) for each in (ids, weights))
    torch.testing.assert_close(ours(next(nested), None, next(nested)), expected)


SERVING = """
import sys, torch
sys.modules["byteps_like"] = None
model, ids, weights, expected = torch.load(sys.argv[1], weights_only=False)
torch.testing.assert_close([model[0](ids), model[1](ids, None, weights)], expected)
assert not model[0](torch.tensor([2**63 - 1, 7, -(2**63)])).any()
"""


def test_an_exported_module_serves_without_this_package(torch_pair, tmp_path):
    def body():
        model, _ = pair_of_models("sum")
        model.word.table.fill(np.random.default_rng(0).random((WORDS, DIM)), IDS)
        ids, weights, file = IDS.reshape(3, 4), torch.rand(3, 4), io.BytesIO()
        expected = [model.word(ids).detach(), model.bag(ids, None, weights).detach()]
        torch.save(
            [nn.ModuleList([model.word.export(), model.bag.export()]), ids, weights, expected], file
        )
        return file.getvalue()

    (tmp_path / "model.pt").write_bytes(torch_pair.run(body)[0])
    subprocess.run([sys.executable, "-c", SERVING, tmp_path / "model.pt"], check=True, timeout=120)
