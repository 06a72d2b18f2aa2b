"""Horovod's probes and argument checks, for programs that import no framework."""

from byteps_like.horovod._basics import (
    ccl_built as ccl_built,
    check_num_rank_power_of_2 as check_num_rank_power_of_2,
    ddl_built as ddl_built,
    gloo_built as gloo_built,
    handle_average_backwards_compatibility as handle_average_backwards_compatibility,
    mpi_built as mpi_built,
    nccl_built as nccl_built,
)

num_rank_is_power_2 = check_num_rank_power_of_2  # Horovod has used both names
