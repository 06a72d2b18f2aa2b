"""The environment variables that are not settings: those of older systems, and misspelt ones."""

import difflib
import fnmatch
import os

from byteps_like._config.settings import VARIABLES

# Names or patterns, and why they have no effect. docs/settings.md lists them.
WITHOUT_EFFECT = [
    (
        "BYTEPS_NCCL_GROUP_SIZE BYTEPS_NCCL_NUM_RINGS BYTEPS_PCIE_SWITCH_SIZE "
        "BYTEPS_REDUCE_ROOTS DMLC_NUM_GPU_DEV",
        "NCCL is not used.",
    ),
    (
        "DMLC_ENABLE_UCX BYTEPS_ENABLE_IPC DMLC_PORT BYTEPS_SOCKET_PATH",
        "`BYTEPS_TRANSPORT` chooses the transport, and `BYTEPS_PORT_RANGE` the ports; sockets"
        " have no files.",
    ),
    (
        "BYTEPS_RDMA_* BYTEPS_IPC_* BYTEPS_ZMQ_* BYTEPS_UCX_* DMLC_NUM_PORTS DMLC_NUM_CPU_DEV "
        "DMLC_GROUP_SIZE DMLC_LOCAL DMLC_USE_KUBERNETES PS_VERBOSE PS_KEY_LOG",
        "They belong to ps-lite, the transport library of BytePS.",
    ),
    (
        "BYTEPS_KEY_HASH_FN BYTEPS_BUILT_IN_HASH_COEF BYTEPS_ENABLE_MIXED_MODE "
        "BYTEPS_MIXED_MODE_BOUND BYTEPS_ORDERED_HOSTS",
        "Placement follows from the machines and their links.",
    ),
    (
        "BYTEPS_OMP_THREAD_PER_GPU BYTEPS_SERVER_ENABLE_SCHEDULE BYTEPS_SERVER_ENGINE_BLOCKING",
        "Each engine thread sums a piece as its last part arrives.",
    ),
    (
        "BYTEPS_THREADPOOL_SIZE",
        "The engine's thread compresses a piece as it leaves.",
    ),
    (
        "BYTEPS_NUMA_ON BYTEPS_NUMA_DEFAULT_QUOTA BYTEPS_NUMA_ROOT_QUOTA "
        "BYTEPS_MULTITHREADED_CPU BYTEPS_VISIBLE_CPU_CORES BYTEPS_CPU_BLACKLIST",
        "The launcher divides cores by thread counts, and pins nothing.",
    ),
    (
        "BYTEPS_LOG_HIDE_TIME BYTEPS_DEBUG_SAMPLE_TENSOR BYTEPS_SERVER_DEBUG "
        "BYTEPS_SERVER_DEBUG_KEY BYTEPS_ENABLE_GDB HOROVOD_LOG_LEVEL",
        "Lines have no time, and values are not logged. Put `gdb` in the command.",
    ),
    (
        "HOROVOD_FUSION_THRESHOLD HOROVOD_CYCLE_TIME HOROVOD_CACHE_CAPACITY HOROVOD_AUTOTUNE "
        "HOROVOD_HIERARCHICAL_ALLREDUCE HOROVOD_ENABLE_XLA_OPS HOROVOD_TIMELINE_MARK_CYCLES",
        "There is no negotiation cycle; batching, the node level and XLA need no switch.",
    ),
]
_ACCEPTED = [name for names, _ in WITHOUT_EFFECT for name in names.split()]


def unknown_variable_warnings() -> list[str]:
    """A warning for each unknown BYTEPS_ name. It is no error: container images set their own."""
    lines = []
    for name in sorted(os.environ):
        if not name.upper().startswith("BYTEPS_") or name in VARIABLES or name in _ACCEPTED:
            continue
        # Without the prefix, which would make any two names look alike.
        known = {each.partition("_")[2]: each for each in VARIABLES}
        close = difflib.get_close_matches(name.upper().partition("_")[2], known, 1, 0.75)
        if close:
            lines.append(f"{name!r} is not a setting; did you mean {known[close[0]]}?")
        elif not any(fnmatch.fnmatchcase(name, pattern) for pattern in _ACCEPTED):
            lines.append(f"{name!r} is not a setting; `bpslaunch --help` lists them")
    return lines
