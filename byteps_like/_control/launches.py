"""What a process makes of the launcher that has started it, and what it says about that."""

import functools
import os
import sys
from typing import NoReturn

from byteps_like._config import launchers
from byteps_like._config.environment import read_settings
from byteps_like._config.launchers import ALONE, Launch
from byteps_like._control.scheduler_lookup import variables_under
from byteps_like._log import logger
from byteps_like._old_python import RUN_MODULE

_MOST_THREADS_OF_A_CORE = 2


def take_place() -> Launch | None:
    """The launch whose rank this process takes, if any. A `ps` task becomes a server instead."""
    launch = launchers.current()
    if launch is None:
        _warn_if_alone()
        return None
    if launch.source and launchers.is_inherited(launch):
        _say_once(f"this process runs alone, since its parent has the rank in {launch.source}")
        return None
    launchers.claim(launch)
    if launch.is_server:
        become_server(launch)
    if launch.source and not os.environ.get("DMLC_PS_ROOT_URI"):
        place = f"rank {launch.rank} of {launch.size}"
        _say_once(f"by {launch.source}, this process is {place}; to run it alone, {ALONE}")
    _warn_if_bound()
    return launch


def become_server(launch: Launch) -> NoReturn:
    _say_once(f"by {launch.source}, this process is a server; to use none, set DMLC_NUM_SERVER=0")
    sys.stdout.flush()
    command = [sys.executable, *RUN_MODULE, "byteps_like.server"]
    os.execve(sys.executable, command, os.environ | variables_under(launch))


def _warn_if_alone() -> None:
    if (sign := launchers.sign_of_others()) and read_settings().size == 1:
        _say_once(
            f"this process runs alone, although {sign}. Give it its rank there, and unset any "
            f"BYTEPS_LOCAL_RANK; or to run alone, {ALONE}"
        )


def _warn_if_bound() -> None:
    ranks = os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE", "")
    if ranks.isdecimal() and os.environ.get("OMPI_COMM_WORLD_LOCAL_RANK") == "0":
        own, of_launcher = (len(os.sched_getaffinity(each)) for each in (0, os.getppid()))
        if own <= _MOST_THREADS_OF_A_CORE and own * int(ranks) < of_launcher:
            _say_once("mpirun has bound this rank and its engine to one core; add `--bind-to none`")


@functools.cache
def _say_once(text: str) -> None:
    logger.warning("%s", text)
