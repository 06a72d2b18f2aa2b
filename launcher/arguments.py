"""Lets a command line take values as the settings do."""

import argparse
from collections.abc import Callable
from typing import TypeVar

from byteps_like._config import values
from byteps_like._config.settings import MAX_PROCESSES

_T = TypeVar("_T")


def argument(parse: Callable[[str], _T]) -> Callable[[str], _T]:
    def checked(text: str) -> _T:
        try:
            return parse(text.strip())
        except ValueError as expected:
            raise argparse.ArgumentTypeError(f"{text!r} is not {expected}") from None

    return checked


def integer(lowest: int, highest: int = MAX_PROCESSES) -> Callable[[str], int]:
    return argument(values.integer(lowest, highest))
