"""Horovod's process sets, for programs that import no framework."""

from byteps_like._core.process_sets import ProcessSet, global_process_set
from byteps_like.horovod._basics import add_process_set, remove_process_set

__all__ = ["ProcessSet", "add_process_set", "global_process_set", "remove_process_set"]
