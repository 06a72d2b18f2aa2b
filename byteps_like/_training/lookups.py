"""The gradients that a layer's look-ups leave for its table, until an optimizer pushes them.

A table's layer has one small weight, its *anchor*. Each look-up's derivative leaves the rows'
gradients here, and gives the anchor a known gradient. Whatever a program then does to all gradients
it also does to that one: a loss scale, a mean or a sum over ranks or passes, clipping by norm. So
the anchor's gradient says by how much to multiply the rows'.
"""

import math
import threading
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from byteps_like._core import collectives, job as _job
from byteps_like._core.operations import Sum
from byteps_like._core.tables import pushing
from byteps_like._log import logger
from byteps_like.errors import UsageError
from byteps_like.tables import Table

ANCHOR_SHAPE = (2,)

# Small enough to add little to a norm, and large enough for float16.
_UNIT = 2.0**-10
_PASSES_UNTIL_WARNING = 100
_TOLERANCE = 0.01  # for gradients that have been float16


@dataclass
class _Entry:
    ids: NDArray[np.int64]
    rows: NDArray[np.float32]
    mark: NDArray[np.float32]  # what it has added to the anchor's gradient
    scale: float | None = None  # the loss scale, if a scaler has said so


class Lookups:
    def __init__(self, table: Table, remedy: str) -> None:
        """`remedy` says how to have the table trained."""
        self.table, self._remedy = table, remedy
        self.is_claimed = False  # by an optimizer that pushes
        self._lock = threading.Lock()
        self._entries: list[_Entry] = []
        self._job: object = None
        self._passes, self._is_forward, self._has_warned = 0, True, False

    def pull(self, ids: NDArray[np.integer], padding: int | None) -> NDArray[np.float32]:
        self._is_forward = True
        if padding is None:
            return self.table.pull(ids)
        rows = np.zeros((*ids.shape, self.table.dim), np.float32)
        rows[ids != padding] = self.table.pull(ids[ids != padding])
        return rows

    def leave(
        self,
        ids: NDArray[np.integer],
        rows: NDArray[np.float32],
        padding: int | None,
        weights: tuple[float, float] | None = None,
    ) -> NDArray[np.float32]:
        """Keeps the gradients, which the caller must not change afterwards. Returns the anchor's.

        That is NaN if they are not finite, so that a loss scaler skips the step. Its second number
        differs between look-ups, and shows whether the optimizer was given all that are here,
        and nothing else. A caller that knows that by other means gives both `weights` itself.
        """
        ids, rows = ids.reshape(-1), rows.reshape(-1, self.table.dim)
        if padding is not None:
            ids, rows = ids[ids != padding], rows.compress(ids != padding, axis=0)
        entry = _Entry(ids.astype(np.int64), rows, np.zeros(2, np.float32))
        with self._lock:
            self._count_pass()
            entry.mark[:] = weights or (1, 1 / (len(self._own_entries()) + 2))
            entry.mark *= _UNIT
            self._own_entries().append(entry)
        return entry.mark.copy() if np.isfinite(entry.rows).all() else entry.mark * np.nan

    def unscale(self, is_finite: bool, scale: float) -> None:
        """Takes a loss scaler's verdict on the latest pass, since passes may differ in scale."""
        with self._lock:
            entries = self._own_entries()
            entries[:] = (each for each in entries if is_finite or each.scale is not None)
            for each in entries:
                each.scale = each.scale or scale

    def keep_only(self, first: int, end: int | None = None) -> None:
        with self._lock:
            self._entries = self._own_entries()[first:end]

    def take(self) -> list[_Entry]:
        with self._lock:
            entries, self._entries = self._own_entries(), []
        return entries

    def __len__(self) -> int:
        with self._lock:
            return len(self._own_entries())

    def _own_entries(self) -> list[_Entry]:
        """An elastic job drops what it has accumulated when it forms again."""
        job = _job.current()
        if self._job is not job.token:
            self._job, self._entries = job.token, []
            job.before_leaving.add(self._warn_if_unclaimed)
        return self._entries

    def _count_pass(self) -> None:
        if self._is_forward and not self.is_claimed:
            self._passes += 1
            if self._passes >= _PASSES_UNTIL_WARNING:
                self._entries = []  # or they would fill the memory
                self._warn_if_unclaimed()
        self._is_forward = False

    def _warn_if_unclaimed(self) -> None:
        if self._passes > 1 and not (self.is_claimed or self._has_warned):
            self._has_warned = True
            logger.warning(
                "table %r has had gradients in %d passes, but none was pushed, so it does not "
                "learn. %s, or freeze its layer.",
                *(self.table.name, self._passes, self._remedy),
            )


def push(
    layers: Sequence[Lookups],
    gradients: Sequence[NDArray[np.floating] | None],
    are_reduced: bool,
) -> None:
    """Pushes to the layers' tables in one step. `gradients` are those of their anchors."""
    taken = [each.take() for each in layers]
    marks = np.zeros((len(layers), 2))
    for own, entries in zip(marks, taken, strict=True):
        own += sum(each.mark.astype(np.float64) / (each.scale or 1) for each in entries)
    is_together = not _job.is_asynchronous()
    name = ", ".join(dict.fromkeys(each.table.name for each in layers))
    totals = collectives.push_pull(marks, f"look-ups in {name:.200}", Sum) if is_together else marks
    by_table: dict[str, list[int]] = {}
    for number in np.flatnonzero(totals[:, 0]).tolist():  # no rank has used the others
        by_table.setdefault(layers[number].table.name, []).append(number)

    def rows_of(numbers: list[int]) -> pushing.Rows:
        table = layers[numbers[0]].table
        parts = []
        for number in filter(taken.__getitem__, numbers):
            if layers[number].table._shared() is not table._shared():
                raise UsageError(f"two different tables are called {table.name!r}; rename one")
            expected = totals[number] if are_reduced else marks[number]
            factor = _factor(table, gradients[number], expected)
            factor /= _job.size() if is_together and not are_reduced else 1
            if math.isfinite(factor):
                parts += [(each, factor / (each.scale or 1)) for each in taken[number]]
        return _joined(table, parts)

    if by_table:
        pushing.push(lambda: list(map(rows_of, by_table.values())), divisor=1, overlaps=True)


def _joined(table: Table, parts: Sequence[tuple[_Entry, float]]) -> pushing.Rows:
    """Each entry comes with its factor. The rows of a single one are not copied."""
    if len(parts) == 1:
        ((entry, factor),) = parts
        return pushing.Rows(table._shared(), entry.ids, entry.rows, table.rate, factor)
    ids = np.concatenate([np.empty(0, np.int64), *(entry.ids for entry, _ in parts)])
    rows, end = np.empty((len(ids), table.dim), np.float32), 0
    for entry, factor in parts:
        start, end = end, end + len(entry.ids)
        np.multiply(entry.rows, np.float32(factor), rows[start:end])
    return pushing.Rows(table._shared(), ids, rows, table.rate)


def _factor(
    table: Table, gradient: NDArray[np.floating] | None, marks: NDArray[np.float64]
) -> float:
    if gradient is None or marks[0] == 0:
        return math.nan
    factor, again = (np.asarray(gradient, np.float64) / marks).tolist()
    if not math.isfinite(factor):
        warnings.warn(f"Table {table.name!r} skips gradients that are not finite.", stacklevel=1)
    elif abs(again - factor) > _TOLERANCE * abs(factor):
        raise UsageError(
            f"table {table.name!r} cannot tell how its gradients were scaled: either they are from "
            "a pass that the optimizer was not given, or its layer's anchor had its gradient "
            "clipped by value or added to. Leave that weight out of such code"
        )
    return float(factor)
