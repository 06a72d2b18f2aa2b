"""What the PyTorch tests share: the oracle, a small model, and a stand-in for a GPU."""

import concurrent.futures
import contextlib
import functools
import inspect
import logging
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

import byteps_like as bps
import byteps_like.horovod.torch as hvd
import byteps_like.torch
from byteps_like.torch._ops import devices, exchange

ROWS = 4  # of each rank's batch


def on_pair(body):
    """Makes a test of a function that asserts on each worker. It may have parameters."""

    def test(torch_pair, **arguments):
        torch_pair.run(functools.partial(body, **arguments))

    return _like(body, test, "torch_pair")


def on_trio(body):
    def test(torch_trio, **arguments):
        torch_trio.run(functools.partial(body, **arguments))

    return _like(body, test, "torch_trio")


def on_cluster(body):
    def test(torch_cluster, **arguments):
        torch_cluster.run(functools.partial(body, **arguments))

    return pytest.mark.slow(_like(body, test, "torch_cluster"))


def _like(body, test, fixture):
    names = [fixture, *inspect.signature(body).parameters]
    kind = inspect.Parameter.KEYWORD_ONLY
    test.__signature__ = inspect.Signature([inspect.Parameter(name, kind) for name in names])
    return test


def world():
    """Makes torch.distributed's default group in a shared job, and returns the rank and size."""
    if not dist.is_initialized():
        dist.init_process_group("byteps")
    return dist.get_rank(), dist.get_world_size()


def mlp(seed=None):
    """By default with other weights on each rank."""
    torch.manual_seed(bps.rank() if seed is None else seed)
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2))


def batch(step, rank=None):
    """One rank's samples, or all of them. The ranks take turns at being late."""
    random = torch.Generator().manual_seed(step)
    x, y = (torch.randn(ROWS * bps.size(), width, generator=random) for width in (6, 2))
    if rank is None:
        return x, y
    if step % bps.size() == rank:
        time.sleep(0.005)
    return x.split(ROWS)[rank], y.split(ROWS)[rank]


def loss_of(model, step, rank=None):
    x, y = batch(step, rank)
    return nn.functional.mse_loss(model(x), y)


def train(model, optimizer, rank=None, steps=4, before_step=lambda model: None):
    for step in range(steps):
        optimizer.zero_grad()
        loss_of(model, step, rank).backward()
        before_step(model)
        optimizer.step()
    return model


def sgd(model, **options):
    return torch.optim.SGD(model.parameters(), **{"lr": 0.1, "momentum": 0.9} | options)


def alone(make_optimizer=sgd, **options):
    """The oracle: one process, with rank 0's first weights, on the combined batches."""
    model = mlp(0)
    return train(model, make_optimizer(model), **options)


def weights_of(model):
    return torch.cat([each.detach().flatten() for each in model.parameters()])


def assert_same_everywhere(tensor):
    everyones = bps.allgather_object(tensor.detach().clone())
    assert all(torch.equal(each, everyones[0]) for each in everyones)


def assert_matches(model, oracle, tolerance=1e-5):
    torch.testing.assert_close(weights_of(model), weights_of(oracle), atol=tolerance, rtol=0)
    assert_same_everywhere(weights_of(model))


@contextlib.contextmanager
def logged():
    """Collects the package's warnings."""
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("byteps_like").addHandler(handler)
    try:
        yield lines
    finally:
        logging.getLogger("byteps_like").removeHandler(handler)


class LateCopies:
    """Copies as a busy GPU would: in order, later, and into memory that holds something else."""

    def __init__(self):
        self._stream = concurrent.futures.ThreadPoolExecutor(1)
        self.chunks = 0

    def host_like(self, tensor):
        return (
            torch.full((tensor.nbytes,), 77, dtype=torch.uint8)
            .view(tensor.dtype)
            .view(tensor.shape)
        )

    def copy_out(self, host, source):
        def copy():
            time.sleep(0.0005 * bps.rank())
            if source is not None:
                host.copy_(source.detach())

        self.chunks += 1
        event = self._stream.submit(copy)
        event.query, event.synchronize = event.done, event.result
        return event

    def copy_back(self, target, host):
        target.data.copy_(host)

    def callers_stream(self):
        return contextlib.nullcontext


@contextlib.contextmanager
def staging(is_on=True):
    """Sends CPU tensors along a GPU's path, in chunks of 64 bytes."""
    usual, exchange.CHUNK_BYTES = exchange.CHUNK_BYTES, 64
    devices.host_stager = stager = LateCopies() if is_on else None
    try:
        yield
        assert stager is None or stager.chunks
    finally:
        devices.host_stager, exchange.CHUNK_BYTES = None, usual
        if stager is not None:
            stager._stream.shutdown()


either_path = pytest.mark.parametrize("staged", [False, True], ids=["direct", "staged"])
either_dialect = pytest.mark.parametrize("api", [byteps_like.torch, hvd], ids=["byteps", "horovod"])
STOCK = [
    name
    for name, kind in inspect.getmembers(torch.optim, inspect.isclass)
    if issubclass(kind, torch.optim.Optimizer) and name not in ("Optimizer", "SparseAdam", "LBFGS")
]


def wrapped(model, optimizer=None, api=hvd, **options):
    api.broadcast_parameters(model.state_dict(), 0)
    return api.DistributedOptimizer(optimizer or sgd(model), model.named_parameters(), **options)


def stock(name, model, **options):
    matrices = [each for each in model.parameters() if name != "Muon" or each.dim() == 2]
    return getattr(torch.optim, name)(matrices, lr=0.01, **options)


def both(run, make_model=mlp, make_optimizer=sgd, tolerance=1e-5, **options):
    """Runs `run(model, optimizer, rank)` in the job and alone, and compares the weights."""
    model, oracle = make_model(bps.rank()), make_model(0)
    run(model, wrapped(model, make_optimizer(model), **options), bps.rank())
    run(oracle, make_optimizer(oracle), None)
    assert_matches(model, oracle, tolerance)
    return model
