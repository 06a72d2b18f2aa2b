import time

import numpy as np
import pytest
import tensorflow as tf

import byteps_like
import byteps_like.tensorflow as bps
from support.jobs import on_every_rank
from tensorflow_api.modes import MODES, evaluate


def own():
    return bps.rank() + 1


def total():
    return sum(range(1, bps.size() + 1))


@pytest.mark.parametrize("mode", MODES)
def test_push_pull_of_every_type_and_size(job, mode):
    def check():
        floats = [tf.float16, tf.bfloat16, tf.float32, tf.float64, tf.complex64]
        integers = [
            tf.int8,
            tf.uint8,
            tf.int16,
            tf.uint16,
            tf.int32,
            tf.uint32,
            tf.int64,
            tf.uint64,
        ]
        cases = [
            (dtype, shape) for dtype in floats + integers for shape in ([], [0, 3], [300, 257])
        ]

        def build():
            tensors = [tf.cast(tf.fill(shape, own()), dtype) for dtype, shape in cases]
            pairs = [(bps.push_pull(each, op=bps.Sum), bps.push_pull(each)) for each in tensors]
            assert [added.shape for added, _ in pairs] == [shape for _, shape in cases]
            return pairs

        for (dtype, shape), (added, mean) in zip(cases, evaluate(mode, build), strict=True):
            assert (added.dtype, list(np.shape(added))) == (dtype, shape)
            assert mean.dtype == (dtype if dtype in floats else tf.float64)
            assert np.all(added == total())
            assert np.all(mean == total() / bps.size())

    job.run(check)


@pytest.mark.parametrize("mode", MODES)
def test_gradients_of_push_pull_and_broadcast(job, mode):
    def check():
        def build():
            x = tf.constant([1.0, 2.0])
            with tf.GradientTape(persistent=True) as tape:
                tape.watch(x)
                ys = [bps.push_pull(x, op=bps.Sum), bps.push_pull(x), bps.broadcast(x, 1)]
                losses = [tf.reduce_sum(y * own()) for y in ys]
            return [tape.gradient(loss, x)[0] for loss in [*losses, losses[0]]]

        on_root = total() if bps.rank() == 1 else 0
        assert evaluate(mode, build) == [total(), total() / bps.size(), on_root, total()]

    job.run(check)


@on_every_rank
def test_gradient_through_a_traced_function():
    x = tf.Variable(3.0)
    for _ in range(bps.rank()):  # moves TensorFlow's own counters on some ranks
        tf.function(lambda: tf.constant(1))()
    with tf.GradientTape() as tape:
        loss = tf.function(lambda: bps.push_pull(x * x, op=bps.Sum))() * own()
    assert tape.gradient(loss, x) == 6 * total()


@on_every_rank
def test_push_pull_takes_bytepss_arguments():
    value = tf.constant([own() * 0.1])
    with pytest.warns(DeprecationWarning, match="use op="):
        assert bps.push_pull(value, "scope/", False).numpy() == pytest.approx(total() * 0.1)
    halved = bps.push_pull(value, "", None, "/CPU:0", "", bps.Compression.fp16)
    assert halved.dtype == tf.float32
    assert halved.numpy() == np.float16(halved)
    assert halved.numpy() == pytest.approx(total() * 0.1 / bps.size(), rel=2e-3)
    rows = tf.IndexedSlices(tf.ones([2]), tf.constant([bps.rank()] * 2), tf.constant([bps.size()]))
    assert bps.push_pull(rows, op=bps.Sum).numpy().tolist() == [2] * bps.size()

    with pytest.raises(ValueError, match="not both"):
        bps.push_pull(value, average=True, op=bps.Sum)
    with pytest.raises(tf.errors.InvalidArgumentError, match="only numbers and bools"):
        bps.push_pull(tf.constant("text"))


@on_every_rank
def test_named_ops_pair_whatever_order_they_are_traced_in():
    @tf.function
    def exchange():
        names = ["a", "b", "c"][:: 1 if bps.rank() else -1]
        return {name: bps.push_pull(float(ord(name)), name=name) for name in names}

    assert exchange() == {"a": 97, "b": 98, "c": 99}


@on_every_rank
def test_ops_in_loops_branches_and_nested_functions():
    @tf.function
    def inner(x):
        return bps.push_pull(x, op=bps.Sum)

    @tf.function
    def outer(odd):
        beside = bps.push_pull(1000, op=bps.Sum)
        twice = bps.push_pull(1, name="n", op=bps.Sum) - bps.push_pull(5, name="n", op=bps.Sum)
        _, looped = tf.while_loop(
            lambda turn, _: turn < 4,
            lambda turn, so_far: (turn + 1, so_far + bps.push_pull(turn, op=bps.Sum)),
            (0, 0),
        )
        branched = tf.cond(
            odd,
            lambda: bps.push_pull(10, name="either", op=bps.Sum),
            lambda: bps.push_pull(10, name="either", op=bps.Sum),
        )
        return beside, twice, looped, branched, inner(inner(tf.constant(1)))

    size = bps.size()
    for _ in range(5):
        results = outer(tf.constant(bps.rank() % 2 == 1))
        assert results == (1000 * size, -4 * size, 6 * size, 10 * size, size * size)


@pytest.mark.parametrize("in_function", [False, True])
def test_broadcast_zeroes_a_non_root_variable_unless_told_not_to(job, in_function):
    def check():
        is_root = bps.rank() == 1
        start = np.array([-0.0, 5.0] if is_root else [np.nan, np.inf], np.float32)
        broadcast = tf.function(bps.broadcast) if in_function else bps.broadcast
        for is_variable in (True, False):
            variable = tf.Variable(start)
            result = broadcast(variable, 1, is_variable=is_variable)
            assert result.numpy().tobytes() == np.array([-0.0, 5.0], np.float32).tobytes()
            left = start if is_root or not is_variable else np.zeros(2, np.float32)
            assert variable.numpy().tobytes() == left.tobytes()

    job.run(check)


@pytest.mark.parametrize("mode", MODES)
def test_broadcast_variables(job, mode):
    def check():
        def start(rank):
            return [np.full((200, 200), np.nan if rank else 1.5), rank == 0, np.int64(rank + 7)]

        if mode == "session":
            with tf.Graph().as_default(), tf.compat.v1.Session() as session:
                variables = [
                    tf.compat.v1.Variable(each, use_resource=False) for each in start(bps.rank())
                ]
                session.run(tf.compat.v1.global_variables_initializer())
                session.run(bps.broadcast_variables(variables, 0))
                values = session.run(variables)
        else:
            variables = [tf.Variable(each) for each in start(bps.rank())]
            assign = lambda: [bps.broadcast_variables(variables, 0), tf.constant(0)][1]  # noqa: E731
            evaluate(mode, assign)
            values = [variable.numpy() for variable in variables]
        assert all(np.array_equal(*pair) for pair in zip(values, start(0), strict=True))

    job.run(check)


@on_every_rank
def test_a_gradient_travels_while_back_propagation_goes_on():
    """Rank 0's back-propagation stops half-way, until the others have the last layer's result."""
    first, last = tf.Variable(2.0), tf.Variable(3.0)

    def meet():
        byteps_like.barrier()
        return np.float32(0)

    @tf.custom_gradient
    def gate(x):
        return tf.identity(x), lambda up: up + tf.numpy_function(lambda _: meet(), [up], tf.float32)

    @tf.function
    def step():
        with tf.GradientTape() as tape:
            hidden = first * own()
            loss = last * (gate(hidden) if bps.rank() == 0 else hidden)
        gradients = bps.DistributedGradientTape(tape, op=bps.Sum).gradient(loss, [first, last])
        if bps.rank() != 0:
            tf.numpy_function(lambda _: meet(), [gradients[1]], tf.float32)
        return gradients

    assert step() == [3 * total(), 2 * total()]


@pytest.mark.parametrize("mode", MODES)
def test_after_a_mismatch_among_many_ops_the_next_step_is_right(job, mode):
    def check():
        def build(step, length):
            results, carried = [], tf.fill([20_000], step)
            for index in range(12):
                if index == 6:
                    results.append(bps.push_pull(tf.ones([length]), name="odd"))
                # Some of them are ready late, or never.
                carried = tf.linalg.trace(tf.ones([60, 60]) @ tf.ones([60, 60])) * 0 + carried
                results.append(bps.push_pull(carried + index))
                carried = results[-1] - index if index % 4 == 3 else carried
            return [result[0] for result in results]

        with tf.Graph().as_default() as graph:
            feeds = [tf.compat.v1.placeholder(dtype, []) for dtype in (tf.float32, tf.int32)]
            session = tf.compat.v1.Session(graph=graph)
            in_session = session.make_callable(build(*feeds), feeds)
        run = {"eager": build, "function": tf.function(build), "session": in_session}[mode]
        given = (lambda value: value) if mode == "session" else tf.constant
        for step in (10.0, 200.0, 3000.0):
            with pytest.raises(tf.errors.FailedPreconditionError, match=r"'odd'.*\[64\].*\[49\]"):
                run(given(-1.0), given(49 if bps.rank() == 1 else 64))
            expected = [step + index for index in range(12)]
            assert run(given(step), given(64)) == [*expected[:6], 1, *expected[6:]]
        session.close()

    job.run(check)


@on_every_rank
def test_a_step_that_broke_off_on_one_rank_is_not_mixed_with_the_next():
    @tf.function
    def step(value, skips):
        # As when an executor aborts: one op has begun everywhere, and the other only on some ranks.
        return bps.push_pull(value), tf.cond(skips, lambda: value, lambda: bps.push_pull(value))

    if bps.rank() == 1:
        step(tf.constant(1.0), tf.constant(True))
    with pytest.raises(tf.errors.FailedPreconditionError, match=r"in run 1 .* in run 2 "):
        step(tf.constant(2.0), tf.constant(False))
    assert step(tf.constant(3.0), tf.constant(False)) == (3, 3)


@on_every_rank
def test_a_call_that_is_wrong_on_one_rank_fails_on_all_and_shifts_no_round():
    wrong = bps.rank() == 1
    variables = [tf.Variable(float(bps.rank())) for _ in range(3)]
    for call, text in (
        (lambda: bps.broadcast_variables(variables, 99 if wrong else 0), "root_rank must be"),
        (lambda: bps.push_pull(100.0, op="Median" if wrong else bps.Average), "op must be"),
    ):
        with pytest.raises(ValueError if wrong else tf.errors.FailedPreconditionError, match=text):
            call()
        bps.broadcast_variables(variables, 1)
        assert bps.push_pull(variables[2] + 1) == 2


@on_every_rank
def test_namesakes_in_nested_functions_and_conditionals_are_not_crossed():
    def summed(value, late_rank, name):
        def delayed(x):
            time.sleep(0.1 * (bps.rank() == late_rank))
            return x

        late = tf.numpy_function(delayed, [value], tf.float32, stateful=False)
        return bps.push_pull(late, op=bps.Sum, name=name)

    for name in (None, "loss"):
        inner = tf.function(lambda x, name=name: summed(x, 0, name))
        nested = tf.function(lambda a, b, f=inner, name=name: (summed(a, 1, name), f(b)))
        branched = tf.function(
            lambda a, b, name=name: (
                tf.cond(a > 0, lambda: summed(a, 1, name), lambda: a),
                summed(b, 0, name),
            )
        )
        for outer in (nested, branched):
            assert outer(tf.constant(1.0), tf.constant(100.0)) == (bps.size(), 100 * bps.size())


@on_every_rank
def test_ops_that_only_a_process_set_traces_do_not_shift_the_others_names():
    first = bps.add_process_set([0])

    @tf.function
    def step(x):
        if first.included():
            x = bps.push_pull(x, process_set=first)
        return bps.push_pull(x), bps.push_pull(x * 2)

    assert step(tf.constant(1.0)) == (1, 2)
    bps.remove_process_set(first)
