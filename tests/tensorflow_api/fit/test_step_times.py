"""`StepTimeCallback` tells a slow input pipeline from a slow link."""

import json

import pytest
import tensorflow as tf

from benchmarks import testnet
from support.jobs import require
from support.processes import BPSLAUNCH, python

TRAINING = """
import json, time, keras, numpy as np, tensorflow as tf, byteps_like.keras as bps
bps.init()
def fit(name, width, delay):
    def batches():
        for _ in range(6):
            time.sleep(delay * bps.rank())
            yield np.ones((4, width), np.float32), np.ones((4, width), np.float32)
    spec = tf.TensorSpec((4, width))
    data = tf.data.Dataset.from_generator(batches, output_signature=(spec, spec))
    model = keras.Sequential([keras.Input((width,)), keras.layers.Dense(width)])
    model.compile(bps.DistributedOptimizer(keras.optimizers.SGD(0.0)), "mse")
    timing = bps.callbacks.StepTimeCallback(4, name)
    model.fit(data, epochs=2, verbose=0, callbacks=[timing, bps.callbacks.MetricAverageCallback()])
    with open(f"{name}{bps.rank()}.json", "w") as file:
        json.dump(timing.summary, file)
fit("input", 4, 0.25)
fit("link", 800, 0)  # 2.56 MB take 0.26 s
"""


@pytest.mark.slow
def test_a_slow_input_pipeline_and_a_slow_link(sandbox):
    require(testnet.obstacle() is None, testnet.obstacle())
    with testnet.EmulatedCluster([80, 80]) as cluster:
        settings = sandbox.cluster_settings(2, 0, DMLC_PS_ROOT_URI=cluster.address(0))
        sandbox.start(cluster.on(0, [BPSLAUNCH]), settings | {"DMLC_ROLE": "scheduler"})
        for host in range(2):
            sandbox.start(cluster.on(host, python(TRAINING)), settings | {"DMLC_WORKER_ID": host})
        _, output, _ = (process.expect(0) for process in sandbox.processes)

    slow_input, same, slow_link = (
        json.loads((sandbox.folder / f"{name}.json").read_text())
        for name in ("input0", "input1", "link0")
    )
    assert slow_input == same
    assert (slow_input["cause"], slow_input["slowest_rank"]) == ("straggler", 1)
    assert min(slow_input["own_work"][1], slow_input["waiting_for_peers"][0]) > 0.12
    assert slow_input["samples_per_second"] < 8 / 0.2
    assert slow_link["cause"] == "transfer"
    assert min(slow_link["exposed_transfer"]) > 0.12
    assert output.index("rank 1 has the most own work") < output.index("Transfer holds the job up")

    (log,) = (sandbox.folder / "link").iterdir()
    logged = {
        (value.tag, event.step): value.simple_value
        for event in tf.compat.v1.train.summary_iterator(str(log))
        for value in event.summary.value
    }
    assert len(logged) == 2 * 7
    assert logged["exposed_transfer_ms/rank_1", 1] > 120
