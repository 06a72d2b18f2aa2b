"""The flags of `horovodrun` that are not `bpslaunch`'s own: each works, or says why not."""

import argparse
import importlib.util
import os
import shlex
import sys
from typing import Any

from byteps_like._config import values as _values
from byteps_like._config.environment import read_settings
from byteps_like._version import __version__
from byteps_like.launcher.arguments import argument, integer

# Flags that set a variable: the flag, the variable, and the value's name or else the value.
_SETTING = [
    ("--start-timeout", "BYTEPS_START_TIMEOUT", "TIME"),
    ("--elastic-timeout", "BYTEPS_ELASTIC_TIMEOUT", "TIME"),
    ("--timeline-filename", "HOROVOD_TIMELINE", "FILE"),
    ("--stall-check-warning-time-seconds", "HOROVOD_STALL_CHECK_TIME_SECONDS", "N"),
    ("--stall-check-shutdown-time-seconds", "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS", "N"),
    ("--no-stall-check", "HOROVOD_STALL_CHECK_DISABLE", "1"),
    ("--stall-check", "HOROVOD_STALL_CHECK_DISABLE", "0"),
]
# Flags without effect, by the reason. Each `=` stands for a value.
_WITHOUT_EFFECT = {
    "the engine needs neither Gloo nor MPI": "--gloo --mpi --mpi-threads-disable "
    "--no-mpi-threads-disable --tcp --num-nccl-streams=",
    "see BYTEPS_HEARTBEAT_TIMEOUT and BYTEPS_TIMEOUT": "--gloo-timeout-seconds=",
    "no checks of hosts are cached": "--disable-cache",
    "there is no negotiation cycle, and batching needs no tuning": "--fusion-threshold-mb= "
    "--cycle-time-ms= --cache-capacity= --timeline-mark-cycles --no-timeline-mark-cycles "
    "--autotune --no-autotune --autotune-log-file= --autotune-warmup-samples= "
    "--autotune-steps-per-sample= --autotune-bayes-opt-max-samples= "
    "--autotune-gaussian-process-noise=",
    "a host's workers always sum among themselves first": "--hierarchical-allreduce "
    "--no-hierarchical-allreduce --hierarchical-allgather --no-hierarchical-allgather",
    "the launcher pins nothing": "--thread-affinity=",
    "see --prefix-output-with-timestamp": "--log-with-timestamp --log-without-timestamp "
    "--log-hide-timestamp --no-log-hide-timestamp",
    "a slot that fails is retried after a growing pause": "--blacklist-cooldown-range==",
}
_REFUSED = {
    "--config-file": "give the file's settings as flags or as environment variables",
    "--mpi-args": "for `-x NAME`, give that to bpslaunch; or run `mpirun ARGS python train.py`",
    "--binding-args": "run `mpirun ARGS python train.py`",
    "--jsrun": "use --hostfile",
    "--reset-limit": "use --max-restarts, which counts replaced processes",
}
_LEVELS = ("trace", "debug", "info", "warning", "error", "fatal")


class _Unsupported(argparse.Action):
    """`const` says why the flag has no effect, or what replaces a flag that is refused."""

    def __call__(self, parser: Any, namespace: Any, values: Any, flag: str | None = None) -> None:
        if flag in _REFUSED:
            parser.error(f"{flag} is not supported; {self.const}")
        print(f"bpslaunch: {flag} has no effect: {self.const}", file=sys.stderr)


class _CheckBuild(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, flag: str | None = None) -> None:
        mark = "X" if importlib.util.find_spec("tensorflow") else " "
        print(f"byteps_like {__version__}\n\nAvailable Frameworks:\n    [{mark}] TensorFlow")
        print("\n`bpsctl doctor` checks the transports.")
        parser.exit()


def add_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("as in horovodrun", "Its other flags say what replaces them.")
    group.add_argument("-p", "--ssh-port", type=integer(1, 65535), metavar="PORT")
    group.add_argument("-i", "--ssh-identity-file", metavar="FILE")
    group.add_argument(
        "--network-interface",
        "--network-interfaces",
        action="append",
        metavar="NAMES",
        help="sets DMLC_INTERFACE",
    )
    for flag, variable, value in _SETTING:
        how: Any = (
            {"action": "store_const", "const": value} if value.isdecimal() else {"metavar": value}
        )
        group.add_argument(flag, dest=variable, help=f"sets {variable}={value}", **how)
    group.add_argument(
        "--log-level",
        dest="BYTEPS_LOG_LEVEL",
        type=argument(_values.one_of(*_LEVELS)),
        metavar="LEVEL",
        help="sets BYTEPS_LOG_LEVEL",
    )
    group.add_argument("-cb", "--check-build", action=_CheckBuild, nargs=0, help=argparse.SUPPRESS)
    hidden: Any = {"action": _Unsupported, "help": argparse.SUPPRESS}
    for why, flags in _WITHOUT_EFFECT.items():
        for flag in flags.split():
            group.add_argument(flag.rstrip("="), nargs=flag.count("="), const=why, **hidden)
    for flag, remedy in _REFUSED.items():
        group.add_argument(flag, nargs="*", const=remedy, **hidden)


def variables(options: argparse.Namespace) -> dict[str, str]:
    chosen = {name: text for name, text in vars(options).items() if name.isupper() and text}
    if options.network_interface:
        chosen["DMLC_INTERFACE"] = ",".join(options.network_interface)
    more = ["-p", str(options.ssh_port)] if options.ssh_port else []
    more += ["-i", options.ssh_identity_file] if options.ssh_identity_file else []
    if more:
        ssh = read_settings({"BYTEPS_SSH": os.environ.get("BYTEPS_SSH", "")}).ssh
        chosen["BYTEPS_SSH"] = f"{ssh} {shlex.join(more)}"
    return chosen
