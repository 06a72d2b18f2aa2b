"""The averaging methods, the monitors and asynchronous mode under `fit`, against NumPy."""

import keras
import numpy as np
import pytest

import byteps_like
import byteps_like.keras as bps
from byteps_like.keras import optimizers
from keras_api.backends import mean
from support.jobs import on_every_rank
from support.tiers import quick_only
from support.training import assert_same_everywhere

SGD, RATE, STEPS = keras.optimizers.SGD, 0.25, 7
TARGETS = np.array([1.0, 5.0])  # by rank; a rank's gradient is its weight less its target


@pytest.fixture
def job(pair):
    return pair


def fit(
    optimizer,
    loss=lambda y, out: mean((out - y) ** 2) / 2,
    start=0.0,
    after_step=lambda: None,
    **options,
):
    """Returns the weight after each step and at the end, and the logs."""
    dense = keras.layers.Dense(1, None, False, keras.initializers.Constant(start))
    model, seen = keras.Sequential([keras.Input((1,)), dense]), []

    class Recorder(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            seen.append(self.model.get_weights()[0].item())
            after_step()

    model.compile(optimizer, loss, **options)
    x, y = np.ones((STEPS, 1)), np.full((STEPS, 1), TARGETS[bps.rank() % 2])
    logs = model.fit(x, y, 1, verbose=0, callbacks=[Recorder()]).history
    return [*seen, model.get_weights()[0].item()], logs


def mixing(weights, _):
    return weights + 0.5 * (weights.mean() - weights) - RATE * (weights - TARGETS)


def switching(weights, step):
    if step >= 3:
        return weights - RATE * (weights - TARGETS).mean()
    return mixing(weights, step)[[0, 0] if step == 2 else [0, 1]]


def local(weights, step):
    stepped = weights - RATE * (weights - TARGETS)
    return np.full(2, stepped.mean()) if step % 3 == 2 else stepped


def diloco():
    state = {"start": 0.0, "velocity": 0.0}

    def update(weights, step):
        stepped = local(weights, step)
        if step % 3 == 2:
            state["velocity"] = 0.9 * state["velocity"] - 0.7 * (state["start"] - stepped[0])
            state["start"] = stepped[:] = state["start"] + state["velocity"]
        return stepped

    return update


METHODS = {
    "mixing": (lambda o: optimizers.SynchronousAveragingOptimizer(o, alpha=0.5), lambda: mixing),
    "switching": (lambda o: optimizers.AdaptiveSGDOptimizer(o, 3, 0.5), lambda: switching),
    "local SGD": (lambda o: optimizers.LocalSGDOptimizer(o, 3), lambda: local),
    "DiLoCo": (lambda o: optimizers.LocalSGDOptimizer(o, 3, SGD(0.7, 0.9)), diloco),
}


def _follows(name, is_scaled):
    wrap, make_update = METHODS[name]
    weights, update, expected = np.zeros(2), make_update(), []
    for step in range(STEPS):
        weights = update(weights, step)
        expected.append(weights[bps.rank()])
    expected.append(weights.mean() if name in ("local SGD", "DiLoCo") else expected[-1])
    optimizer = wrap(SGD(RATE))
    optimizer = keras.mixed_precision.LossScaleOptimizer(optimizer) if is_scaled else optimizer
    assert fit(optimizer)[0] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("name", quick_only(["DiLoCo"], METHODS))
def test_a_method_follows_its_rule(job, name):
    job.run(_follows, name, False)


@pytest.mark.slow
def test_so_it_does_inside_a_loss_scaler(job):
    job.run(_follows, "DiLoCo", True)


@pytest.mark.slow
@on_every_rank
def test_pair_averaging_takes_half_of_the_other_ranks_weights():
    optimizer = keras.mixed_precision.LossScaleOptimizer(
        optimizers.PairAveragingOptimizer(SGD(0.0))
    )
    # Without the barrier, a fast rank would go all the way to a slow rank's first weights.
    first, *_, last = fit(optimizer, start=8.0 * bps.rank(), after_step=byteps_like.barrier)[0]
    # Its peer may have published its first step already.
    assert first in (4, 2 + 4 * bps.rank())
    assert 2 <= last <= 6
    bps.push_pull(0.0)


@pytest.mark.slow
@on_every_rank
def test_the_monitors_report_in_the_logs():
    weights, logs = fit(optimizers.MonitorGradientVarianceOptimizer(SGD(RATE), 2, verbose=False))
    assert logs["gradient_variance"] == pytest.approx([TARGETS.var()])
    assert weights[-1] == pytest.approx(3 * (1 - (1 - RATE) ** STEPS))
    logs = fit(optimizers.MonitorGradientNoiseScaleOptimizer(SGD(0.0), 1))[1]
    own, both = TARGETS[bps.rank()] ** 2, TARGETS.mean() ** 2
    assert logs["gradient_noise_scale"] == pytest.approx([2 * (own - both) / (2 * both - own)])


def _asynchronously():
    weights, _ = fit(bps.DistributedOptimizer(SGD(1.0)), lambda y, out: mean(out * y))
    assert weights[-1] == -STEPS * (1 + 5 + 1)
    assert_same_everywhere(weights[-1])


@pytest.mark.slow
def test_in_asynchronous_mode_every_update_reaches_the_servers(trio):
    trio.run(_asynchronously)
