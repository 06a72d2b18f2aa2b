"""`shard_data` for files, as a tf.data pipeline."""

import functools
import itertools
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from byteps_like._training.data.file_sharding import GROUP, FileSharder, Split
from byteps_like._training.data.files import FileSystem, listed_files
from byteps_like._training.data.nested import as_arrays
from byteps_like._training.data.order_check import Fingerprints
from byteps_like.errors import UsageError
from byteps_like.tensorflow._data.even_data import EvenDataset, Source, refuse_in_v1_graphs
from byteps_like.tensorflow._data.fingerprints import examine
from byteps_like.tensorflow._data.python_data import as_element, generated, in_windows, specs_of
from byteps_like.tensorflow._data.tf_data_internals import shuffled
from byteps_like.tensorflow._ops.graphs import Tensor, no_autograph

_gfile = tf.io.gfile
_REMOTE = FileSystem(
    _gfile.glob, lambda path: _gfile.stat(path).length, _gfile.isdir, _gfile.walk, tf.errors.OpError
)
_COUNTED_AT_ONCE = 64
_RECORDS_THAT_TELL_THE_SHAPE = 16


def of_files(files: Any, read: Any, buffer_size: int, **terms: Any) -> EvenDataset:
    refuse_in_v1_graphs("shard_data with read=")
    if not callable(read):
        raise TypeError(f"read must be a function of a file's name, not a {type(read).__name__}")
    if isinstance(files, tf.data.Dataset):
        files = sorted(files.as_numpy_iterator())  # list_files shuffles, on each rank differently
    source = _Files(files.numpy() if tf.is_tensor(files) else files, read, terms)
    return EvenDataset(source.records(buffer_size), source, source.sharder)


class _Files:
    def __init__(self, files: Any, read: Callable[[str], Any], terms: dict[str, Any]) -> None:
        self._read = read
        self._spec: Any = None
        listed = listed_files(files, _REMOTE)
        self.sharder = FileSharder(listed, lambda p: iter(self._open(p)), self._examine, **terms)
        self.policy = self.sharder.policy
        self._split = Split([], None)  # the one that the pipeline reads next
        self._splits = weakref.WeakValueDictionary[int, Split]()  # those being read, by their id
        self._spec = self._first_spec()

    def epoch(self, own: Any, records_a_step: int | None) -> Iterator[Any]:
        def read(split: Split) -> Iterator[Any]:
            self._split = split  # the pipeline has taken it by the time that an element comes
            yield from own

        if self.policy.is_exact:
            return self.sharder.as_it_is(read)
        return self.sharder.evened(read, records_a_step)

    def look(self, own: Any) -> Any:
        self._split = Split(self.sharder.first_paths(), None)
        return next(iter(own))

    def following(self, own: Any) -> Source:
        return self

    def records(self, buffer_size: int) -> Any:
        def count(split: Any, records: Any) -> None:
            if (own := self._splits.get(int(split))) is not None:
                own.records += int(records)

        def read_group(files: Any, plan: Tensor) -> Any:
            # tf.data's optimizer crashes on a count that is a later output of tf.unstack.
            split, seed, shuffles, part, parts = (plan[place] for place in range(5))
            at_once, buffer = (tf.where(shuffles > 0, np.int64(n), 1) for n in (GROUP, buffer_size))
            mixed = files.interleave(no_autograph(lambda file: file.shard(parts, part)), at_once)

            def counted(records: Tensor) -> Any:
                return tf.numpy_function(count, [split, records], [])

            return in_windows(shuffled(mixed, buffer, seed), _COUNTED_AT_ONCE, counted)

        signature = (
            tf.data.DatasetSpec(tf.data.DatasetSpec(self._spec)),
            tf.TensorSpec([5], tf.int64),
        )
        groups = tf.data.Dataset.from_generator(self._groups, output_signature=signature)
        return groups.flat_map(no_autograph(read_group))

    def _groups(self) -> Iterator[Any]:
        split = self._splits[id(self._split)] = self._split
        for paths, seed in split.groups():
            files = list(map(self._open, paths))  # they stay alive here while they are read
            plan = [id(split), seed or 0, seed is not None, split.part, split.parts]
            singles = map(tf.data.Dataset.from_tensors, files)
            yield functools.reduce(tf.data.Dataset.concatenate, singles), np.array(plan, np.int64)

    def _first_spec(self) -> Any:
        for path in self.sharder.first_paths():
            content = self._content(path)
            if isinstance(content, tf.data.Dataset):
                return content.element_spec
            records = itertools.islice(content, _RECORDS_THAT_TELL_THE_SHAPE)
            if firsts := list(map(as_element, records)):
                return specs_of(firsts, is_batch=False)
        raise UsageError("read gives no record for any of the files")

    def _content(self, path: str) -> Any:
        """A data set, or an iterable of records."""
        content = self._read(path)
        if not isinstance(content, tuple | Mapping | np.ndarray):
            return content
        arrays = as_arrays(content)[0]
        specs = specs_of([arrays])
        typed = tf.nest.map_structure(lambda a, spec: tf.constant(a, spec.dtype), arrays, specs)
        return tf.data.Dataset.from_tensor_slices(typed)

    def _open(self, path: str) -> Any:
        content = self._content(path)
        if self._spec is None:  # `_first_spec` is still looking for a file with records
            return content
        if not isinstance(content, tf.data.Dataset):
            unread = [content]

            def begin() -> Iterator[Any]:
                return map(as_element, unread.pop() if unread else self._content(path))

            return generated(begin, self._spec)
        if not tf.data.DatasetSpec(self._spec).is_compatible_with(content):
            raise UsageError(
                f"the records of {path!r} are {content.element_spec}, but another file's are "
                f"{self._spec}; have read give all the same types and shapes"
            )
        return content

    def _examine(self, path: str) -> Fingerprints:
        return examine(lambda: self._open(path)).fingerprints
