"""The private names of TensorFlow and Keras that the package uses still mean what they did."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from byteps_like._keras import (
    feed_internals,
    internals,
    layer_internals,
    model_internals,
    optimizer_internals,
)
from byteps_like.tensorflow._data import tf_data_internals as data_internals
from byteps_like.tensorflow._ops import tf_internals
from support.kerases import tf_keras

OPTIMIZERS = {
    "keras": (keras, keras.optimizers.Adam),
    "tf_keras": (tf_keras, tf_keras.optimizers.Adam),
    "legacy": (tf_keras, tf_keras.optimizers.legacy.Adam),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_what_is_read_from_optimizers_and_layers(name):
    package, kind = OPTIMIZERS[name]
    layers = [package.layers.Dense(2), package.layers.BatchNormalization()]
    model, optimizer = package.Sequential([package.Input((2,)), *layers]), kind(0.5)
    by_key = dict(zip("abcdef", model.weights, strict=True))
    assert optimizer_internals.places_built_for(optimizer, by_key) is None
    trained = [model.weights[2], model.weights[0]]
    optimizer.apply_gradients([(tf.ones_like(each), each) for each in trained])
    assert optimizer_internals.places_built_for(optimizer, by_key) == ["c", "a"]
    assert optimizer_internals.rate_of(optimizer).numpy() == 0.5
    assert len(optimizer_internals.trained_by(optimizer)) == (2 if name == "keras" else 0)
    assert layer_internals.all_layers(model)[-2:] == layers
    assert [len(layer_internals.own_weights(each)) for each in (model, *layers)] == [0, 2, 4]


def test_what_a_backup_reads_and_makes():
    keras.utils.set_random_seed(0)
    assert internals.global_seed_state(makes=False) is None
    before = internals.global_seed_state(makes=True).numpy()
    keras.random.normal([1])
    assert internals.global_seed_state(makes=False).numpy().tolist() != before.tolist()
    checkpoint = keras.callbacks.ModelCheckpoint("unused.keras")
    assert vars(checkpoint).keys() >= set(model_internals.CHECKPOINT_COUNTS)
    optimizer, variable = tf.compat.v1.train.MomentumOptimizer(0.1, 0.9), tf.Variable([1.0])
    tf_internals.make_slots(optimizer, [variable])
    assert optimizer.get_slot(variable, "momentum").shape == [1]


def test_accumulators_are_found():
    optimizer = keras.optimizers.SGD(gradient_accumulation_steps=2)
    optimizer.build([keras.Variable([0.0, 0.0, 0.0])])
    assert [each.shape for each in optimizer_internals.accumulators_of(optimizer)] == [(3,)]


@pytest.mark.parametrize("package", [keras, tf_keras], ids=["keras", "tf_keras"])
def test_a_vocabulary_is_read_and_replaced(package):
    lookup = package.layers.StringLookup()
    lookup.adapt(["b", "b", "a"])
    assert layer_internals.tokens_of(lookup).tolist() == [b"b", b"a"]
    assert any(map(layer_internals.is_table, lookup.weights)) == (package is tf_keras)
    layer_internals.set_tokens(lookup, tf.constant(["x", "y", "z"]).numpy())
    assert (int(lookup(["z"])[0]), lookup.vocabulary_size()) == (3, 4)


def test_every_kind_of_call_leads_to_its_graphs():
    variable = tf.Variable(0)
    inner = tf.function(lambda: variable.assign_add(1))

    def outer(x):
        tf.cond(x > 0, inner, inner)
        tf.switch_case(x, [inner] * 3)
        tf.while_loop(lambda i: i < x, lambda i: [i + inner()], [x])
        tf.data.Dataset.range(2).reduce(0, lambda *_: inner())
        return inner()

    graph = tf.function(outer).get_concrete_function(tf.constant(1)).graph
    counts = {op.type: len([*tf_internals.graphs_called_by(op)]) for op in graph.get_operations()}
    expected = {"StatefulPartitionedCall": 1, "If": 2, "Case": 3, "While": 2, "ReduceDataset": 1}
    assert {kind: count for kind, count in counts.items() if count} == expected
    assert not tf_internals.keeps_program_order(tf.Graph())


def test_a_data_set_shows_its_stages_and_its_batching():
    source = tf.data.Dataset.range(10)
    batched = data_internals.Wrapper(source).batch(4, drop_remainder=True)
    assert list(data_internals.stages_of(batched))[-1] is source
    assert data_internals.batching_of(batched) == (4, True)
    assert data_internals.batching_of(source.padded_batch(3)) == (3, False)
    assert [len(each) for each in batched] == [4, 4]


def test_a_shuffle_ignores_the_global_seed():
    orders = []
    for global_seed in (1, 2):
        tf.random.set_seed(global_seed)
        data = data_internals.shuffled(tf.data.Dataset.range(20), 20, 7)
        orders.append(list(data.as_numpy_iterator()))
    assert orders[0] == orders[1] != sorted(orders[0]) == list(range(20))


@pytest.mark.parametrize("package", [keras, tf_keras], ids=["keras", "tf_keras"])
def test_the_feed_of_a_running_fit_is_read_and_replaced(package):
    model, seen = package.Sequential([package.Input((1,)), package.layers.Dense(1)]), []
    model.compile(package.optimizers.SGD(0.0), "mae", steps_per_execution=2)
    model.set_weights([np.zeros((1, 1)), np.zeros(1)])

    def batches(target):
        return tf.data.Dataset.from_tensors(([[0.0]], [[target]])).repeat(4)

    class Replacing(package.callbacks.Callback):
        def on_train_begin(self, logs=None):
            feed = feed_internals.feed_of(internals.locals_of("fit", model))
            seen.extend([feed.steps(), feed.steps_at_once(), len(list(feed.dataset))])
            feed.replace(batches(5.0))

    history = model.fit(batches(1.0), callbacks=[Replacing()], verbose=0, shuffle=False)
    assert (seen, history.history["loss"]) == ([4, 2, 4], [5.0])


def test_the_methods_that_are_overridden_exist():
    legacy = tf_keras.optimizers.legacy.Optimizer
    hooks = [
        (keras.optimizers.Optimizer, optimizer_internals.APPLY),
        (keras.optimizers.Optimizer, optimizer_internals.OVERWRITE),
        (keras.optimizers.Optimizer, optimizer_internals.UPDATE),
        (keras.layers.BatchNormalization, layer_internals.MOMENTS),
        (legacy, optimizer_internals.COMPUTE),
        (legacy, optimizer_internals.AGGREGATE),
        (tf_keras.layers.BatchNormalization, layer_internals.LEGACY_MOMENTS),
        *((tf_keras.callbacks.Callback, name) for name in vars(model_internals.TrainBatchHooks)),
    ]
    assert [name for kind, name in hooks if not hasattr(kind, name)] == []
