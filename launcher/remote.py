"""Starts a worker on another host, through ssh. This module is also what runs there.

The command and the environment, with the secret, travel on standard input, so no shell sees them.
That input then carries the numbers of signals, and its end kills all that the worker has started.
"""

import contextlib
import json
import os
import shlex
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from byteps_like._cores import thread_settings, usable_cores

_FORWARDED = ("BYTEPS_", "_BYTEPS_", "DMLC_", "HOROVOD_", "KERAS_", "PYTHON", "TF_", "UCX_")
_PATHS = ("PATH", "LD_LIBRARY_PATH", "VIRTUAL_ENV")
_WATCHER = "trap '' HUP INT TERM USR1; while read -r n; do kill -$n 0; done; kill -s KILL 0"


def ssh_command(ssh: str, host: str) -> list[str]:
    return [*shlex.split(ssh), host, f"exec {shlex.join([sys.executable, '-P', '-m', __name__])}"]


def order(command: Sequence[str], environment: Mapping[str, str], slots: int, slot: int) -> bytes:
    kept = {k: v for k, v in environment.items() if k.startswith(_FORWARDED) or k in _PATHS}
    return json.dumps([list(command), kept, str(Path.cwd()), slots, slot]).encode() + b"\n"


def _obey() -> None:
    line = b""
    while not line.endswith(b"\n") and (byte := os.read(0, 1)):  # the rest is the watcher's
        line += byte
    command, given, folder, slots, slot = json.loads(line)
    environment = os.environ | given
    environment |= thread_settings(usable_cores(), slots, slot, environment)
    with contextlib.suppress(PermissionError):  # under sshd it leads a session already
        os.setpgid(0, 0)
    subprocess.Popen(
        ["/bin/sh", "-c", _WATCHER], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    try:
        os.chdir(folder)
        os.execvpe(command[0], command, environment)
    except OSError as error:
        sys.exit(f"cannot run {command[0]!r} in {folder!r} on this host: {error.strerror}")


if __name__ == "__main__":
    _obey()
