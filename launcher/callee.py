"""A worker of `byteps_like.run`: it fetches the function, calls it, and reports the outcome."""

import contextlib
import linecache
import os
import pickle
import sys
import traceback
from dataclasses import dataclass
from multiprocessing.connection import Client

import cloudpickle

from byteps_like._settings import read_settings

ADDRESS, KEY = "_BYTEPS_CALLER", "_BYTEPS_CALLER_KEY"


@dataclass(frozen=True)
class Failure:
    rank: int
    traceback: str
    summary: str
    pickled: bytes

    def exception(self) -> Exception:
        """The worker's own if it can be rebuilt here, and would not end this process."""
        with contextlib.suppress(Exception):
            if isinstance(error := pickle.loads(self.pickled), Exception):
                return error
        return RuntimeError(f"rank {self.rank} raised {self.summary}")


def serve() -> int:
    rank = read_settings().rank
    key = os.environ.pop(KEY).encode()
    with Client(f"\0{os.environ.pop(ADDRESS)}", "AF_UNIX", key) as caller:
        sys.path[:], cells, call = pickle.loads(caller.recv_bytes())
        linecache.cache.update(cells)
        outcome: bytes | Failure
        try:
            function, args, kwargs = pickle.loads(call)
            outcome = cloudpickle.dumps(function(*args, **kwargs))
        except BaseException as error:
            outcome = _failure(rank, error)
        caller.send((rank, outcome))
        caller.recv_bytes()
    return int(isinstance(outcome, Failure))


def _failure(rank: int, error: BaseException) -> Failure:
    inside = error.__traceback__ and error.__traceback__.tb_next
    text = "".join(traceback.format_exception(type(error), error, inside))
    pickled = b""
    with contextlib.suppress(Exception):
        pickled = cloudpickle.dumps(error)
    return Failure(rank, text, f"{type(error).__name__}: {error}", pickled)


if __name__ == "__main__":
    # As the module itself, so that the caller can unpickle a Failure.
    from byteps_like.launcher import callee

    sys.exit(callee.serve())
