"""Shares out the batches of a `keras.utils.PyDataset`."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from byteps_like._keras import keras3
from byteps_like._keras.model_internals import loading_of
from byteps_like._training.data.nested import columns_of, map_arrays
from byteps_like._training.data.order_check import Fingerprints, changed_length, hash_of
from byteps_like._training.data.sharding import Pass, Sampler
from byteps_like.errors import UsageError


class ShardedBatches:
    """The data's own epoch hooks are not called: one that shuffled its samples would do so
    differently on each rank."""

    def __init__(
        self, data: Any, sample: Callable[[int, Fingerprints], Sampler], batch_size: int | None
    ) -> None:
        self._data = data
        if batch_size is not None:
            raise UsageError("a PyDataset makes its own batches; drop batch_size")
        if (count := self._length()) is None:
            raise UsageError("an endless PyDataset has no epochs to share out; give it a length")
        self.threads, self.ahead = loading_of(data)
        self.few = [self.item(index) for index in sorted({0, count // 2, count - 1}) if count]
        hashes = np.array([list(map(hash_of, columns_of(each))) for each in self.few], np.int64)
        self.sampler = sample(count, Fingerprints(hashes, lambda: hashes, self._rows))

    def item(self, index: Any) -> Any:
        batch = self._data[int(index)]
        return map_arrays(np.asarray, tuple(batch) if isinstance(batch, list) else batch)

    def indices(self, own: Pass) -> Any:
        if self._length() != (count := self.sampler.samples):
            raise UsageError(changed_length(count, self._length()))
        return own.indices(count)

    def _length(self) -> Any:
        data = self._data
        return data.num_batches if isinstance(data, keras3.PyDataset) else len(data)

    def _rows(self) -> Iterator[Any]:
        for index in range(self.sampler.samples):
            columns = columns_of(self.item(index))
            yield [list(map(hash_of, np.atleast_1d(each))) for each in columns]
