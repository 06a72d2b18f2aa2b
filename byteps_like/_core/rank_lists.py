"""Checks the lists of ranks that a user gives."""

import operator
from collections.abc import Sequence
from typing import Any

from byteps_like.errors import UsageError


def refuse_communicator(value: Any, instead: str) -> None:
    if any(kind.__module__.startswith("mpi4py") for kind in type(value).__mro__):
        raise NotImplementedError(
            f"an mpi4py communicator needs MPI, which byteps_like does not use; list the ranks, as "
            f"in {instead}"
        )


def whole_numbers(values: Any, what: str) -> list[int]:
    try:
        return [operator.index(value) for value in values]
    except TypeError:
        raise UsageError(f"{what} must be made of whole numbers, not {values!r}") from None


def check_ranks(ranks: Sequence[int], size: int, what: str) -> None:
    if not ranks or len(set(ranks)) < len(ranks) or not all(0 <= rank < size for rank in ranks):
        raise UsageError(f"{what} must list different ranks from 0 to {size - 1}, not {ranks}")
