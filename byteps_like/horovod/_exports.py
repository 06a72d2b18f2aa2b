"""The names that Horovod's TensorFlow and Keras modules all offer."""

from byteps_like._core.job import (
    cross_rank as cross_rank,
    cross_size as cross_size,
    is_initialized as is_initialized,
    local_rank as local_rank,
    local_size as local_size,
    rank as rank,
    size as size,
    stop_timeline as stop_timeline,
)
from byteps_like._core.lifecycle import shutdown as shutdown
from byteps_like._core.process_sets import global_process_set as global_process_set
from byteps_like.horovod._basics import (
    Average as Average,
    Sum as Sum,
    ccl_built as ccl_built,
    cuda_built as cuda_built,
    ddl_built as ddl_built,
    gloo_built as gloo_built,
    gloo_enabled as gloo_enabled,
    init as init,
    mpi_built as mpi_built,
    mpi_enabled as mpi_enabled,
    mpi_threads_supported as mpi_threads_supported,
    nccl_built as nccl_built,
    rocm_built as rocm_built,
    start_timeline as start_timeline,
)
