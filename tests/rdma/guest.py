"""`python -m rdma.guest COMMAND...` runs it in a QEMU guest that has a Soft-RoCE device.

The guest has no network, and sees this machine's files read-only.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from support.processes import ROOT

_KERNEL = ROOT / "build/kernel"
_MODULES = "virtio_pci 9pnet_virtio 9p crc32_generic dummy ib_uverbs rdma_ucm rdma_rxe"
_DEADLINE = 2400
_INIT = """#!/bin/busybox sh
/bin/busybox --install -s /bin
for module in /modules/*; do insmod "$module"; done
mkdir /host
mount -t 9p -o trans=virtio,version=9p2000.L,cache=loose,msize=512000,ro host /host
mount -t proc proc /host/proc
mount -t sysfs sys /host/sys
mount -t devtmpfs dev /host/dev
mkdir -p /host/dev/shm
mount -t tmpfs shm /host/dev/shm
chroot /host /bin/sh -c "$(cat /script)"
echo "the guest's command ended with $?"
poweroff -f
"""
_SCRIPT = """set -e
export TMPDIR=/dev/shm PYTHONDONTWRITEBYTECODE=1 {variables}
ip link set lo up
ip link add d0 mtu 9000 up type dummy
ip address add 10.78.0.1/24 dev d0
rdma link add rxe0 type rxe netdev d0
# With the check, UCX 1.13 drops the datagrams that Soft-RoCE loops back.
export UCX_IB_GID_INDEX=1 UCX_UD_VERBS_ETH_DGID_CHECK=n
ulimit -l unlimited
cd {folder}
{command}
"""


def _modules():
    """In the order of loading."""
    (version,) = (_KERNEL / "lib/modules").iterdir()
    subprocess.run(["depmod", "--basedir", _KERNEL, version.name], check=True)
    asking = ["modprobe", "-a", "--show-depends", "-d", _KERNEL, "-S", version.name]
    plan = subprocess.run([*asking, *_MODULES.split()], check=True, capture_output=True, text=True)
    return dict.fromkeys(re.findall(r"^insmod (.*\.ko)", plan.stdout, re.MULTILINE))


def _initial_disk(folder, command):
    root = folder / "root"
    (root / "modules").mkdir(parents=True)
    (root / "bin").mkdir()
    shutil.copy(shutil.which("busybox"), root / "bin")
    for number, module in enumerate(_modules()):
        shutil.copy(module, root / f"modules/{number:03}.ko")
    passed = ("PATH", "PYTHONPATH", "CI", "BYTEPS_UCX_LIBRARY")
    variables = shlex.join(f"{name}={os.environ[name]}" for name in passed if name in os.environ)
    here = shlex.quote(str(Path.cwd()))
    script = _SCRIPT.format(variables=variables, folder=here, command=shlex.join(command))
    (root / "script").write_text(script)
    (root / "init").write_text(_INIT)
    (root / "init").chmod(0o755)
    subprocess.run("find . | cpio --quiet -o -H newc > ../disk", shell=True, cwd=root, check=True)
    return folder / "disk"


def main():
    os.environ["PATH"] += ":/usr/sbin:/sbin"
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        qemu = "qemu-system-x86_64 -accel tcg -cpu Nehalem -smp 2 -m 4G -nic none -no-reboot"
        qemu += " -display none -monitor none -serial chardev:console"
        qemu += (
            " -virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap"
        )
        command = [*qemu.split(), "-chardev", f"stdio,id=console,logfile={log}"]
        command += ["-kernel", next(_KERNEL.glob("boot/vmlinuz-*"))]
        command += ["-initrd", _initial_disk(Path(folder), sys.argv[1:])]
        command += ["-append", "console=ttyS0 quiet loglevel=2 panic=-1 mitigations=off"]
        subprocess.run(command, stdin=subprocess.DEVNULL, check=True, timeout=_DEADLINE)
        ending = re.search(rb"the guest's command ended with (\d+)", log.read_bytes())
    return int(ending[1]) if ending else "the guest stopped before its command had ended"


if __name__ == "__main__":
    sys.exit(main())
