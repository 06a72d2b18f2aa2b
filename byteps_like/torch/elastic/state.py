"""`TorchState`, and the handlers that save, restore and share each kind of value in it."""

import copy
from typing import Any

import torch

from byteps_like._core import job as _job, objects
from byteps_like._core.elastic import ObjectState
from byteps_like._exporting import export as _export
from byteps_like.errors import UsageError
from byteps_like.torch._ops.dialect import BYTEPS
from byteps_like.torch._train import broadcasts
from byteps_like.torch._train.methods import Method
from byteps_like.torch._train.wrapper import method_of
from byteps_like.torch.elastic.sampler import ElasticSampler


class StateHandler:
    """Keeps one value of a state. Each method changes the value in place."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def save(self) -> None:
        raise NotImplementedError

    def restore(self) -> None:
        raise NotImplementedError

    def sync(self) -> None:
        raise NotImplementedError

    def set_value(self, value: Any) -> None:
        self.value = value
        self.save()


class _StateDictHandler(StateHandler):
    """For whatever has a state_dict, such as a scheduler or a GradScaler."""

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self.save()

    def save(self) -> None:
        self._saved = copy.deepcopy(self.value.state_dict())

    def restore(self) -> None:
        self.value.load_state_dict(copy.deepcopy(self._saved))  # it may keep what it is given

    def sync(self) -> None:
        self.value.load_state_dict(objects.broadcast_object(self.value.state_dict()))


class ModelStateHandler(_StateDictHandler):
    def restore(self) -> None:
        self.value.load_state_dict(self._saved)

    def sync(self) -> None:
        state = self.value.state_dict()
        tensors = {key: each for key, each in state.items() if isinstance(each, torch.Tensor)}
        broadcasts.overwrite(BYTEPS, "Parameter", tensors, 0)
        if extra := {key: each for key, each in state.items() if key not in tensors}:
            self.value.load_state_dict(tensors | objects.broadcast_object(extra))


class OptimizerStateHandler(_StateDictHandler):
    def sync(self) -> None:
        broadcasts.copy_state(BYTEPS, "optimizer", self.value, 0)


class SamplerStateHandler(_StateDictHandler):
    pass


Registry = list[tuple[type, type[StateHandler]]]

_registry: Registry = [
    (torch.nn.Module, ModelStateHandler),
    (torch.optim.Optimizer, OptimizerStateHandler),
    (ElasticSampler, SamplerStateHandler),
]


def get_handler_registry() -> Registry:
    """Pairs of a type and its handler's class. The first pair that fits a value is used."""
    return _registry


def set_handler_registry(registry: Registry) -> None:
    """Replaces that list, for the states that are made from now on."""
    global _registry
    _registry = registry


class TorchState(ObjectState):
    """Each argument becomes an attribute that is saved, restored and synced.

    Whatever has a handler or a state_dict stays the same object. Other values are replaced.
    """

    _handlers: dict[str, StateHandler]

    def __init__(self, model: Any = None, optimizer: Any = None, **kwargs: Any) -> None:
        given = {"model": model, "optimizer": optimizer, **kwargs}
        handlers = {name: each for name in given if (each := _handler_for(given[name])) is not None}
        super().__init__(**{name: each for name, each in given.items() if name not in handlers})
        if taken := [name for name in handlers if hasattr(self, name)]:
            raise UsageError(f"the state has a {taken[0]!r} of its own; choose another name")
        vars(self).update({name: given[name] for name in handlers}, _handlers=handlers)

    def __setattr__(self, name: str, value: Any) -> None:
        handlers = vars(self).get("_handlers", {})
        if name in handlers:
            handlers[name].set_value(value)
        elif name in vars(self).get("_names", ()) and (handler := _handler_for(value)) is not None:
            handlers[name] = handler  # as for a model that was None at first
            self._names.remove(name)
            self._saved[0].pop(name)
        super().__setattr__(name, value)

    def save(self) -> None:
        for method in self._methods():
            method.pay()  # if that fails, all of the last commit must still be there
        for handler in self._handlers.values():
            handler.save()
        super().save()

    def restore(self) -> None:
        for method in self._methods():
            method.forget()
        for handler in self._handlers.values():
            handler.restore()
            if isinstance(handler.value, torch.nn.Module):
                handler.value.zero_grad()  # they are of a step that is undone
        super().restore()

    def sync(self) -> None:
        for handler in self._handlers.values():
            handler.sync()
        super().sync()

    def _settle(self) -> None:
        for method in self._methods():
            method.pay()
            if _job.is_asynchronous():
                method.finish()

    def _pull(self) -> None:
        for method in self._methods():
            method.pull()

    def _methods(self) -> list[Method]:
        found = (method_of(handler.value) for handler in self._handlers.values())
        return [each for each in found if each is not None]


def _handler_for(value: Any) -> StateHandler | None:
    for kind, handler in _registry:
        if isinstance(value, kind):
            return handler(value)
    has_state = hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
    return _StateDictHandler(value) if has_state else None


_export(__name__)
