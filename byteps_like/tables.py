"""Embedding tables whose rows lie on the servers, and the optimizers that run there."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from byteps_like import _native
from byteps_like._arguments import whole_number
from byteps_like._core import job as _job
from byteps_like._core.arrays import as_array
from byteps_like._core.handles import Handle
from byteps_like._core.tables import definitions, pushing, saving
from byteps_like._core.tables.definitions import (
    SGD,
    Adagrad,
    Adam,
    Ftrl,
    Initializer,
    Normal,
    Optimizer,
    Rate,
    RowwiseAdagrad,
    Uniform,
)
from byteps_like._core.tables.shared import SharedTable, generation, shared_table
from byteps_like.errors import UsageError

__all__ = ["SGD", "Adagrad", "Adam", "Ftrl", "Normal", "RowwiseAdagrad", "Table", "Uniform"]

_MOST_NAME_BYTES = _native.MAX_TABLE_NAME_BYTES - 56  # a job may add to it
_USUAL_OPTIMIZER = Adagrad(0.05)


def _path(folder: str | os.PathLike[str]) -> Path:
    if "://" in os.fspath(folder):
        raise UsageError(f"a table's save must be in a folder that is mounted, not in {folder!r}")
    return Path(folder)


class Table:
    """A row of `dim` floats for every 64-bit id. Every rank makes it with the same arguments.

    An id gets a row of its own at its `min_count`-th push. Until then it has its first values,
    which depend only on `initializer`, `seed` and the id. A row is removed after `steps_to_live`
    pushes without it, or when the table would otherwise grow beyond `max_bytes`. In an elastic job,
    `replicas` hosts each hold a copy of every row.
    """

    def __init__(
        self,
        name: str,
        dim: int,
        optimizer: Optimizer = _USUAL_OPTIMIZER,
        initializer: Initializer | str = "uniform",
        seed: int = 0,
        min_count: int = 1,
        steps_to_live: int | None = None,
        max_bytes: float | None = None,
        replicas: int = 1,
    ) -> None:
        if not (isinstance(name, str) and name.isprintable() and name):
            raise UsageError(f"a table's name must be a printable string, not {name!r}")
        if len(name.encode()) > _MOST_NAME_BYTES:
            raise UsageError(f"a table's name may be at most {_MOST_NAME_BYTES} bytes long")
        limits = min_count, steps_to_live, max_bytes
        definition = definitions.define(dim, optimizer, initializer, seed, *limits)
        self._key = name, definition, whole_number("replicas", replicas, 1)
        self._rate = optimizer.rate
        self._bound: SharedTable | None = None
        if _job.is_initialized():
            self._shared()

    @property
    def name(self) -> str:
        return self._key[0]

    @property
    def dim(self) -> int:
        return self._key[1].dim

    @property
    def rate(self) -> Rate:
        """The optimizer's rate, or its schedule. Every rank may set it to the same new one."""
        return self._rate

    @rate.setter
    def rate(self, rate: Rate) -> None:
        self._rate = definitions.checked_rate(rate)

    def pull(self, ids: ArrayLike) -> NDArray[np.float32]:
        """Gives each id's row. It changes nothing, and a rank may call it alone."""
        return self._shared().pull(pushing.checked_ids(ids, self.name), blocking=True).wait()

    def pull_async(self, ids: ArrayLike) -> Handle[NDArray[np.float32]]:
        """Begins a `pull`. Its rows are those at this call, whatever is pushed afterwards."""
        return self._shared().pull(pushing.checked_ids(ids, self.name), blocking=False)

    def push(self, ids: ArrayLike, gradients: ArrayLike) -> None:
        """Updates the ids' rows once, with their gradients added up and averaged over the ranks.

        Every rank calls it, even with no ids. In asynchronous mode a rank's push is applied alone.
        """
        pushing.push(lambda: [pushing.Rows(self._shared(), ids, gradients, self._rate)])

    def fill(self, values: ArrayLike | None, ids: ArrayLike | None = None) -> None:
        """Gives those ids rank 0's rows of `values`, with new slots. Every rank calls it.

        The ids are 0, 1, 2 and so on by default. The other ranks' arguments do not count.
        """

        def rows() -> list[pushing.Rows]:
            if _job.current().index != 0:
                return [pushing.Rows(self._shared(), [], [], None)]
            matrix = as_array([] if values is None else values)
            if values is None or matrix.ndim == 0:
                raise UsageError(f"rank 0 must give the rows that fill table {self.name!r}")
            own = np.arange(len(matrix)) if ids is None else ids
            return [pushing.Rows(self._shared(), own, matrix, None)]

        pushing.change_together(rows)

    def to_arrays(self) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        """Gives the ids that have rows, in ascending order, and those rows."""
        table, ids, values = self._shared(), [], []
        with generation().lock:
            for bucket in range(_native.BUCKETS):
                rows = table.contents(bucket).rows
                ids.append(rows["id"].copy())
                values.append(rows["values"].copy())
        order = np.argsort(all_ids := np.concatenate(ids))
        joined, values = np.concatenate(values), []
        return all_ids[order], joined[order]

    def save(
        self, folder: str | os.PathLike[str], since: str | os.PathLike[str] | None = None
    ) -> None:
        """Writes the table to `folder`, or with `since` only what has changed since that save.

        One rank may call it, or any number of them at the same step.
        """
        saving.save(self._shared(), _path(folder), None if since is None else _path(since))

    def load(self, folder: str | os.PathLike[str]) -> None:
        """Replaces the table's contents by the save in rank 0's `folder`. Every rank calls it."""
        saving.load(self._shared(), _path(folder))

    def __len__(self) -> int:
        """How many ids have rows."""
        return int(self._shared().states()["records"][:, 0].sum())

    def __bool__(self) -> bool:
        return True  # also while it is empty, and without asking the shards

    def __repr__(self) -> str:
        return f"<Table {self.name!r} with {self._key[1]}>"

    def __getstate__(self) -> dict[str, Any]:
        """A copy stands for the same rows, since they lie in the job."""
        return vars(self) | {"_bound": None}

    def _shared(self) -> SharedTable:
        tables: dict[Any, SharedTable] = _job.current().tables
        if self._bound is None:
            self._bound = shared_table(*self._key)
        elif tables.get(self._key[:2]) != self._bound:
            raise UsageError(
                f"the rows of table {self.name!r} have gone with the job that held them; make the "
                "table anew after init(), and load a save"
            )
        return self._bound
