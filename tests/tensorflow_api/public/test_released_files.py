"""What the released version saved must load, and give the same numbers."""

import json
import zipfile
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

import byteps_like.keras as bpk

FOLDER = Path(__file__).with_name("saved-by-0.1.0")


def test_a_keras_file_predicts_and_trains_on(pair):
    def check():
        numbers = json.loads((FOLDER / "model.json").read_text())
        x, y = np.array(numbers["x"]), np.array(numbers["y"])
        model = bpk.load_model(FOLDER / "model.keras")
        assert model.optimizer.iterations.numpy() == 4
        np.testing.assert_allclose(model(x[0]), numbers["predictions"], atol=1e-5)
        # This needs Adam's slots, averaged gradients, and statistics that span the ranks.
        model.fit(x[bpk.rank()], y[bpk.rank()], 4, 1, 0, shuffle=False)
        for got, expected in zip(model.get_weights(), numbers["later_weights"], strict=True):
            np.testing.assert_allclose(got, expected, atol=1e-4)
        assert type(keras.models.load_model(FOLDER / "model.keras").optimizer).__name__ == "Adam"

    pair.run(check)


def test_the_exchanges_of_a_saved_model_run(pair):
    def check():
        loaded = tf.saved_model.load(str(FOLDER / "exchanges"))
        x = tf.constant([[1.0, 4.0], [3.0, 2.0]][bpk.rank()])
        unnamed, negated = ([2, 3], [30, 40]), ([-2, -3], [-10, -20])
        for function, expected in [
            (loaded.named, ([4, 6], [3, 2])),
            (loaded.unnamed, unnamed),
            (loaded.gradients, [[42, 68], 22]),  # the ranks' outputs are 12 and 10
            (loaded.nested, ([200, 300], unnamed, negated)),
        ]:
            for call in (function, tf.function(lambda x, f=function: f(x), autograph=False)):
                assert tf.nest.map_structure(lambda t: t.numpy().tolist(), call(x)) == expected

    pair.run(check)


def test_the_files_hold_exchanges_and_no_paths():
    saved = SavedModel.FromString((FOLDER / "exchanges/saved_model.pb").read_bytes())
    functions = saved.meta_graphs[0].graph_def.library.function
    assert sum(n.op == "BytepsLikeExchange" for each in functions for n in each.node_def) >= 7
    contents = [each.read_bytes() for each in FOLDER.glob("exchanges/**/*") if each.is_file()]
    with zipfile.ZipFile(FOLDER / "model.keras") as archive:
        contents += map(archive.read, archive.namelist())
    for path in (b"/tmp/", b"/home/", b"/root/", b"/work/", b"site-packages", b".py"):
        assert not any(path in each for each in contents)
