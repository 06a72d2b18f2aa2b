"""Which gradients share an op, as the wrappers' `groups` argument asks."""

import operator
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from byteps_like.errors import UsageError


class Groups:
    """`groups` is a number of groups, lists of variables, or None for a group for each."""

    def __init__(self, groups: Any, num_groups: int, identity_of: Callable[[Any], object]) -> None:
        if num_groups != 0:
            warnings.warn("num_groups is deprecated; use groups", DeprecationWarning, stacklevel=5)
            groups = num_groups if groups is None else groups
        self._identity_of, self._count = identity_of, 0
        self._numbers: dict[object, int] = {}  # by a variable's identity
        if isinstance(groups, list | tuple) and all(isinstance(g, list | tuple) for g in groups):
            numbered = reversed(list(enumerate(groups)))
            self._numbers = {identity_of(each): n for n, group in numbered for each in group}
        elif hasattr(groups, "__index__") and operator.index(groups) > 0:
            self._count = operator.index(groups)
        elif groups is not None:
            raise UsageError(
                f"groups must be above 0, or a list of lists of variables, not {groups!r}"
            )

    def leaders(self, present: list[int], sources: Sequence[Any]) -> dict[int, int]:
        """For each index in `present`, the first index of its group."""
        keys: list[object] = list(present)
        if self._count:
            size, longer = divmod(len(present), self._count)
            lengths = [size + (each < longer) for each in range(min(self._count, len(present)))]
            keys = [each for each, n in enumerate(lengths) for _ in range(n)]
        elif self._numbers:
            keys = [self._numbers.get(self._identity_of(sources[i]), ("alone", i)) for i in present]
        first: dict[object, int] = {}
        return {i: first.setdefault(key, i) for i, key in zip(present, keys, strict=True)}
