"""Push-pull for TensorFlow, with the names and the argument order of `byteps.tensorflow`."""

# First, so that a missing or unsupported TensorFlow is explained.
from byteps_like.tensorflow._ops import library as _library  # noqa: F401

# isort: split
from byteps_like._core.job import (
    cross_rank,
    cross_size,
    get_pushpull_speed,
    is_homogeneous,
    is_initialized,
    local_rank,
    local_size,
    rank,
    size,
    start_timeline,
    stop_timeline,
)
from byteps_like._core.lifecycle import init, resume, shutdown, suspend
from byteps_like._core.operations import Adasum, Average, Max, Min, Product, Sum
from byteps_like._core.process_sets import (
    ProcessSet,
    add_process_set,
    global_process_set,
    remove_process_set,
)
from byteps_like._core.stopping import should_stop
from byteps_like._keras import constants as _constants
from byteps_like.tensorflow import (
    distribute,
    elastic,
    optimizers,
)
from byteps_like.tensorflow._data_api import evaluate, even_out, predict, shard_data
from byteps_like.tensorflow._fit import running as _running
from byteps_like.tensorflow._ops import (
    derivatives as _derivatives,  # noqa: F401
    run_hooks as _run_hooks,
    stalls as _stalls,
    xla as _xla,
)
from byteps_like.tensorflow._ops.dialect import BYTEPS as _BYTEPS
from byteps_like.tensorflow._train import (
    batch_norm as _batch_norm,
    plain_optimizers as _plain_optimizers,
)
from byteps_like.tensorflow._wrappers import (
    DistributedGradientTape,
    DistributedOptimizer,
    PartialDistributedGradientTape,
    PartialDistributedOptimizer,
)
from byteps_like.tensorflow.compression import Compression
from byteps_like.tensorflow.keras.callbacks import (
    BroadcastGlobalVariablesCallback,
    MetricAverageCallback,
)
from byteps_like.tensorflow.ops import (
    BroadcastGlobalVariablesHook,
    _push_pull,
    allgather,
    allgather_object,
    allreduce,
    alltoall,
    barrier,
    broadcast,
    broadcast_,
    broadcast_global_variables,
    broadcast_object,
    broadcast_object_fn,
    broadcast_variables,
    grouped_allgather,
    grouped_allreduce,
    grouped_reducescatter,
    join,
    local_rank_op,
    local_size_op,
    process_set_included_op,
    push_pull,
    rank_op,
    reducescatter,
    settle_weights,
    size_op,
)

__all__ = [
    "Adasum",
    "Average",
    "BroadcastGlobalVariablesCallback",
    "BroadcastGlobalVariablesHook",
    "Compression",
    "DistributedGradientTape",
    "DistributedOptimizer",
    "Max",
    "MetricAverageCallback",
    "Min",
    "PartialDistributedGradientTape",
    "PartialDistributedOptimizer",
    "ProcessSet",
    "Product",
    "Sum",
    "SyncBatchNormalization",
    "_push_pull",
    "add_process_set",
    "allgather",
    "allgather_object",
    "allreduce",
    "alltoall",
    "barrier",
    "broadcast",
    "broadcast_",
    "broadcast_global_variables",
    "broadcast_object",
    "broadcast_object_fn",
    "broadcast_variables",
    "cross_rank",
    "cross_size",
    "distribute",
    "elastic",
    "evaluate",
    "even_out",
    "get_pushpull_speed",
    "global_process_set",
    "grouped_allgather",
    "grouped_allreduce",
    "grouped_reducescatter",
    "init",
    "is_homogeneous",
    "is_initialized",
    "join",
    "local_rank",
    "local_rank_op",
    "local_size",
    "local_size_op",
    "optimizers",
    "predict",
    "process_set_included_op",
    "push_pull",
    "rank",
    "rank_op",
    "reducescatter",
    "remove_process_set",
    "resume",
    "settle_weights",
    "shard_data",
    "should_stop",
    "shutdown",
    "size",
    "size_op",
    "start_timeline",
    "stop_timeline",
    "suspend",
]

SyncBatchNormalization = _batch_norm.layer_class(_BYTEPS)

_batch_norm.synchronize_stock_layers()
_constants.read_normalization_live()
_running.follow_fits()
_plain_optimizers.follow_updates()
_run_hooks.follow_graphs()
_stalls.explain_threads()
_xla.guard_automatic_choice()
