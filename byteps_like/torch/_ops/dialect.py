"""Where BytePS and Horovod behave differently in PyTorch."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from byteps_like._core import job as _job
from byteps_like._core.elastic import HorovodInternalError
from byteps_like.errors import JobError, UsageError


@dataclass(frozen=True)
class Dialect:
    is_horovod: bool

    @contextlib.contextmanager
    def errors(self) -> Iterator[None]:
        """A scope that raises this dialect's class for a failed exchange."""
        try:
            yield
        except JobError as error:
            if self.is_horovod:
                raise HorovodInternalError(str(error)) from error
            raise

    def refusal(self, message: str) -> Exception:
        """For the wrong calls at which Horovod does not raise ValueError."""
        return HorovodInternalError(message) if self.is_horovod else UsageError(message)

    def expect_job(self) -> None:
        if _job.running is None:
            system, module = ("Horovod", "hvd") if self.is_horovod else ("BytePS", "bps")
            raise self.refusal(f"{system} has not been initialized; use {module}.init().")


BYTEPS, HOROVOD = Dialect(is_horovod=False), Dialect(is_horovod=True)
