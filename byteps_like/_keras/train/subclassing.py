"""What all wrapped Keras optimizers have in common."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

from byteps_like._core.process_sets import ProcessSet
from byteps_like._keras.attributes import layers_of
from byteps_like._keras.backend import backend
from byteps_like._keras.model_internals import is_fit_failing
from byteps_like._keras.optimizer_internals import IS_PLAIN_COPY
from byteps_like._keras.train.updates import Updates
from byteps_like._training.backend import Tensor

Pairs = list[tuple[Tensor, Any]]


class Distributed:
    """A mixin for the optimizer that the user holds, which may pass the work on to an inner one."""

    _updates: Updates

    @property
    def process_set(self) -> ProcessSet:
        return self._updates.pipeline.reduction.process_set

    @property
    def scale_local_gradients(self) -> bool:
        return self._updates.pipeline.scale_local_gradients

    @backend.untraced
    def register_local_var(self, var: Any) -> None:
        """Keeps the variable's gradient on this rank."""
        self._updates.pipeline.register_local(var)

    def _reduced(self, pairs: Pairs, tape: Any = None) -> Pairs:
        gradients, variables = unzipped(pairs)
        reduced = self._updates.after_computing(gradients, variables, tape)
        return list(zip(reduced, variables, strict=True))

    def _prepared(self, pairs: Any) -> Pairs:
        gradients, variables = unzipped(pairs)
        reduced = self._updates.before_applying(gradients, variables)
        return list(zip(reduced, variables, strict=True))


class Finalizing(Distributed):
    """A mixin for an optimizer whose `finalize_variable_values` Keras calls when `fit` ends."""

    @backend.untraced
    def finalize_variable_values(self, var_list: Any) -> None:
        if is_fit_failing():  # the other ranks may be anywhere, and the weights lost
            return
        optimizer: Any = self
        is_updating = optimizer is self._updates.optimizer  # a loss scaler only passes the call on
        if is_updating:
            self._updates.finish(var_list)
        super().finalize_variable_values(var_list)  # type: ignore[misc]
        if is_updating and optimizer.use_ema:
            self._updates.finish(var_list)  # each rank has just taken its own moving average


class _Subclassed:
    """What every class that `subclass_in_place` makes has."""

    _updates: Updates
    _distribute: Callable[[Any, Updates], None]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """Builds a clone, such as from `from_config`, and wraps it with a state of its own."""
        subclass = type(self)
        _set_class(self, self.__class__)
        type(self).__init__(self, *args, **kwargs)
        subclass._distribute(self, subclass._updates.for_clone())

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Like a saved optimizer, a pickled or copied one is of the stock class."""
        return self._as_stock().__reduce_ex__(protocol)

    def __copy__(self) -> Any:
        return _as_plain_copy(copy.copy(self._as_stock()))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return _as_plain_copy(copy.deepcopy(self._as_stock(), memo))

    def _as_stock(self) -> Any:
        stock = object.__new__(self.__class__)
        vars(stock).update(vars(self))
        return stock


class Variables(list[Any]):
    """A list that can be called, since older programs call `optimizer.variables()`."""

    def __call__(self) -> list[Any]:
        return list(self)


def subclass_in_place(
    optimizer: Any,
    mixins: Sequence[type],
    updates: Updates,
    distribute: Callable[[Any, Updates], None],
) -> None:
    """Makes the optimizer an instance of a new subclass of its own class.

    `__class__`, by which Keras saves it, stays the stock class, so a saved model loads anywhere.
    `distribute` is what wraps a clone.
    """
    if updates.optimizer is None:
        updates.optimizer = optimizer
    stock = optimizer.__class__
    members = {
        "__module__": stock.__module__,
        "__class__": property(lambda _: stock),
        "_updates": updates,
        "_distribute": staticmethod(distribute),
    }
    _set_class(optimizer, type(stock)(stock.__name__, (_Subclassed, *mixins, stock), members))
    vars(optimizer).update(updates.readings)  # past Keras, which would save them


def unzipped(pairs: Any) -> tuple[list[Tensor], list[Any]]:
    listed = list(pairs)
    return [gradient for gradient, _ in listed], [variable for _, variable in listed]


def updates_of(optimizer: Any) -> Updates | None:
    """The optimizer's `Updates`, also from inside a loss scaler; None if it is not wrapped."""
    wrapped = (each for each in layers_of(optimizer) if isinstance(each, Distributed))
    return next((each._updates for each in wrapped), None)


def _set_class(optimizer: Any, kind: type) -> None:
    vars(object)["__class__"].__set__(optimizer, kind)


def _as_plain_copy(optimizer: Any) -> Any:
    vars(optimizer)[IS_PLAIN_COPY] = True
    return optimizer
