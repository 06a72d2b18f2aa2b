"""TensorFlow, as the shared training code and `_keras` see it."""

import functools
import importlib
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context, record
from tensorflow.python.ops.resource_variable_ops import ResourceVariable
from tensorflow.python.saved_model import save_context

from byteps_like._core import job as _job
from byteps_like._core.process_sets import ProcessSet
from byteps_like._keras import keras3, optimizer_state
from byteps_like._keras.backend import choose
from byteps_like._keras.dialect import Dialect
from byteps_like._keras.internals import replaces
from byteps_like._keras.shared_backend import SharedBackend
from byteps_like._keras.versions import legacy_keras
from byteps_like.tensorflow._ops import dialect as _dialect, effects, graphs, tf_internals, xla
from byteps_like.tensorflow._ops.exchange import exchange_list, live_size
from byteps_like.tensorflow._ops.graphs import Tensor
from byteps_like.tensorflow._ops.reductions import Reduction
from byteps_like.tensorflow._ops.run_hooks import now_or_in_each_run
from byteps_like.tensorflow._ops.state import State
from byteps_like.tensorflow._train import normalization
from byteps_like.tensorflow._train.overwriting import broadcast_into, overwrite
from byteps_like.tensorflow._v1.broadcast import broadcast_globals
from byteps_like.tensorflow.distribute import within_rank

_SAME_AS_KERAS = (
    *("broadcast_to", "cast", "equal", "expand_dims", "logical_not", "maximum", "minimum"),
    *("ones_like", "reshape", "shape", "sqrt", "square", "squeeze", "stack", "stop_gradient"),
    *("unstack", "where", "zeros", "zeros_like"),
)


def _later(module: str) -> Any:
    """One of this package's modules, which can be imported only once the backend is chosen."""
    return functools.cached_property(lambda _: importlib.import_module(module, __package__))


class TensorFlowBackend(SharedBackend):
    name, count_dtype, widest_float, is_stateless = "tensorflow", "int64", "float64", False
    keras, nest = tf.keras, tf.nest
    math = types.SimpleNamespace(
        **{name: getattr(tf, name) for name in _SAME_AS_KERAS},
        all=tf.reduce_all,
        concatenate=tf.concat,
        divide_no_nan=tf.math.divide_no_nan,
        isfinite=tf.math.is_finite,
        sum=tf.reduce_sum,
    )
    plain_variables: tuple[type, ...] = (tf.Variable,)
    holders: tuple[type, ...] = tf.Module, tf.random.Generator
    generators: tuple[type, ...] = (tf.random.Generator,)
    traced_functions: tuple[type, ...] = (tf.types.experimental.PolymorphicFunction,)
    opaque: tuple[type, ...] = tf.distribute.Strategy, tf.Graph, tf.Tensor
    session_optimizers: tuple[type, ...] = (tf.compat.v1.train.Optimizer,)

    data = _later("._data.for_keras")
    bags = _later("._train.tables")
    rows = _later("._train.sparse")
    older_optimizers = _later("._train.older_optimizers")

    as_tensor = staticmethod(tf.convert_to_tensor)
    new_state = staticmethod(State)
    clear_states = staticmethod(State.clear_all)
    exchange_name = staticmethod(graphs.exchange_name)
    exchange_list = staticmethod(exchange_list)
    reduction = staticmethod(Reduction)
    overwrite = staticmethod(overwrite)
    live_size = staticmethod(live_size)
    preparing = staticmethod(_dialect.preparing)
    errors = staticmethod(_dialect.TensorFlowErrors)
    refusals = staticmethod(_dialect.as_invalid_argument)
    is_eager = staticmethod(tf.executing_eagerly)
    untraced = staticmethod(graphs.no_autograph)
    passing_on = staticmethod(graphs.passing_on)
    compiled = staticmethod(tf.function)
    cond = staticmethod(tf.cond)
    after = staticmethod(effects.after)
    when = staticmethod(effects.when)
    done = staticmethod(effects.done)
    followed_by = staticmethod(effects.followed_by)
    now_or_in_each_run = staticmethod(now_or_in_each_run)
    outside_graphs = staticmethod(tf.init_scope)
    on_device = staticmethod(graphs.on_device)
    is_saving = staticmethod(save_context.in_save_context)
    with_python_function = staticmethod(tf_internals.with_python_function)
    may_have_run = staticmethod(graphs.may_have_run)
    current_graph = staticmethod(tf.compat.v1.get_default_graph)
    reads_statistics_live = staticmethod(normalization.is_read_live)
    has_strategy = staticmethod(tf.distribute.has_strategy)
    within_rank = staticmethod(within_rank)
    group = staticmethod(tf.group)

    def look_up(self, lookups: Any, anchor: Tensor, ids: Tensor, padding: int | None) -> Tensor:
        return self.bags.look_up(lookups, anchor, ids, padding)

    def on_host(self, function: Callable[..., Any], tensors: Sequence[Tensor]) -> list[Tensor]:
        return list(self.bags.on_host(function, tensors))

    in_current_graph = staticmethod(tf.identity)

    def is_ragged(self, ids: Tensor) -> bool:
        return isinstance(ids, tf.RaggedTensor)

    def as_array(self, value: Tensor) -> Any:
        # A scalar string would lose its trailing zeros in one of NumPy's own types.
        is_text = getattr(value, "dtype", None) is tf.string
        return np.array(value.numpy(), object) if is_text else np.asarray(value)

    def dtype_of(self, value: Any) -> str:
        return str(self.backing(value).dtype.base_dtype.name)

    def is_sparse(self, gradient: Tensor) -> bool:
        return isinstance(gradient, tf.IndexedSlices)

    def backing(self, variable: Any) -> Any:
        """The tf.Variable behind a Keras variable, whose own methods may cast, and return no op."""
        return variable.value if isinstance(variable, keras3.Variable) else variable

    def value_of(self, variable: Any) -> Tensor:
        """Reads the variable with a new op, since in a v1 graph an earlier read may be stale."""
        return self.backing(variable).read_value()

    read = value_of

    def copy(self, variable: Any) -> Tensor:
        return self.value_of(variable) + 0

    def assign(self, variable: Any, value: Tensor) -> Any:
        inner = self.backing(variable)
        return inner.assign(tf.cast(value, inner.dtype.base_dtype))

    def fits(self, variable: Any, shape: Sequence[int]) -> bool:
        return bool(self.backing(variable).shape.is_compatible_with(shape))

    def new_reading(self, name: str) -> Any:
        with tf.init_scope():
            return ResourceVariable(0.0, False, [tf.compat.v1.GraphKeys.LOCAL_VARIABLES], name=name)

    def broadcast_variables(
        self,
        dialect: Dialect,
        variables: Iterable[Any],
        root_rank: int,
        scope: str,
        process_set: ProcessSet,
    ) -> None:
        name = graphs.exchange_name(None, process_set, scope, eager="variables")
        with _dialect.preparing(name, process_set):
            _job.current()
            listed = list(variables)
        updates = broadcast_into(dialect, listed, root_rank, name, process_set)[1]
        if self.uses_sessions():
            self.run_now(updates)

    def of_value(self, dialect: Dialect, collective: str, value: Any, **options: Any) -> Tensor:
        """Returns a tensor; where a v1 session would have to run it, a NumPy value."""
        from byteps_like.tensorflow import _collectives, ops

        source: Any = _collectives.Collectives(dialect) if dialect.is_horovod else ops
        call = functools.partial(getattr(source, collective), **options)
        if not self.uses_sessions():
            return call(tf.convert_to_tensor(value))
        with context.eager_mode():
            return call(tf.convert_to_tensor(value)).numpy()

    def show(self, title: str, value: Tensor) -> list[Any]:
        return [] if xla.is_compiling() else [tf.print(title, value)]  # XLA cannot print

    def summary_writer(self, folder: str) -> Callable[[], Any]:
        return functools.partial(_SummaryWriter, folder)

    def notes_of_trace(self) -> dict[object, Any] | None:
        return None if tf.executing_eagerly() else graphs.current_scope().reduced

    def follow_plain_tapes(self, mark: Callable[[Tensor], None]) -> None:
        @replaces(tf.GradientTape, "gradient")
        def gradient(stock: Any, *args: Any, **kwargs: Any) -> Any:
            results = stock(*args, **kwargs)
            for each in tf.nest.flatten(results):
                mark(each)
            return results

    def is_computed(self, rate: Any) -> bool:
        fed = "Const", "Placeholder", "PlaceholderWithDefault"
        return tf.is_symbolic_tensor(rate) and rate.op.type not in fed

    def uses_sessions(self) -> bool:
        return not (tf.executing_eagerly() or tf.inside_function())

    def session(self) -> Any:
        if tf.executing_eagerly():
            return None
        if legacy_keras() is not None:
            return tf.compat.v1.keras.backend.get_session()
        return tf.compat.v1.get_default_session()

    def run_now(self, updates: Any) -> None:
        if tf.executing_eagerly():
            return
        if (session := self.session()) is None:
            raise RuntimeError("there is no session to run the broadcast in; make one the default")
        session.run(tf.group(updates))

    def arrays_in(self, session: Any, variables: Sequence[Any]) -> Iterable[Any]:
        if session is not None:
            yield from map(np.asarray, session.run(variables))
            return
        for each in variables:
            with context.eager_mode(), record.stop_recording():
                array = np.asarray(each.value())
            yield array

    def broadcast_globals(self, dialect: Dialect, root_rank: int) -> None:
        self.run_now(broadcast_globals(dialect, root_rank))

    def finish_loading(self, model: Any, filepath: Any) -> None:
        checkpoint = f"{filepath}/variables/variables"
        if tf.io.gfile.exists(f"{checkpoint}.index"):
            # From a SavedModel tf_keras makes a new optimizer, though it has the old one's state.
            optimizer_state.build(model.optimizer, model.trainable_variables)
            model.load_weights(checkpoint).expect_partial()


class _SummaryWriter:
    """Writes scalars by hand, since `tf.summary.scalar` needs TensorBoard to be installed."""

    def __init__(self, folder: str) -> None:
        self._writer = tf.summary.create_file_writer(folder)
        self.flush, self.close = self._writer.flush, self._writer.close

    def add_scalar(self, tag: str, value: float, step: int) -> None:
        event = tf.compat.v1.Summary()
        event.value.add(tag=tag, simple_value=value)
        with self._writer.as_default():
            tf.summary.experimental.write_raw_pb(event.SerializeToString(), step=step)


choose(TensorFlowBackend())
