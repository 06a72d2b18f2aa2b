"""The private parts of Keras that give `fit`, `evaluate` and `predict` their batches.

Checked on the same versions as `internals.py`.
"""

import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from byteps_like._keras import keras3
from byteps_like._keras.backend import Scope, backend
from byteps_like._keras.internals import (
    is_before,
    locals_of,
    private_module,
    replaces,
    with_attributes,
)
from byteps_like._keras.model_internals import build_on
from byteps_like._keras.versions import tensorflow
from byteps_like.errors import UsageError

# Since 3.11 an epoch's iterator gives the last step of a group, after its first.
_NUMBERS_OF_A_STEP = 1 if is_before(3, 11) else 2


class Feed:
    """What gives a running `fit` or `evaluate` its batches, from that call's local variables."""

    def __init__(self, known: Mapping[str, Any]) -> None:
        self._epochs: Any = known.get("epoch_iterator")  # Keras 3's
        self._handler = known.get("data_handler")  # tf_keras's
        self.is_current, self.is_legacy = self._epochs is not None, self._handler is not None
        self._to_skip = 0, False

    @property
    def dataset(self) -> Any:
        """The data set that Keras made of the input. None in a v1 graph and most strategies."""
        found = getattr(self._epochs, "_distributed_dataset", getattr(self._handler, "_dataset", 0))
        return found if backend.data.is_dataset(found) and backend.is_eager() else None

    def steps(self) -> int | None:
        """The most steps that an epoch has, if Keras knows that."""
        steps = getattr(self._epochs, "num_batches", getattr(self._handler, "inferred_steps", None))
        return None if steps is None else int(steps)

    def steps_at_once(self) -> int:
        if self._handler is not None:
            return int(self._handler._steps_per_execution.numpy())
        return int(getattr(self._epochs, "steps_per_execution", 1))

    def forget_length(self) -> None:
        """Lets a later epoch have another length than the first had."""
        if self._epochs is not None:
            self._epochs._num_batches = None
            self.fetch_outside_graph()
        elif self._handler is not None:
            self._handler._inferred_steps = self._handler._infer_steps(
                self._handler._steps_per_epoch, self._handler._dataset
            )

    def end_after(self, steps: int) -> None:
        """Ends this epoch of tf_keras's."""
        vars(self._handler)["_inferred_steps"] = steps

    def batches(self) -> Any:
        """What Keras iterates over, as its step takes the batches."""
        return self.dataset if self._epochs is None else self._epochs._get_iterator()

    def fetch_before_steps(self) -> None:
        """For data whose epochs may be empty, which Keras on JAX cannot cope with."""

    def fetch_outside_graph(self) -> None:
        """Before 3.16 a step fetches its own batch, and if there is none, a part of it still runs.

        That would advance the optimizer's count, and the metrics' count of samples.
        """
        if self.is_current and is_before(3, 16) and backend.name == "tensorflow":
            self._epochs._enumerate_iterator = self._steps_with_fetching

    def _steps_with_fetching(self) -> Iterator[Any]:
        is_single = self._epochs.steps_per_execution == 1  # several look before each step
        for *places, iterator in self._steps_of_epoch():
            yield *places, _next_batch_of(iterator) if is_single else iterator

    def skip_steps(self, skipped: int, reads_them: bool) -> None:
        """Begins Keras 3's next epoch at that step. Unless it `reads_them`, the data does too."""
        self._to_skip = skipped, reads_them
        vars(self._epochs).setdefault("_enumerate_iterator", self._steps_of_epoch)

    def _steps_of_epoch(self) -> Iterator[Any]:
        (skipped, reads_them), self._to_skip = self._to_skip, (0, False)
        at_once = self._epochs.steps_per_execution
        steps = type(self._epochs)._enumerate_iterator(self._epochs)
        for *_, iterator in itertools.islice(steps, skipped // at_once):
            if reads_them:
                self._read_group(iterator, at_once)
        ahead = 0 if reads_them else skipped % at_once
        for *places, iterator in steps:
            yield *(each + ahead for each in places), iterator

    def _read_group(self, iterator: Any, steps: int) -> None:
        for _ in range(steps):
            iterator.get_next_as_optional()

    def replace(self, dataset: Any) -> None:
        """Replaces the data set by one that has the same elements."""
        name = "_dataset" if self._epochs is None else "_distributed_dataset"
        setattr(self._epochs or self._handler, name, dataset)

    def replaced(self, dataset: Any) -> Scope:
        """A scope in which Keras goes through `dataset` to its end, a step at a time."""
        if self._epochs is not None:
            self.fetch_outside_graph()
            unlimited = {"_num_batches": None, "steps_per_epoch": None, "steps_per_execution": 1}
            return with_attributes(self._epochs, _distributed_dataset=dataset, **unlimited)
        unknown = {"_inferred_steps": None, "_infer_steps": lambda *_: None}
        return with_attributes(self._handler, _dataset=dataset, **unknown)


def _next_batch_of(iterator: Any) -> Iterator[Any]:
    """Fetches as Keras 3.16 does, once the step asks."""
    if not (optional := iterator.get_next_as_optional()).has_value():
        raise tensorflow().errors.OutOfRangeError(None, None, "End of sequence")
    yield optional.get_value()


class _PythonFeed(Feed):
    """On JAX and PyTorch, Keras takes its batches from a Python iterator."""

    @property
    def dataset(self) -> Any:
        adapter = self._epochs.data_adapter
        if (own := getattr(adapter, "own_data", None)) is not None:
            return own
        return backend.data.from_python(self._stock_batches, length=adapter.num_batches)

    def batches(self) -> Any:
        return backend.data.from_python(self._stock_batches)

    def _stock_batches(self) -> Iterator[Any]:
        yield from type(self._epochs)._get_iterator(self._epochs)

    def fetch_before_steps(self) -> None:
        if backend.name == "jax":
            self._epochs._enumerate_iterator = self._steps_of_epoch

    def _steps_of_epoch(self) -> Iterator[Any]:
        steps = super()._steps_of_epoch()
        return self._with_batches_at_hand(steps) if backend.name == "jax" else steps

    def _with_batches_at_hand(self, steps: Iterator[Any]) -> Iterator[Any]:
        """Begins no step that lacks a batch, since Keras would lose the model's state in it."""
        has_stepped = False
        for *places, iterator in steps:
            fetched = []
            with self._epochs.catch_stop_iteration():
                fetched.append(next(iterator))
            if not fetched:
                break
            has_stepped = True
            yield *places, itertools.chain(fetched, iterator)
        if not has_stepped:
            yield from _idle_step()

    def _read_group(self, iterator: Any, steps: int) -> None:
        utilities = private_module("trainers.data_adapters.data_adapter_utils")
        is_stacked = backend.name == "jax" and hasattr(utilities, "super_batch_iterator")
        for _ in itertools.islice(iterator, 1 if is_stacked else steps):
            pass

    def replace(self, dataset: Any) -> None:
        self._epochs._get_iterator = dataset.__iter__

    def replaced(self, dataset: Any) -> Scope:
        """It reads `dataset` between the steps, where the model's variables may be touched."""
        adapter, model = self._epochs.data_adapter, locals_of("evaluate")["self"]

        def steps() -> Iterator[Any]:
            adapter.on_epoch_begin()
            for step, batch in enumerate(dataset):
                if step == 0:
                    build_on(model, batch)  # a rank without data has borrowed this batch
                yield *[step] * _NUMBERS_OF_A_STEP, iter([batch])
            adapter.on_epoch_end()

        return with_attributes(self._epochs, _enumerate_iterator=steps, steps_per_execution=1)


def feed_of(known: Mapping[str, Any]) -> Feed:
    is_in_python = backend.name != "tensorflow" and "epoch_iterator" in known
    return (_PythonFeed if is_in_python else Feed)(known)


def _idle_step() -> Iterator[Any]:
    """A step that does nothing and tells no callback. On JAX `fit` needs one step's logs."""
    known = locals_of("fit")
    model = known["self"]
    deaf = dict.fromkeys(("on_train_batch_begin", "on_train_batch_end"), lambda *_: None)
    logs = model.get_metrics_result()
    with (
        with_attributes(model, train_function=lambda state, _: (logs, state)),
        with_attributes(known["callbacks"], **deaf),
    ):
        yield *[0] * _NUMBERS_OF_A_STEP, iter(())


def _as_tensor_or_none(value: Any) -> Any:
    return None if value is None else backend.math.convert_to_tensor(value)


def accept_as_data(kind: type) -> None:
    """Makes Keras on JAX or PyTorch take the data sets of this class, from `data/plain.py`."""
    adapters = private_module("trainers.data_adapters")
    utilities = private_module("trainers.data_adapters.data_adapter_utils")

    class Adapter(adapters.GeneratorDataAdapter):  # type: ignore[name-defined]
        def __init__(self, data: Any, class_weight: Any) -> None:
            def weigh(targets: Any) -> Any:
                return utilities.class_weight_to_sample_weights(targets, class_weight)

            self.own_data, self.has_built = data, False
            self.generator = functools.partial(data.for_keras, class_weight and weigh)

        def get_torch_dataloader(self) -> Iterator[Any]:
            """Not a DataLoader, which would draw from PyTorch's generator in each epoch."""
            convert = functools.partial(backend.nest.map_structure, _as_tensor_or_none)
            return map(convert, self.generator())

        @property
        def num_batches(self) -> int | None:
            return None if (length := self.own_data.cardinality()) < 0 else int(length)

    @replaces(adapters, "get_data_adapter")
    def adapter_for(
        stock: Any, x: Any, y: Any = None, sample_weight: Any = None, **more: Any
    ) -> Any:
        if not isinstance(x, kind):
            return stock(x, y, sample_weight, **more)
        if y is not None or sample_weight is not None:
            raise UsageError("give the targets and the sample weights as a part of the data set")
        return Adapter(x, more.get("class_weight"))

    def build(stock: Any, model: Any, iterator: Any = None, data_batch: Any = None) -> None:
        """Keras would take the first batch, on just those ranks that have something to build."""
        adapter = getattr(iterator, "data_adapter", None)
        if not isinstance(adapter, Adapter):
            stock(model, iterator=iterator, data_batch=data_batch)
        elif not adapter.has_built and (batch := adapter.own_data.batch_to_build_on()) is not None:
            adapter.has_built = True
            stock(model, data_batch=batch)

    for name in ("_symbolic_build", "_maybe_symbolic_build"):
        if hasattr(keras3.Model, name):
            replaces(keras3.Model, name)(build)


def warn_only_of_missing_steps() -> None:
    """Before 3.16 Keras warns that "your input ran out" at the end of any data of unknown length.

    Evened data has such an end in every epoch, and so has every pass of `evaluate` and `predict`.
    """
    if not is_before(3, 16):
        return

    @replaces(private_module("trainers.epoch_iterator").EpochIterator, "_interrupted_warning")
    def warn(stock: Any, epochs: Any) -> None:
        if epochs.steps_per_epoch:
            stock(epochs)
