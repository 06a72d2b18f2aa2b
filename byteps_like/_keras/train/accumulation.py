"""Adds up a rank's own gradients, for `backward_passes_per_step`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from byteps_like._core import job as _job
from byteps_like._keras.backend import OwnState, backend
from byteps_like._keras.train.pipeline import Pipeline, divided
from byteps_like._keras.variables import identity_of, is_overwritten
from byteps_like._training.backend import Tensor
from byteps_like.errors import UsageError

Reducer = Callable[[Sequence[Tensor]], list[Tensor]]

# In a backup, before a variable's key: its sum, and which rows a sparse sum is of.
SUM_PREFIXES = VALUES, ROWS = "sums/", "rows/"


class Accumulation:
    def __init__(self, pipeline: Pipeline, passes: int, averages: bool) -> None:
        self._pipeline, self._passes, self._averages = pipeline, passes, averages
        self._sums: dict[object, DenseSum] = {}  # by variable
        self._count: OwnState | None = None
        self._era: tuple[object, int] | None = None

    def count(self) -> Tensor:
        """The passes since the last update."""
        return self._counter().read()

    def add(
        self, gradients: Sequence[Tensor], variables: Sequence[Any], reduce: Reducer, counts: bool
    ) -> list[Tensor]:
        """Adds one pass. Returns the reduced sums after the last pass, and zeros before it."""
        if backend.has_strategy():
            raise UsageError("backward_passes_per_step must be 1 under a tf.distribute strategy")
        sums = {
            index: self._sum_for(variable, gradient)
            for index, (gradient, variable) in enumerate(zip(gradients, variables, strict=True))
            if gradient is not None and not is_overwritten(variable)
        }
        totals = {index: each.plus(gradients[index]) for index, each in sums.items()}
        with backend.after(list(totals.values())):
            backend.now_or_in_each_run(self, self.count_anew_after_a_join, totals)
            count = self.count()
            count = self._counter().write((count + 1) % self._passes) if counts else count

        def release() -> dict[int, Tensor]:
            reduced = reduce([totals.get(index) for index in range(len(gradients))])
            results = {}
            for index, each in sums.items():
                result = each.of_own_kind(reduced[index])
                result = divided(result, self._passes) if self._averages else result
                cleared = each.write(each.zeros_like(totals[index]))
                results[index] = backend.followed_by(result, cleared)
            return results

        def keep() -> dict[int, Tensor]:
            return {
                index: backend.followed_by(
                    each.zeros_like(totals[index]), each.write(totals[index])
                )
                for index, each in sums.items()
            }

        results = backend.cond(backend.math.equal(count, 0), release, keep) if sums else {}
        if self._pipeline.reduction.widens:
            results = {index: backend.as_tensor(each) for index, each in results.items()}
        return [results.get(index, own) for index, own in enumerate(gradients)]

    def state(self, variables: Mapping[str, Any]) -> dict[str, Any]:
        """The count of passes and the sums, by their names in a backup."""
        found = {"passes": self._counter().variable}
        for key, variable in variables.items():
            if (own := self._sums.get(identity_of(variable))) is not None:
                found |= {prefix + key: each.variable for prefix, each in own.parts().items()}
        return found

    def make_state(self, dtypes: Mapping[str, str], variables: Mapping[str, Any]) -> None:
        """Makes the sums that a backup has, so that they can be restored."""
        for key, variable in variables.items():
            if VALUES + key in dtypes and identity_of(variable) not in self._sums:
                kind = backend.rows.SparseSum if ROWS + key in dtypes and backend.rows else DenseSum
                self._sums[identity_of(variable)] = kind(variable.shape, dtypes[VALUES + key])

    def all_state(self, variables: Sequence[Any]) -> list[Any]:
        sums = (self._sum_for(each, each) for each in variables if not is_overwritten(each))
        parts = [self._counter(), *(part for each in sums for part in each.parts().values())]
        return [each.variable for each in parts]

    def count_anew_after_a_join(self, session: Any) -> None:
        """Resets the count after a join, so that all ranks update together. The sums are kept."""
        old, self._era = self._era, _job.running.era() if _job.running else None
        if old and self._era and old[0] is self._era[0] and old != self._era:
            self._counter().clear(session)

    def _counter(self) -> OwnState:
        self._count = self._count or backend.new_state((), backend.count_dtype)
        return self._count

    def _sum_for(self, variable: Any, gradient: Tensor) -> "DenseSum":
        pipeline = self._pipeline
        is_sparse = backend.is_sparse(gradient) and not pipeline.sparse_as_dense
        if is_sparse and pipeline.reduction.dialect.is_horovod:
            raise UsageError(
                "as in Horovod, backward_passes_per_step above 1 takes sparse gradients only with "
                "sparse_as_dense=True. The optimizer of byteps_like.tensorflow keeps them sparse"
            )
        if identity_of(variable) not in self._sums:
            stays_sparse = is_sparse and pipeline.reduction.keeps_sparse(gradient)
            kind = backend.rows.SparseSum if stays_sparse else DenseSum
            self._sums[identity_of(variable)] = kind(variable.shape, backend.dtype_of(gradient))
        return self._sums[identity_of(variable)]


class DenseSum:
    """The sum of one variable's gradients."""

    def __init__(self, shape: Any, dtype: Any) -> None:
        self._values = backend.new_state(shape, dtype)

    def parts(self) -> dict[str, OwnState]:
        return {VALUES: self._values}

    def of_own_kind(self, gradient: Tensor) -> Tensor:
        return backend.as_tensor(gradient)

    def plus(self, gradient: Tensor) -> Tensor:
        return self._values.read() + self.of_own_kind(gradient)

    def zeros_like(self, total: Tensor) -> Tensor:
        return backend.math.zeros_like(total)

    def write(self, total: Tensor) -> list[Tensor]:
        return [self._values.write(total)]
