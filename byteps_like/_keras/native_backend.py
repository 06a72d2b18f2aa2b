"""What the backends for JAX and PyTorch share. It computes with `keras.ops`, in program order."""

import abc
import contextlib
import functools
import importlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar, NoReturn

import keras
import numpy as np

from byteps_like._core import arrays, collectives, job as _job
from byteps_like._core.operations import resolve_average
from byteps_like._core.process_sets import ProcessSet
from byteps_like._keras import constants, internals
from byteps_like._keras.backend import Action, F, Scope, backend
from byteps_like._keras.dialect import Dialect
from byteps_like._keras.names import Name
from byteps_like._keras.reductions import Reduction
from byteps_like._keras.shared_backend import SharedBackend
from byteps_like._keras.train import weight_check
from byteps_like._keras.variables import as_variables, label_of, notes_of
from byteps_like._native import Collective, Request
from byteps_like._training.backend import Tensor, Variable
from byteps_like.errors import UsageError

_FOR_TENSORFLOW = "device_dense", "device_sparse", "ignore_name_scope"  # of `allreduce`


class State:
    _all: ClassVar[weakref.WeakSet["State"]] = weakref.WeakSet()

    @classmethod
    def clear_all(cls, session: Any = None) -> None:
        for each in list(cls._all):
            each.clear(session)

    def __init__(self, shape: Any, dtype: str, name: str = "byteps_like_state") -> None:
        self._all.add(self)
        with backend.outside_graphs():
            zeros = keras.ops.zeros(shape, dtype)
            options = {"trainable": False, "autocast": False, "name": name}
            self.variable = keras.Variable(zeros, dtype=dtype, **options)
        notes_of(self.variable).is_accumulator = True  # `optimizer.variables` lists it here

    def read(self) -> Tensor:
        return backend.value_of(self.variable)

    def write(self, value: Tensor) -> Tensor:
        backend.assign(self.variable, value)
        return value

    def clear(self, session: Any) -> None:
        self.write(keras.ops.zeros(self.variable.shape, self.variable.dtype))


def _no_scope(*_: Any) -> Scope:
    return contextlib.nullcontext()


def _no(*_: Any) -> bool:
    return False


def _nothing(*_: Any) -> None:
    return None


def _same(value: Any) -> Any:
    return value


def _only_in_tensorflow(*_: Any) -> NoReturn:
    raise UsageError(
        "that is for TensorFlow's v1 graphs; use BroadcastGlobalVariablesCallback or "
        "broadcast_variables"
    )


class NativeBackend(SharedBackend, abc.ABC):
    name: str
    count_dtype, widest_float, is_stateless = "int32", "float32", True
    math, nest, keras = keras.ops, keras.tree, keras
    plain_variables: tuple[type, ...] = ()
    holders: tuple[type, ...] = ()
    generators: tuple[type, ...] = ()
    traced_functions: tuple[type, ...] = ()
    opaque: tuple[type, ...] = ()
    session_optimizers: tuple[type, ...] = ()
    bags = rows = older_optimizers = None

    new_state = staticmethod(State)
    clear_states = staticmethod(State.clear_all)
    reduction = staticmethod(Reduction)
    is_saving = staticmethod(internals.is_learning_shapes)
    backing = compiled = in_current_graph = staticmethod(_same)
    after = refusals = within_rank = staticmethod(_no_scope)
    is_sparse = may_have_run = is_computed = reads_statistics_live = staticmethod(_no)
    has_strategy = uses_sessions = is_ragged = staticmethod(_no)
    notes_of_trace = current_graph = follow_plain_tapes = session = staticmethod(_nothing)
    group = run_now = finish_loading = staticmethod(_nothing)
    broadcast_globals = with_python_function = staticmethod(_only_in_tensorflow)

    @abc.abstractmethod
    def _exchange(
        self,
        request: Request,
        names: Sequence[str],
        tensors: Sequence[Tensor],
        labels: Sequence[str],
        streams: Sequence[int],
    ) -> list[Tensor]: ...

    @abc.abstractmethod
    def value_of(self, variable: Variable) -> Tensor: ...

    @functools.cached_property
    def data(self) -> Any:
        return importlib.import_module("byteps_like._keras.data.plain")

    def as_tensor(self, value: Any) -> Tensor:
        return keras.ops.convert_to_tensor(value, getattr(value, "dtype", None), sparse=False)

    def as_array(self, value: Tensor) -> Any:
        return (
            keras.ops.convert_to_numpy(value) if keras.ops.is_tensor(value) else np.asarray(value)
        )

    def dtype_of(self, value: Tensor | Variable) -> str:
        return str(keras.backend.standardize_dtype(value.dtype))

    def read(self, variable: Variable) -> Tensor:
        return keras.ops.stop_gradient(variable.value)

    def copy(self, variable: Variable) -> Tensor:
        return self.value_of(variable)

    def assign(self, variable: Variable, value: Tensor) -> None:
        variable.assign(value)

    def fits(self, variable: Variable, shape: Sequence[int]) -> bool:
        return tuple(variable.shape) == tuple(shape)

    def new_reading(self, name: str) -> Variable:
        return State((), "float32", name).variable

    def exchange_name(self, text: str | None, process_set: Any, *, eager: str = "") -> Name:
        return Name(text or eager)

    def exchange_list(
        self,
        request: Request,
        name: Name,
        tensors: Sequence[Tensor],
        labels: Sequence[str],
        batches: Iterable[int] | None = None,
        streams: Sequence[int] = (),
    ) -> list[Tensor]:
        """An empty list is compared with the other ranks' too."""
        sent = list(tensors) or [keras.ops.zeros([0])]
        names = list(map(name.of_member, range(len(sent))))
        return self._exchange(request, names, sent, labels, streams)[: len(tensors)]

    def overwrite(
        self,
        dialect: Dialect,
        variables: Sequence[Variable],
        root_rank: int,
        name: Name,
        process_set: ProcessSet,
        keeps_sums: bool = False,
    ) -> tuple[list[Tensor], list[Any]]:
        with self.preparing(name, process_set):
            detail = f"one of {len(variables)} variables"
            request = dialect.spec(Collective.BROADCAST, process_set, root=root_rank, detail=detail)
        own, labels = list(map(self.read, variables)), list(map(label_of, variables))
        values = self.exchange_list(request, name, own, labels)
        for variable, value in zip(variables, values, strict=True):
            if not (keeps_sums and notes_of(variable).is_accumulator):
                variable.assign(value)
        return values, []

    def broadcast_variables(
        self,
        dialect: Dialect,
        variables: Iterable[Variable],
        root_rank: int,
        scope: str,
        process_set: ProcessSet,
    ) -> None:
        name = Name(f"{scope}/variables" if scope else "variables")
        with self.preparing(name, process_set):
            _job.current()
            listed = as_variables(variables, "variables")
        self.finish_steps()
        self.overwrite(dialect, listed, root_rank, name, process_set, keeps_sums=True)
        if self.is_eager() and constants.derive(constants.layers_deriving_from(listed)):
            self.forget_traces()
        weight_check.note_broadcast(listed, process_set, [])

    def of_value(self, dialect: Dialect, collective: str, value: Any, **options: Any) -> Tensor:
        if collective == "allreduce":
            options = {key: each for key, each in options.items() if key not in _FOR_TENSORFLOW}
            options["op"] = resolve_average(options.get("op"), options.pop("average", None), 3)
        self.finish_steps()
        result = getattr(collectives, collective)(self.as_array(value), **options)
        return self._without_narrowing(result)

    def _without_narrowing(self, array: Any) -> Tensor:
        return self.as_tensor(array)

    def live_size(self, process_set: ProcessSet, like: Tensor) -> Tensor:
        return keras.ops.cast(process_set.size(), self.dtype_of(like))

    @contextlib.contextmanager
    def preparing(self, name: Name, process_set: ProcessSet) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self.is_eager():
                arrays.decline(name.text, process_set, error, waits=True)
            raise

    def errors(self, dialect: Dialect) -> Scope:
        _job.current()
        return contextlib.nullcontext()

    def is_eager(self) -> bool:
        return internals.stateless_values() is None

    def untraced(self, function: F) -> F:
        return function

    def passing_on(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
            return function(owner, lambda method: method, *args, **kwargs)

        return self.untraced(call)

    def cond(self, condition: Tensor, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        return then() if condition else otherwise()

    def when(self, condition: Tensor, action: Callable[[], Sequence[Any]]) -> None:
        self.cond(condition, lambda: self.done(action()), lambda: True)

    def done(self, effects: Any) -> Tensor:
        return True

    def followed_by(self, result: Any, effects: Sequence[Any]) -> Any:
        return result

    def show(self, title: str, value: Tensor) -> list[Any]:
        print(title, float(value))
        return []

    def now_or_in_each_run(self, key: object, action: Action, results: Any) -> None:
        if self.is_eager():
            action(None)

    def outside_graphs(self) -> Scope:
        return internals.outside_stateless_scopes()

    def on_device(self, device: str) -> Scope:
        """Takes TensorFlow's form of a name too, since scripts give that to the wrappers."""
        return keras.device(device.lstrip("/").removeprefix("device:")) if device else _no_scope()

    def summary_writer(self, folder: str) -> Callable[[], Any]:
        try:
            from tensorboard.summary import Writer
        except ModuleNotFoundError as error:
            raise UsageError("log_dir needs TensorBoard: pip install tensorboard") from error
        return functools.partial(Writer, folder)

    def arrays_in(self, session: Any, variables: Sequence[Variable]) -> Iterable[Any]:
        return (self.as_array(self.read(each)) for each in variables)
