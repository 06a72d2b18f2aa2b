"""What tests of training assert on each rank."""

import contextlib
import logging
import time
import warnings

import numpy as np
import tensorflow as tf

import byteps_like as core
from byteps_like._log import logger


def assert_same_everywhere(values):
    own = [each.numpy() if hasattr(each, "numpy") else each for each in tf.nest.flatten(values)]
    first, *others = core.allgather_object(own)
    for other in others:
        np.testing.assert_equal(other, first)


def assert_ranks_differ(value):
    first, second = core.allgather_object(np.array(value))
    assert not np.array_equal(first, second)


def by_rank(*values):
    return values[core.rank()]


def through_python(function, value):
    """TensorFlow would run stateful calls in order, and fold those that have constant inputs."""
    value = tf.convert_to_tensor(value)

    def call(given, _):
        function()
        return given

    result = tf.numpy_function(call, [value, tf.random.uniform([])], value.dtype, stateful=False)
    return tf.ensure_shape(result, value.shape)


def delayed(value, seconds):
    return through_python(lambda: time.sleep(seconds), value)


@contextlib.contextmanager
def said():
    """Gives a list, which afterwards has what any rank has warned of or logged meanwhile."""
    texts, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: texts.append(record.getMessage())
    logger.addHandler(handler)
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            yield texts
            core.barrier()
            time.sleep(0.05)  # another thread compares the digests that came last
    finally:
        logger.removeHandler(handler)
    texts += [str(each.message) for each in caught if each.category is UserWarning]
    texts[:] = [text for own in core.allgather_object(texts) for text in own]


@contextlib.contextmanager
def in_silence():
    with said() as texts:
        yield
    assert not texts, texts
