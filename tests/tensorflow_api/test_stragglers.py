"""`StepTimeCallback` on the shared job. `test_step_times.py` adds a slow link."""

import time

import keras
import numpy as np

import byteps_like.keras as bps


def fit_with_a_slow_rank():
    def dawdle(step, logs):
        time.sleep(0.5 * bps.rank())

    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    model.compile(bps.DistributedOptimizer(keras.optimizers.SGD(0.0)), "mse", jit_compile=False)
    timing = bps.callbacks.StepTimeCallback(1)
    callbacks = [timing, keras.callbacks.LambdaCallback(on_train_batch_begin=dawdle)]
    model.fit(np.ones((6, 2)), np.ones((6, 1)), batch_size=1, verbose=0, callbacks=callbacks)
    return timing.summary


def test_step_times_name_the_slow_rank(pair):
    summary, same = pair.run(fit_with_a_slow_rank)
    assert summary == same
    assert (summary["cause"], summary["slowest_rank"]) == ("straggler", 1)
    assert min(summary["own_work"][1], summary["waiting_for_peers"][0]) > 0.25
