"""Makes a copy of an optimizer whose steps are shared with the other ranks."""

import contextlib
import copy
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch

from byteps_like._arguments import whole_number
from byteps_like.torch._ops import torch_internals
from byteps_like.torch._ops.tensors import Tensor, map_tensors
from byteps_like.torch._ops.torch_internals import runs_its_own_hooks, untraced
from byteps_like.torch._train import tables
from byteps_like.torch._train.methods import Closure, Method

MakeMethod = Callable[[Any], Method]

_KEY = "byteps_like"  # in a state_dict, for the method's own state
_OWN = "_method", "_make_method", "_parameter_names", "_originals"


class Wrapper:
    """The first base of a subclass of the user's optimizer class."""

    plain_class: Any
    param_groups: list[dict[str, Any]]
    _method: Method
    _make_method: MakeMethod
    _parameter_names: dict[Tensor, str]  # as in Horovod
    _originals: list[Any]  # weakly, the optimizers that were wrapped: schedulers may act on them

    @runs_its_own_hooks
    @untraced
    def step(
        self, closure: Closure | None = None, wait_for_finish: bool = True, **options: Any
    ) -> Any:
        """`wait_for_finish` is there for BytePS's half-precision scripts, and does nothing."""

        def update(wrapped: Closure | None) -> Any:
            push = tables.Step(self, self._method.reduces_gradients)
            evaluate = push.before(wrapped)
            given = () if evaluate is None else (evaluate,)
            result = self.plain_class.step(self, *given, **options)
            push.after()
            return result

        for original in filter(None, (each() for each in self._originals)):
            torch_internals.note_step(original)
        return self._method.step(update, closure)

    @untraced
    def zero_grad(self, *arguments: Any, **options: Any) -> None:
        self._method.before_zero_grad()
        self.plain_class.zero_grad(self, *arguments, **options)

    @untraced
    def synchronize(self) -> None:
        """Leaves the ranks' result in each `.grad`. A backward pass normally has done that."""
        self._method.synchronize()

    @contextlib.contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """A scope in which `step` applies the gradients as they are."""
        self._method.skip_synchronize(True)
        try:
            yield
        finally:
            self._method.skip_synchronize(False)

    def set_backward_passes_per_step(self, passes: int) -> None:
        """Changes how many backward passes add up before an exchange, and restarts their count."""
        self._method.set_passes(whole_number("backward_passes_per_step", passes, 1))

    @untraced
    def finish(self) -> None:
        """Gives all ranks the same final weights, where they differ on purpose. All call this."""
        self._method.finish()

    def named_parameters(self) -> dict[str, Tensor]:
        """Its parameters, by the names that messages use."""
        names, named = self._parameter_names, {}
        for number, group in enumerate(self.param_groups):
            for place, parameter in enumerate(group["params"]):
                if parameter not in names:
                    names[parameter] = f"group {number}, parameter {place}"
                named[names[parameter]] = parameter
        return named

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.plain_class.add_param_group(self, param_group)
        self._method.on_new_parameters()

    def state_dict(self) -> dict[str, Any]:
        own = self._method.state_dict()
        return dict(self.plain_class.state_dict(self)) | ({_KEY: own} if own else {})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._method.pay()
        self._method.forget()
        groups = self.param_groups
        self.plain_class.load_state_dict(self, {k: v for k, v in state_dict.items() if k != _KEY})
        # Keeps the very dicts, which a scheduler of the original optimizer writes to.
        for group, loaded in zip(groups, map(dict, self.param_groups), strict=True):
            group.clear()
            group.update(loaded)
        self.param_groups = groups
        if _KEY in state_dict:
            self._method.load_state_dict(state_dict[_KEY])

    @property
    def state(self) -> Any:
        if "_method" in vars(self):
            self._method.pay()
        return vars(self)["state"]

    @state.setter
    def state(self, value: Any) -> None:
        vars(self)["state"] = value

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        names = list(self._parameter_names.items())
        return _rewrap, (_plain(self), names, self._make_method, self._method.state_dict())


def wrap(optimizer: Any, names: dict[Tensor, str], make_method: MakeMethod) -> Any:
    """The copy shares the parameters and their groups with `optimizer`, which stays plain."""
    wrapper = _wrap(_plain(optimizer), names, make_method)
    wrapper._originals = [*getattr(optimizer, "_originals", ()), weakref.ref(optimizer)]
    if not any(isinstance(each, torch.optim.Optimizer) for each in vars(optimizer).values()):
        # Unless it has an inner optimizer, with which it may share its state.
        own = {key: map_tensors(torch.clone, each) for key, each in optimizer.state.items()}
        wrapper.state = copy.copy(optimizer.state)
        wrapper.state.update(own)
    wrapper._method.begin()
    return wrapper


def method_of(optimizer: Any) -> Method | None:
    return optimizer._method if isinstance(optimizer, Wrapper) else None


def _wrap(plain: Any, names: dict[Tensor, str], make_method: MakeMethod) -> Any:
    wrapper = cast(Any, object.__new__(_subclass_of(plain.__class__)))
    vars(wrapper).update(
        vars(plain), _parameter_names=names, _make_method=make_method, _originals=[]
    )
    wrapper._method = make_method(wrapper)
    return wrapper


def _rewrap(plain: Any, names: list[Any], make_method: MakeMethod, state: dict[str, Any]) -> Any:
    wrapper = _wrap(plain, dict(names), make_method)
    if state:
        wrapper._method.load_state_dict(state)
    return wrapper


def _plain(optimizer: Any) -> Any:
    """A shallow copy, unwrapped. A scheduler may have put a `step` on the optimizer itself."""
    if (method := method_of(optimizer)) is not None:
        method.pay()
    plain = object.__new__(getattr(optimizer, "plain_class", type(optimizer)))
    vars(plain).update({k: v for k, v in vars(optimizer).items() if k not in (*_OWN, "step")})
    for name in torch_internals.hook_tables_of(plain):
        setattr(plain, name, getattr(plain, name).copy())
    return plain


@functools.cache
def _subclass_of(plain: type) -> type:
    return type(plain.__name__, (Wrapper, plain), {"plain_class": plain, "__module__": __name__})
