"""`python -m byteps_like.server` serves the role that DMLC_ROLE names."""

import argparse
import contextlib
import sys

from byteps_like._config.environment import read_settings
from byteps_like.errors import JobError
from byteps_like.server.hosting import run_scheduler
from byteps_like.server.roles import exit_code_of, serve


def _main() -> None:
    parser = argparse.ArgumentParser(prog="python -m byteps_like.server", description=__doc__)
    # With these options rank 0 starts a scheduler, when there is no bpslaunch.
    parser.add_argument("--endpoints", nargs="+", help=argparse.SUPPRESS)
    parser.add_argument("--parent", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.endpoints is None:
        serve()
    else:
        with contextlib.suppress(JobError):  # the workers say what went wrong
            run_scheduler(options.endpoints, read_settings(), _tell_parent, options.parent)


def _tell_parent(endpoint: str) -> None:
    print(f"listening at {endpoint}", flush=True)


if __name__ == "__main__":
    sys.exit(exit_code_of("byteps_like", _main))
