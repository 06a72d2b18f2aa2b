"""Checks the numbers that callers give."""

import numbers
import operator
from typing import Any

from byteps_like.errors import UsageError


def share(argument: str, value: Any) -> float:
    if not (isinstance(value, numbers.Real) and 0 <= float(value) <= 1):
        raise UsageError(f"{argument} must be a number from 0 to 1, not {value!r}")
    return float(value)


def whole_number(argument: str, value: Any, least: int) -> int:
    if not hasattr(value, "__index__") or operator.index(value) < least:
        raise UsageError(f"{argument} must be {least} or more, and whole, not {value!r}")
    return operator.index(value)
