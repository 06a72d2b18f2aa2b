"""`shard_data` as a tf.data pipeline."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.data.ops import dataset_ops, iterator_ops, shuffle_op

from byteps_like._arguments import whole_number
from byteps_like._sharding import Sampler, as_arrays, map_arrays
from byteps_like.errors import UsageError
from byteps_like.tensorflow._graphs import Tensor, plain_python
from byteps_like.tensorflow._kerases import legacy_keras

_KERAS_BATCH_SIZE = 32


class ShardedDataset(tf.data.Dataset):
    """A rank's share. It knows its length and its progress, also after the methods below."""

    def __init__(self, inner: Any, sampler: Sampler, step: int, **shape: bool) -> None:
        self._inner, self.sampler = inner, sampler
        self.step = step  # samples in an element
        self._shape = shape  # `whole` if a short last batch is dropped, `endless` if it repeats
        super().__init__(inner._variant_tensor)

    def set_epoch(self, epoch: int) -> None:
        """Makes the next iteration that epoch. `fit` does this by itself."""
        self.sampler.set_epoch(epoch)

    def steps(self, offset: int = 0) -> int:
        """In an epoch, from there on."""
        whole, rest = divmod(self.sampler.length(offset), self.step)
        return whole + (rest > 0 and not self._shape.get("whole"))

    def count_steps(self, steps: int, runs_on: bool = False) -> None:
        """`runs_on` if the consumer will not say when an epoch has ended."""
        self.sampler.took(steps)
        if (runs_on or self._shape.get("endless")) and self.steps(
            self.sampler.position.offset
        ) == 0:
            self.sampler.finish_epoch()

    def cardinality(self) -> Tensor:
        """Only Python knows it, so that a resumed epoch may be shorter."""
        endless = self._shape.get("endless")
        return tf.constant(tf.data.INFINITE_CARDINALITY if endless else self.steps(), tf.int64)

    def __iter__(self) -> Any:
        return _Following(self) if tf.executing_eagerly() else super().__iter__()

    @property
    def element_spec(self) -> Any:
        return self._inner.element_spec

    def map(self, *args: Any, **kwargs: Any) -> Any:
        return self._then(super().map(*args, **kwargs))

    def prefetch(self, *args: Any, **kwargs: Any) -> Any:
        return self._then(super().prefetch(*args, **kwargs))

    def with_options(self, *args: Any, **kwargs: Any) -> Any:
        return self._then(super().with_options(*args, **kwargs))

    def batch(self, *args: Any, **kwargs: Any) -> Any:
        return self._batched(super().batch(*args, **kwargs))

    def padded_batch(self, *args: Any, **kwargs: Any) -> Any:
        return self._batched(super().padded_batch(*args, **kwargs))

    def repeat(self, count: Any = None, name: str | None = None) -> Any:
        repeated = super().repeat(count, name)
        return self._then(repeated, endless=True) if count is None else repeated

    def _inputs(self) -> list[Any]:
        return [self._inner]

    def _then(self, dataset: Any, factor: int = 1, **shape: bool) -> Any:
        return ShardedDataset(dataset, self.sampler, self.step * factor, **self._shape | shape)

    def _batched(self, dataset: Any) -> Any:
        if self._shape or not tf.executing_eagerly():
            return dataset  # its batches may span epochs
        return self._then(dataset, int(dataset._batch_size), whole=bool(dataset._drop_remainder))


class _Following(iterator_ops.OwnedIterator):
    """Tells the sampler what a Python loop has had. Keras takes its batches in another way."""

    def __init__(self, dataset: ShardedDataset) -> None:
        super().__init__(dataset)
        self._followed, self._has_begun, self._has_ended = dataset, False, False

    def __next__(self) -> Any:
        dataset, sampler = self._followed, self._followed.sampler
        if sampler.is_exact or self._has_ended or not tf.executing_eagerly():
            return super().__next__()
        if not self._has_begun:
            self._has_begun = True
            sampler.follow(dataset.step)
        try:
            element = super().__next__()
        except StopIteration:
            self._has_ended = True
            sampler.finish_epoch()
            raise
        dataset.count_steps(1)
        return element


@plain_python
def make_shard(
    data: Any, seed: int, remainder: str, batch_size: int | None, shuffle: bool, buffer_size: int
) -> ShardedDataset:
    if batch_size is not None:
        batch_size = whole_number("batch_size", batch_size, 1)
    sample = functools.partial(Sampler, seed=seed, remainder=remainder, shuffle=shuffle)
    if isinstance(data, tf.data.Dataset):
        shard = _of_dataset(data, sample, whole_number("buffer_size", buffer_size, 1))
        return shard if batch_size is None else shard.batch(batch_size)
    legacy = legacy_keras()
    if isinstance(data, keras.utils.PyDataset) or (
        legacy and isinstance(data, legacy.utils.Sequence)
    ):
        if batch_size is not None:
            raise UsageError("a PyDataset makes its own batches; drop batch_size")
        return _of_batches(data, sample)
    return _of_arrays(data, sample, batch_size or _KERAS_BATCH_SIZE)


def samplers_in(data: Any) -> set[Sampler]:
    return {each.sampler for each in _stages(data) if isinstance(each, ShardedDataset)}


def _stages(data: Any) -> Iterator[Any]:
    if isinstance(data, tf.data.Dataset):
        yield data
        for each in data._inputs():
            yield from _stages(each)


def _for_each_pass(begin: Callable[[], Any], expand: Callable[[Tensor], Any]) -> Any:
    """`begin` is called when an iteration takes its first element, and gives an int64 vector."""

    def body(_: Tensor) -> Any:
        return expand(tf.ensure_shape(tf.numpy_function(begin, [], tf.int64), [None]))

    return tf.data.Dataset.range(1).flat_map(plain_python(body))


def _of_arrays(data: Any, sample: Callable[[int], Sampler], batch_size: int) -> ShardedDataset:
    arrays, samples = as_arrays(data)
    sampler, flat = sample(samples), tf.nest.flatten(arrays)
    specs = _specs_of([map_arrays(lambda each: each[:1], arrays)])
    rows = _for_each_pass(
        lambda: sampler.begin_pass().indices(samples),
        lambda indices: tf.data.Dataset.from_tensor_slices(indices).batch(batch_size),
    )
    # Only a batch at a time is copied, so the arrays may be larger than memory.
    batches = rows.map(_loader(lambda places: [each[places] for each in flat], specs))
    return ShardedDataset(batches.prefetch(2), sampler, batch_size)


def _of_batches(data: Any, sample: Callable[[int], Sampler]) -> ShardedDataset:
    """The items are whole batches. The data set's own epoch hooks are not called: one that shuffled
    its samples would do so differently on each rank."""
    count = data.num_batches if isinstance(data, keras.utils.PyDataset) else len(data)
    if count is None:
        raise UsageError("an endless PyDataset has no epochs to share out; give it a length")
    sampler = sample(count)

    def item(index: Any) -> Any:
        batch = data[int(index)]
        return map_arrays(np.asarray, tuple(batch) if isinstance(batch, list) else batch)

    specs = _specs_of([item(index) for index in sorted({0, count // 2, count - 1})])
    indices = _for_each_pass(
        lambda: sampler.begin_pass().indices(count), tf.data.Dataset.from_tensor_slices
    )
    threads = max(getattr(data, "_workers", 1), 1)
    batches = indices.map(_loader(lambda index: tf.nest.flatten(item(index)), specs), threads, True)
    return ShardedDataset(batches.prefetch(getattr(data, "_max_queue_size", 2)), sampler, 1)


def _specs_of(batches: list[Any]) -> Any:
    """An axis that differs between the batches may have any length, as in Keras."""

    def spec(*arrays: Any) -> Any:
        sizes = zip(*(each.shape[1:] for each in arrays), strict=True)
        shape = [None, *(each[0] if len(set(each)) == 1 else None for each in sizes)]
        dtype = arrays[0].dtype
        if dtype.kind in "OSU":
            return tf.TensorSpec(shape, tf.string)
        return tf.TensorSpec(shape, keras.config.floatx() if dtype == np.float64 else dtype)

    return tf.nest.map_structure(spec, *batches)


def _loader(load: Callable[[Any], list[Any]], specs: Any) -> Any:
    flat = tf.nest.flatten(specs)

    def typed(key: Any) -> list[Any]:
        pairs = zip(load(key), flat, strict=True)
        return [np.asarray(array, spec.dtype.as_numpy_dtype) for array, spec in pairs]

    def read(key: Tensor) -> Any:
        tensors = tf.nest.flatten(tf.numpy_function(typed, [key], [each.dtype for each in flat]))
        shaped = map(tf.ensure_shape, tensors, [each.shape for each in flat])
        return tf.nest.pack_sequence_as(specs, list(shaped))

    return plain_python(read)


def _of_dataset(data: Any, sample: Callable[[int], Sampler], buffer_size: int) -> ShardedDataset:
    _check_order(data)
    count = int(data.cardinality())
    if count == tf.data.INFINITE_CARDINALITY:
        raise UsageError(
            "an endless data set has no epochs to share out; repeat() after shard_data"
        )
    if count == tf.data.UNKNOWN_CARDINALITY:
        count = int(data.reduce(tf.constant(0, tf.int64), plain_python(lambda n, _: n + 1)))
    sampler = sample(count)

    def begin() -> Any:
        own = sampler.begin_pass()
        # A buffer of one keeps the order.
        buffer = 1 if own.seed is None else min(buffer_size, count)
        return np.array([own.seed or 0, buffer, own.first, own.stride, own.length], np.int64)

    def expand(plan: Tensor) -> Any:
        # tf.data's optimizer crashes on a count that is a later output of an op, as of tf.unstack.
        seed, buffer, first, stride, length = (plan[place] for place in range(5))
        # Dataset.shuffle would mix in the process's global seed, which may differ by rank.
        variant = tf.raw_ops.ShuffleDataset(
            input_dataset=data._variant_tensor,
            buffer_size=buffer,
            seed=seed,
            seed2=1,
            reshuffle_each_iteration=False,
            **data._flat_structure,
        )
        order = dataset_ops._VariantDataset(variant, data.element_spec)
        return order.repeat().skip(first).shard(stride, 0).take(length)

    return ShardedDataset(_for_each_pass(begin, expand), sampler, 1)


def _check_order(data: Any) -> None:
    for stage in _stages(data):
        if isinstance(stage, ShardedDataset):
            raise UsageError("this data set is sharded already")
        is_loose = getattr(stage, "_deterministic", None) == "false"
        if (
            isinstance(stage, shuffle_op._ShuffleDataset)
            or is_loose
            or data.options().deterministic is False
        ):
            raise UsageError(
                "the data set's order could differ between ranks, which would give some samples to "
                "two. shard_data shuffles by itself: drop shuffle() and deterministic=False before "
                "it, and give list_files shuffle=False"
            )
