"""A real Slurm on an emulated cluster. Its controller is on node0, and every host is a node."""

import os
import subprocess

from support.jobs import require
from support.processes import ROOT, wait_until

_PREFIX = ROOT / "build/slurm/usr"
_SETTINGS = """
ClusterName=test
SlurmctldHost=node0({controller})
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
PluginDir={plugins}
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=bf_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
LaunchParameters=use_interactive_step
PartitionName=all Nodes=ALL Default=YES
"""


class Slurm:
    def __init__(self, sandbox, cluster):
        require(_PREFIX.exists(), "needs Slurm; run `make test-cluster`")
        self._sandbox, self._cluster = sandbox, cluster
        folder, hosts = sandbox.folder, range(len(cluster.mbits))
        (plugins,) = _PREFIX.glob("lib/*/slurm-wlm")
        settings = _SETTINGS.format(folder=folder, plugins=plugins, controller=cluster.address(0))
        nodes = [f"NodeName=node{n} NodeAddr={cluster.address(n)} CPUs=8" for n in hosts]
        (folder / "slurm.conf").write_text("\n".join([*nodes, settings]))
        # This plugin, unlike the one that is found by default, starts without touching any cgroup.
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        self._variables = {
            "SLURM_CONF": folder / "slurm.conf",
            "LD_LIBRARY_PATH": plugins,
            "PATH": f"{_PREFIX}/bin:{_PREFIX}/sbin:{os.environ['PATH']}",
        }
        key = folder / "munge.key"
        subprocess.run([_PREFIX / "sbin/mungekey", f"--keyfile={key}"], check=True)
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        self.start("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        wait_until((folder / "munge.socket").exists)
        self.start("slurmctld-wlm", "-D")
        for host in hosts:
            self.start("slurmd-wlm", "-D", "-d", _PREFIX / "sbin/slurmstepd-wlm", host=host)
        wait_until(lambda: self.start("sinfo", "-hN").expect(0).count("idle") == len(hosts))

    def start(self, *command, host=0, env=None, **options):
        on_host = self._cluster.on(host, command)
        return self._sandbox.start(on_host, self._variables | (env or {}), **options)
