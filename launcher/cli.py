"""The `bpslaunch` command line."""

import argparse
import os
import signal
import sys
import textwrap
import threading
from collections.abc import Callable, Sequence

from byteps_like import _alias, _values
from byteps_like._settings import MAX_PROCESSES, TRANSPORTS, VARIABLES, read_settings
from byteps_like._version import __version__
from byteps_like.launcher.arguments import argument
from byteps_like.launcher.elastic_job import Elasticity, run_elastic_job
from byteps_like.launcher.jobs import run_local_job, run_machine
from byteps_like.server.roles import exit_code_of, serve

_DESCRIPTION = """\
Starts a job, and unless it is elastic ends all of it when any of its processes fails.

  bpslaunch -np 4 python train.py                a whole job on this host
  bpslaunch --alias horovod -np 4 python old.py  the same, for a Horovod script
  bpslaunch -np 4 --min-np 2 python train.py     an elastic job, which outlives failures
  DMLC_ROLE=worker bpslaunch python train.py     this machine's workers, in a cluster
  DMLC_ROLE=server bpslaunch                     a summation server
  DMLC_ROLE=scheduler bpslaunch                  the scheduler
"""


def main(arguments: Sequence[str] | None = None) -> int:
    return exit_code_of("bpslaunch", lambda: _launch(arguments))


def _launch(arguments: Sequence[str] | None) -> int | None:
    parser = _parser()
    options = parser.parse_args(arguments)
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    elastic = options.min_np, options.max_np, options.host_discovery_script
    if options.exit_with_input:
        _exit_with_input()
    if options.grace_period is not None:
        os.environ["BYTEPS_GRACE_PERIOD"] = f"{options.grace_period:f}"
    if options.np is None:
        if options.servers is not None or options.transport is not None:
            parser.error("--servers and --transport need -np; a role is set up by its environment")
        if any(elastic):
            parser.error("the elastic options need -np; for a role, set BYTEPS_MIN_WORKERS")
        role = os.environ.get("DMLC_ROLE", "").strip().lower()
        if not role:
            parser.error("give -np N for a job on this host, or set DMLC_ROLE")
        if role != "worker":
            serve(read_settings())
            return None
    if not command:
        parser.error("give the command that the workers run")
    os.environ.update(_alias.environment_for(options.alias, options.legacy_keras))
    if options.np is None:
        return run_machine(command)
    job = command, options.np, options.servers or 0, options.transport
    if not any(elastic):
        if os.environ.get("BYTEPS_MIN_WORKERS"):
            parser.error("with -np, give --min-np instead of BYTEPS_MIN_WORKERS")
        return run_local_job(*job)
    return run_elastic_job(*job, Elasticity(*elastic, options.slots_per_host, options.max_restarts))


def _exit_with_input() -> None:
    """For a caller that holds the other end, and may be killed. The job dies with the launcher."""
    lifeline = os.dup(0)
    with open(os.devnull, "rb") as nothing:  # noqa: PTH123
        os.dup2(nothing.fileno(), 0)

    def watch() -> None:
        while os.read(lifeline, 4096):
            continue
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="bpslaunch",
        usage="bpslaunch [-np N [--servers K] [--transport T]] [--alias NAME] COMMAND...",
        description=_DESCRIPTION,
        epilog=_environment_help(),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("-np", "--num-proc", dest="np", type=_count(1), metavar="N", help="workers")
    parser.add_argument(
        "--servers", type=_count(0), metavar="K", help="summation servers (default: workers sum)"
    )
    parser.add_argument(
        "--transport", choices=TRANSPORTS, help="ucx makes every worker a node of its own"
    )
    parser.add_argument(
        "--grace-period",
        type=argument(_values.seconds),
        metavar="TIME",
        help="for the workers to save after SIGTERM or SIGUSR1 (default: 7s)",
    )
    elastic = parser.add_argument_group("an elastic job", "Any of the first three makes it one.")
    for flag, meaning in (
        ("min", "with fewer workers it waits (default: N)"),
        ("max", "the most workers (default: all slots)"),
    ):
        spellings = f"--{flag}-np", f"--{flag}-num-proc"
        elastic.add_argument(*spellings, type=_count(1), metavar="N", help=meaning)
    elastic.add_argument(
        "--host-discovery-script", metavar="SCRIPT", help="prints a `host:slots` line for each host"
    )
    elastic.add_argument(
        "--slots-per-host", type=_count(1), default=1, metavar="N", help="where it names none"
    )
    elastic.add_argument(
        "--max-restarts", type=_count(0), default=10, metavar="R", help="in all (default: 10)"
    )
    parser.add_argument("--exit-with-input", action="store_true", help=argparse.SUPPRESS)
    _alias.add_options(parser)
    parser.add_argument("--version", action="version", version=__version__)
    parser.add_argument(
        "command", nargs=argparse.REMAINDER, metavar="COMMAND", help="run as it is, by no shell"
    )
    return parser


def _count(lowest: int) -> Callable[[str], int]:
    return argument(_values.integer(lowest, MAX_PROCESSES))


def _environment_help() -> str:
    lines = ["environment:"]
    for variable in VARIABLES.values():
        text = f"{variable.meaning} Default: {variable.default}.".replace("`", "")
        first = f"  {variable.name:<26}"
        lines += textwrap.wrap(text, 96, initial_indent=first, subsequent_indent=" " * len(first))
    return "\n".join(lines)


if __name__ == "__main__":
    sys.exit(main())
