"""The names that the NumPy, TensorFlow and Keras modules all offer."""

from byteps_like._core.job import (
    cross_rank as cross_rank,
    cross_size as cross_size,
    is_initialized as is_initialized,
    local_rank as local_rank,
    local_size as local_size,
    rank as rank,
    size as size,
    start_timeline as start_timeline,
    stop_timeline as stop_timeline,
)
from byteps_like._core.lifecycle import init as init, shutdown as shutdown
from byteps_like._core.operations import Average as Average, Sum as Sum
from byteps_like._core.process_sets import (
    ProcessSet as ProcessSet,
    add_process_set as add_process_set,
    global_process_set as global_process_set,
    remove_process_set as remove_process_set,
)
from byteps_like._core.stopping import should_stop as should_stop
