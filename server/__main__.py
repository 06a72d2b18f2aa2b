"""`python -m byteps_like.server` serves the role that DMLC_ROLE names."""

import argparse
import contextlib
import sys

from byteps_like._settings import read_settings
from byteps_like.errors import JobError
from byteps_like.server.hosting import run_scheduler
from byteps_like.server.roles import exit_code_of, serve


def _main() -> None:
    parser = argparse.ArgumentParser(prog="python -m byteps_like.server", description=__doc__)
    # How the first of one machine's workers hosts a scheduler when there is no launcher.
    parser.add_argument("--meeting-point", help=argparse.SUPPRESS)
    meeting_point = parser.parse_args().meeting_point
    if meeting_point is None:
        serve(read_settings())
    else:
        with contextlib.suppress(JobError):  # the workers say what went wrong
            run_scheduler(meeting_point, read_settings())


if __name__ == "__main__":
    sys.exit(exit_code_of("byteps_like", _main))
