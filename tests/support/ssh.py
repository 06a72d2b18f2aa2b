"""A real sshd on some hosts of an emulated cluster."""

import contextlib
import subprocess
from pathlib import Path

from support.jobs import require
from support.processes import MARK, ROOT

_PLACES = [Path("/usr/sbin/sshd"), ROOT / "build/sshd/usr/sbin/sshd"]
# In the host's own mount namespace. In a PID namespace too, so that its sessions end with it.
_PREPARE = """
mount -t tmpfs run /run && mkdir /run/sshd && cp /etc/passwd /run/passwd &&
echo sshd:x:65533:65534::/run/sshd:/bin/false >> /run/passwd &&
mount --bind /run/passwd /etc/passwd && exec unshare --pid --mount-proc --kill-child "$@"
"""


@contextlib.contextmanager
def serving_ssh(sandbox, cluster, hosts):
    """Gives the client's command line."""
    sshd = next(filter(Path.exists, _PLACES), None)
    require(sshd, "needs an sshd; run `make system-packages`")
    key = sandbox.folder / "key"
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    settings = [f"HostKey={key}", f"AuthorizedKeysFile={key}.pub", "StrictModes=no", "PidFile=none"]
    # With a home of its own, a login runs none of this machine's start-up files.
    settings += [f"SetEnv={MARK}={sandbox.environment()[MARK]} HOME={sandbox.folder}"]
    command = ["sh", "-c", _PREPARE, "sh", sshd, "-De", "-f", "/dev/null"]
    command += [f"-o{each}" for each in settings]
    daemons = [sandbox.start(cluster.on(host, command)) for host in hosts]
    try:
        for daemon in daemons:
            daemon.wait_for_output("listening")
        yield f"ssh -F none -i {key} -oStrictHostKeyChecking=no -oUserKnownHostsFile=/dev/null -q"
    finally:
        for daemon in daemons:
            daemon.popen.kill()
