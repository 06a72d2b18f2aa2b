"""Every op and gradient, against one process. The process set makes each layout two sizes."""

import numpy as np
import pytest
import tensorflow as tf

import byteps_like.horovod.tensorflow as hvd
from support import reference
from support.jobs import on_every_rank
from support.reference import block, splits_of, values
from tensorflow_api.modes import MODES, evaluate


def in_every_mode_and_set(body):
    @pytest.mark.parametrize("mode", MODES)
    def test(job, mode):
        def check():
            with reference.process_sets() as sets:
                for members in sets:
                    body(mode, members)

        job.run(check)

    return test


def with_gradient(mode, collective, own, upstream):
    """The result, and the input's gradient when `upstream` arrives for it."""

    def build():
        x = tf.constant(own)
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = collective(x)
        assert y.shape[1:] == own.shape[1:]
        return y, tape.gradient(y, x, tf.constant(upstream))

    return evaluate(mode, build)


def assert_close(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        assert np.shape(result) == np.shape(wanted)
        np.testing.assert_allclose(result, wanted, rtol=1e-6, atol=1e-6)


@in_every_mode_and_set
def test_allreduce(mode, members):
    me = members.rank()
    xs, gs = ([values(rank, salt=salt) for rank in members.ranks] for salt in (0, 1))
    reductions = dict(reference.REDUCTIONS)
    if members is hvd.global_process_set and hvd.size() != 3:
        reductions["Adasum"] = reference.adasum
    for name, reduce in reductions.items():
        options = {"op": getattr(hvd, name), "prescale_factor": 0.5, "postscale_factor": 3}
        results = with_gradient(
            mode, lambda x, o=options: hvd.allreduce(x, process_set=members, **o), xs[me], gs[me]
        )
        assert_close(results, [3 * reduce([each / 2 for each in given]) for given in (xs, gs)])


@in_every_mode_and_set
def test_allgather(mode, members):
    me, rows = members.rank(), [rank * 2000 for rank in members.ranks]
    xs = [values(rank, (count, 3)) for rank, count in zip(members.ranks, rows, strict=True)]
    gs = [values(rank, (sum(rows), 3), salt=1) for rank in members.ranks]
    results = with_gradient(mode, lambda x: hvd.allgather(x, process_set=members), xs[me], gs[me])
    assert_close(results, [np.concatenate(xs), block(np.mean(gs, 0), rows, me)])


@in_every_mode_and_set
def test_broadcast(mode, members):
    me, root = members.rank(), members.ranks[-1]
    xs, gs = ([values(rank, salt=salt) for rank in members.ranks] for salt in (0, 1))
    results = with_gradient(
        mode, lambda x: hvd.broadcast(x, root, process_set=members), xs[me], gs[me]
    )
    assert_close(results, [xs[-1], np.mean(gs, 0) * (hvd.rank() == root)])

    with tf.Graph().as_default() if mode == "session" else tf.init_scope():
        twins = [tf.Variable(own, name="twin") for own in (xs[me], hvd.rank() == root)]
        if mode == "session":
            with tf.compat.v1.Session() as session:
                session.run(tf.compat.v1.global_variables_initializer())
                returned = session.run(hvd.broadcast_(twins, root, process_set=members))
                twins = session.run(twins)
        else:
            returned = evaluate(mode, lambda: hvd.broadcast_(twins, root, process_set=members))
    assert_close([*returned, *map(np.array, twins)], [xs[-1], True] * 2)


@in_every_mode_and_set
def test_alltoall(mode, members):
    me, ranks = members.rank(), members.ranks
    xs, sent = [values(rank, (9, 3)) for rank in ranks], [splits_of(rank, ranks) for rank in ranks]
    taken = np.transpose(sent).tolist()
    gs = [values(rank, (sum(taken[i]), 3), salt=1) for i, rank in enumerate(ranks)]
    results = with_gradient(
        mode, lambda x: hvd.alltoall(x, sent[me], process_set=members)[0], xs[me], gs[me]
    )
    unsent = np.zeros((9 - sum(sent[me]), 3))
    forth = [block(x, splits, me) for x, splits in zip(xs, sent, strict=True)]
    back = [block(g, splits, me) for g, splits in zip(gs, taken, strict=True)]
    assert_close(results, [np.concatenate(forth), np.concatenate([*back, unsent])])

    def build():
        evenly = hvd.alltoall([hvd.rank()] * len(ranks), process_set=members)
        return evenly, hvd.alltoall(xs[me] > 1, sent[me], process_set=members)[1]

    evenly, counts = evaluate(mode, build)
    assert (evenly.tolist(), counts.tolist(), counts.dtype) == (ranks, taken[me], np.int32)


@in_every_mode_and_set
def test_reducescatter(mode, members):
    me, size = members.rank(), members.size()
    xs, gs = [values(rank) for rank in members.ranks], np.array_split(values(0, salt=1), size)
    for op, count in ((hvd.Sum, size), (hvd.Average, 1)):
        options = {"op": op, "prescale_factor": 0.5, "postscale_factor": 3, "process_set": members}
        results = with_gradient(
            mode, lambda x, o=options: hvd.reducescatter(x, **o), xs[me], gs[me]
        )
        whole = 1.5 * count * np.mean(xs, 0)
        assert_close(results, [np.array_split(whole, size)[me], 1.5 * count * np.concatenate(gs)])


@in_every_mode_and_set
def test_grouped_forms_with_an_unused_output(mode, members):
    size, own, total = members.size(), hvd.rank() + 1.0, sum(members.ranks) + members.size()

    def build():
        xs = [tf.fill([size], tf.constant(own * scale, tf.float64)) for scale in (1, 10)]
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(xs)
            groups = [
                hvd.grouped_allreduce(xs, op=hvd.Sum, process_set=members),
                hvd.grouped_allgather(xs, process_set=members),
                hvd.grouped_reducescatter(xs, op=hvd.Sum, process_set=members),
            ]
            losses = [tf.reduce_sum(group[1]) for group in groups]
        return losses, [tape.gradient(loss, xs) for loss in losses]

    losses, gradients = evaluate(mode, build)
    assert losses == [10 * total * size, 10 * total * size, 10 * total]
    assert np.array(gradients)[..., 0].tolist() == [[0, size], [0, 1], [0, size]]


@in_every_mode_and_set
def test_sparse_tensors_beside_dense_ones(mode, members):
    def rows(rank, height):
        indices = [rank, 0, 0][: rank + 1]
        return tf.IndexedSlices(tf.ones([len(indices), 2]), tf.constant(indices), [height, 2])

    def build():
        mixed = [tf.ones(3), rows(hvd.rank(), 5), tf.ones(2), rows(hvd.rank(), 9)]
        results = hvd.grouped_allreduce(mixed, process_set=members)
        assert [isinstance(each, tf.IndexedSlices) for each in results] == [False, True] * 2
        return [tf.convert_to_tensor(each) for each in results], results[1].indices

    dense, indices = evaluate(mode, build)
    means = [np.mean([tf.convert_to_tensor(rows(r, h)) for r in members.ranks], 0) for h in (5, 9)]
    assert_close(dense, [np.ones(3), means[0], np.ones(2), means[1]])
    assert indices.tolist() == [i for rank in members.ranks for i in [rank, 0, 0][: rank + 1]]


@pytest.mark.parametrize("mode", MODES)
def test_queries_and_objects(job, mode):
    def check():
        def build():
            assert hvd.broadcast_object_fn(1)({"from": hvd.rank()}) == {"from": 1}
            assert hvd.allgather_object(hvd.rank()) == list(range(hvd.size()))
            of_sets = [(hvd.size_op(n), hvd.process_set_included_op(n)) for n in (0, 1, 7)]
            return hvd.rank_op(), hvd.local_rank_op(), hvd.local_size_op(), of_sets

        with reference.process_sets():
            of_sets = [(hvd.size(), 1), (hvd.size() - 1, hvd.rank() != 1), (-3, -3)]
            assert evaluate(mode, build) == (
                hvd.rank(),
                hvd.local_rank(),
                hvd.local_size(),
                of_sets,
            )

    job.run(check)


@pytest.mark.parametrize("mode", MODES)
def test_join_and_barrier(job, mode):
    def check():
        def steps():
            """Rank 0 joins before any step."""
            rows = tf.IndexedSlices(tf.ones([1]), tf.constant([1]), tf.constant([2]))
            sums = [
                (hvd.allreduce(4, op=hvd.Sum), tf.convert_to_tensor(hvd.allreduce(rows))[1])
                for _ in range(hvd.rank())
            ]
            with tf.control_dependencies(tf.nest.flatten(sums) if mode == "session" else []):
                last = hvd.join()
            with tf.control_dependencies([last] if mode == "session" else []):
                met = hvd.barrier()
            with tf.control_dependencies([met] if mode == "session" else []):
                return sums, last, hvd.allreduce(1, op=hvd.Sum, name="after")

        sums, last, after = evaluate(mode, steps)
        present = [hvd.size() - 1 - step for step in range(hvd.rank())]
        assert_close(sums, [(4 * count, count / hvd.size()) for count in present])
        assert (last, last.dtype, after) == (hvd.size() - 1, np.int32, hvd.size())

    job.run(check)


@on_every_rank
def test_the_mean_of_integers_is_exact_and_truncated():
    size = hvd.size()
    for dtype in (tf.int8, tf.uint8, tf.int16, tf.int32, tf.uint32, tf.int64, tf.uint64):

        def own(rank, dtype=dtype):
            return [dtype.max - rank, dtype.min + rank, 3 * rank] * 2 * size

        sums = map(sum, zip(*map(own, range(size)), strict=True))
        means = [total // size if total >= 0 else -(-total // size) for total in sums]
        tensor = tf.constant(own(hvd.rank()), dtype)
        assert hvd.allreduce(tensor).numpy().tolist() == means
        assert hvd.reducescatter(tensor).numpy().tolist() == means[:6]
    assert hvd.allreduce(-3, op=hvd.Sum, prescale_factor=0.5) == -size
