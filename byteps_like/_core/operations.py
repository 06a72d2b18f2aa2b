"""The reductions. BytePS calls them by strings and Horovod by numbers; both work everywhere."""

import enum
import numbers
import warnings
from typing import Any, Final

from byteps_like.errors import UsageError

Average: Final = "Average"
Sum: Final = "Sum"
Adasum: Final = "Adasum"
Min: Final = "Min"
Max: Final = "Max"
Product: Final = "Product"

# In the order of Horovod's numbers, which are the engine's too.
_NAMES = (Average, Sum, Adasum, Min, Max, Product)
AVERAGE, SUM, ADASUM, MIN, MAX, PRODUCT = range(len(_NAMES))
_CODES = {name: code for code, name in enumerate(_NAMES)} | {"Adsum": ADASUM}

Op = str | int | enum.Enum


def code_of(op: Op) -> int:
    value = op.value if isinstance(op, enum.Enum) else op
    if isinstance(value, str) and value in _CODES:
        return _CODES[value]
    is_number = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if is_number and 0 <= int(value) < len(_NAMES):
        return int(value)
    raise UsageError(f"op must be {', '.join(_NAMES[:-1])} or {_NAMES[-1]}, not {op!r}")


def resolve_average(op: Any, average: bool | None, stacklevel: int = 2) -> Any:
    """The op that a call means by its `op` and its older `average` argument."""
    if average is None:
        return AVERAGE if op is None else op
    if op is not None:
        raise UsageError("give op or average, not both")
    warnings.warn("average= is deprecated; use op=", DeprecationWarning, stacklevel=stacklevel + 1)
    return AVERAGE if average else SUM


def is_power_of_two(number: int) -> bool:
    return number > 0 and number & (number - 1) == 0


def check_adasum(process_set_id: int, size: int) -> None:
    if process_set_id != 0:
        raise NotImplementedError("Adasum works only in the global process set")
    if not is_power_of_two(size):
        raise NotImplementedError(
            f"Adasum needs a number of ranks that is a power of two, not {size}"
        )
