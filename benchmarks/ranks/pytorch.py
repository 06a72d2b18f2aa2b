"""Trains a PyTorch model whose layers have 1 MiB each: with DDP, and across the barrier."""

import hashlib
import time
from collections.abc import Callable
from typing import Any

from benchmarks.ranks.exchange import WARM_UP, timed
from benchmarks.ranks.systems import System

WIDTH = 512
DDP_DEPTH = 16
BATCH = 8


def time_ddp(system: System, steps: int) -> dict[str, Any]:
    import torch

    model, untrained = _model(DDP_DEPTH), _model(DDP_DEPTH)
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    step = _step_of(parallel, _sgd(model), system.rank)
    times = [timed(system, step)[0] for _ in range(WARM_UP + steps)]
    pairs = zip(model.parameters(), untrained.parameters())
    changes = [(new - old).norm().item() for new, old in pairs]
    if not all(change > 0 for change in changes):
        raise SystemExit("the model did not train")
    return {"step": times[WARM_UP:], "weights": _digest(model), "changes": changes}


def time_crossing(system: System, depths: dict[str, int], rounds: int, steps: int) -> Any:
    return {label: _crossing(system, depth, rounds, steps) for label, depth in depths.items()}


def _crossing(system: System, depth: int, rounds: int, steps: int) -> dict[str, list[float]]:
    """The layers sleep for as long as it takes for computing to last as long as the exchange."""
    import torch

    import byteps_like.torch as bps

    gradients = [torch.ones(WIDTH, WIDTH) for _ in range(depth)]

    def exchange() -> None:
        for handle in [bps.push_pull_async_inplace(each) for each in gradients]:
            bps.synchronize(handle)

    def seconds(action: Callable[[], None]) -> float:
        return min(timed(system, action)[0] for _ in range(3))

    awake = _model(depth)
    asleep = seconds(exchange) - seconds(_step_of(awake, _sgd(awake), system.rank))
    asleep = max(0.0, bps.broadcast_object(asleep, 0))

    models = {label: _model(depth, asleep) for label in ("compute", "barrier", "overlap_forward")}
    actions = {}
    for label, model in models.items():
        optimizer = _sgd(model)
        if label != "compute":
            overlap = label == "overlap_forward"
            optimizer = bps.DistributedOptimizer(optimizer, overlap_forward=overlap)
        actions[label] = _step_of(model, optimizer, system.rank)
        for _ in range(WARM_UP):  # these keep the barrier in any case
            actions[label]()

    times: dict[str, list[float]] = {label: [] for label in ("exchange", *actions)}
    for _ in range(rounds):
        times["exchange"].append(timed(system, exchange)[0])
        digests = {}
        for label, step in actions.items():
            times[label].append(_pace(system, step, steps))
            digests[label] = _digest(models[label])  # which also waits for the last exchange
        if len({*bps.allgather_object(digests["overlap_forward"]), digests["barrier"]}) != 1:
            raise SystemExit("crossing the barrier has changed the weights")
    return times


def _pace(system: System, step: Callable[[], None], steps: int) -> float:
    """The mean of steps in a row. Each inherits an exchange from the last, and leaves one."""
    system.barrier()
    step()
    began = time.perf_counter()
    for _ in range(steps):
        step()
    return (time.perf_counter() - began) / steps


def _model(depth: int, asleep: float = 0) -> Any:
    """A step sleeps for `asleep` seconds: a third of them forward, and two thirds backward."""
    import torch

    pause = asleep / 3 / depth

    def after_layer(_: Any, inputs: Any, output: Any) -> Any:
        if pause:
            time.sleep(pause)
            output.register_hook(lambda _: time.sleep(2 * pause))
        return inputs[0] + output.tanh()

    torch.manual_seed(0)
    layers = [torch.nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(depth)]
    for layer in layers:
        layer.register_forward_hook(after_layer)
    return torch.nn.Sequential(*layers)


def _sgd(model: Any) -> Any:
    import torch

    return torch.optim.SGD(model.parameters(), lr=0.01)


def _step_of(model: Any, optimizer: Any, rank: int) -> Callable[[], None]:
    import torch

    random = torch.Generator().manual_seed(rank)

    def step() -> None:
        optimizer.zero_grad()
        model(torch.randn(BATCH, WIDTH, generator=random)).square().mean().backward()
        optimizer.step()

    return step


def _digest(model: Any) -> str:
    weights = (each.detach().numpy().tobytes() for each in model.parameters())
    return hashlib.sha256(b"".join(weights)).hexdigest()
