"""`bpslaunch -H` against a real sshd. The launcher is on node0."""

import os
import re
import signal

import pytest

from support.hosts import WHEREABOUTS, named_cluster, places, reports
from support.processes import BPSLAUNCH, python
from support.ssh import serving_ssh

TENSOR_BYTES = 4 << 20


class Remote:
    def __init__(self, sandbox, cluster, ssh):
        self.sandbox, self.cluster, self.ssh = sandbox, cluster, ssh

    def start(self, command, env=None, **options):
        settings = {"BYTEPS_SSH": self.ssh, **(env or {})}
        return self.sandbox.start(self.cluster.on(0, command), settings, **options)

    def launch(self, *arguments, **options):
        return self.start([BPSLAUNCH, *arguments], **options)

    def assert_nothing_left(self):
        self.sandbox.assert_nothing_left(sparing=("sshd", "unshare"))


@pytest.fixture
def remote(sandbox):
    with (
        named_cluster(sandbox.folder, 4) as cluster,
        serving_ssh(sandbox, cluster, [1, 2, 3]) as ssh,
    ):
        yield Remote(sandbox, cluster, ssh)


@pytest.mark.slow
def test_hosts_may_differ_in_workers_and_servers_have_their_own(remote):
    remote.cluster.add_dead_ends()
    hosts = "node1:3,node0:1,node2:4"
    job = remote.launch("-np", 6, "-H", hosts, "--servers", "node3", *WHEREABOUTS)
    wanted = ["node1 0/3", "node1 1/3", "node1 2/3", "node0 0/1", "node2 0/2", "node2 1/2"]
    assert places(job.expect(0)) == wanted
    assert remote.cluster.bytes_sent(3) > TENSOR_BYTES
    remote.assert_nothing_left()


def test_arguments_folder_and_environment_arrive_as_they_were(remote):
    folder = remote.sandbox.folder / "it's a $folder"
    folder.mkdir()
    words = ["a b", "", "$(touch ran)", "`touch ran`", "'\"", "*", "x\ny", "-np", "é", "\udcff"]
    kept = {"KERAS_HOME": "a 'b'\n$c", "ASKED": "; yes", "PYTHONHASHSEED": "7"}
    shown = {**kept, "GIVEN": "a=b", "PRIVATE": None, "HOROVOD_HOSTNAME": "node1"}
    env = {**kept, "PRIVATE": "no", "TF_SHOW": " ".join(shown)}
    options = "-H", "node1", "-x", "ASKED", "-x", "GIVEN=a=b"
    (report,) = reports(
        remote.launch(*options, *WHEREABOUTS, *words, env=env, cwd=folder).expect(0)
    )
    assert (report["arguments"], report["folder"]) == (words, str(folder))
    assert report["variables"] == shown
    assert not list(folder.iterdir())


@pytest.mark.slow
def test_the_secret_is_on_no_command_line_and_all_end_with_a_killed_launcher(remote):
    shell = "sh", "-c", 'sleep 1000 & "$@"', "sh"
    options = "-H", "node1:2,node2", "--servers", "node3", "-x", "HOLD=never"
    job = remote.launch(*options, *shell, *WHEREABOUTS, env={"TF_SHOW": "BYTEPS_SECRET"})
    job.wait_for_output("whereabouts {", 3)
    (secret,) = {each["variables"]["BYTEPS_SECRET"] for each in reports(job.output)}
    everyone = remote.sandbox.alive()
    assert [each.name() for each in everyone].count("sleep") == 3
    assert len(secret) == 32
    assert not [each for each in everyone if secret in " ".join(each.cmdline())]
    job.popen.kill()
    remote.assert_nothing_left()


@pytest.mark.slow
def test_a_remote_failure_is_named_and_ends_the_job(remote):
    script = "import os, time, byteps_like as bps\nbps.init()\n"
    script += "os.kill(os.getpid(), 9) if bps.rank() == 1 else time.sleep(1000)"
    output = remote.launch("-H", "node1,node2", *python(script)).expect(128 + 9)
    assert "rank 1 (on node2) was killed by SIGKILL" in output.splitlines()[-1]
    remote.assert_nothing_left()


@pytest.mark.slow
@pytest.mark.parametrize("told", ["the launcher", "all on the workers' hosts"])
def test_remote_workers_get_time_to_save(remote, told):
    script = """
import time, byteps_like as bps
bps.init()
bps.should_stop()
print("training")
while not bps.should_stop(): time.sleep(0.02)
time.sleep(0.5)
print("saved", bps.push_pull(1, op=bps.Sum))
"""
    job = remote.launch("-H", "node1,node2", "--servers", "node3", *python(script))
    job.wait_for_output("training", 2)
    if told == "the launcher":
        job.popen.terminate()
    else:
        everyone = {each.pid: each for each in remote.sandbox.alive()}
        for worker in [each for each in everyone.values() if each.cmdline() == python(script)]:
            everyone[worker.parent_pid].terminate()
            worker.terminate()
    output = job.expect(128 + signal.SIGTERM if told == "the launcher" else 0)
    assert output.count("saved 2") == 2
    remote.assert_nothing_left()


@pytest.mark.slow
@pytest.mark.parametrize("host", ["unknown-user@node2", "nowhere"])
def test_a_host_that_ssh_cannot_enter_is_named(remote, host):
    env = {"BYTEPS_SSH": f"{remote.ssh} -oBatchMode=yes"}
    output = remote.launch("-H", f"node1,{host}", *WHEREABOUTS, env=env).expect(255)
    assert f"`ssh {host}` must work" in output
    remote.assert_nothing_left()


@pytest.mark.slow
def test_a_folder_that_the_host_lacks_is_named(remote):
    only_here = "sh", "-c", 'mkdir /dev/shm/own && cd /dev/shm/own && exec "$@"', "sh"
    output = remote.start([*only_here, BPSLAUNCH, "-H", "node1", "true"]).expect(2)
    assert "cannot enter '/dev/shm/own' on this host" in output


@pytest.mark.slow
def test_more_workers_on_a_host_than_sshd_takes_logins_at_once(remote):
    output = remote.launch("-H", "node1:24", "printenv", "HOROVOD_RANK").expect(0)
    assert sorted(output.splitlines()) == sorted(f"[{rank}] {rank}" for rank in range(24))


@pytest.mark.slow
def test_a_port_range_gets_a_job_through_firewalls(remote):
    remote.cluster.add_firewalls("41000-41015")
    command = "-H", "node0,node1:2,node2", "--servers", "node3", *WHEREABOUTS
    blocked = remote.launch(*command, env={"BYTEPS_START_TIMEOUT": "12s"})
    assert blocked.wait() != 0
    assert "set BYTEPS_PORT_RANGE" in blocked.output
    output = remote.launch(*command, env={"BYTEPS_PORT_RANGE": "41000-41015"}).expect(0)
    assert len(places(output)) == 4


@pytest.mark.slow
def test_a_host_file_with_logs_and_horovodruns_ssh_flags(remote):
    (remote.sandbox.folder / "hosts").write_text("\ufeff# GPUs\r\nnode1\tslots=2\r\n\r\nnode2\r\n")
    key = remote.sandbox.folder / "key"
    env = {"BYTEPS_SSH": remote.ssh.replace(f"-i {key}", "")}
    options = "--hostfile", "hosts", "-p", 22, "-i", key, "--network-interface", "eth0"
    output = remote.launch(*options, "--output-filename", "logs", *WHEREABOUTS, env=env).expect(0)
    assert places(output) == ["node1 0/2", "node1 1/2", "node2 0/1"]
    (report,) = reports((remote.sandbox.folder / "logs/rank.2/stdout").read_text())
    assert report["host"] == "node2"


@pytest.mark.slow
def test_a_function_runs_on_other_hosts(remote):
    remote.cluster.add_firewalls("41000-41015")
    script = """
import socket, byteps_like as bps
def work():
    bps.init()
    return socket.gethostname(), int(bps.push_pull(1, op=bps.Sum))
print(bps.run(work, np=3, hosts="node1:2,node2", servers="node3"))
"""
    output = remote.start(python(script), {"BYTEPS_PORT_RANGE": "41000-41015"}).expect(0)
    assert "[('node1', 3), ('node1', 3), ('node2', 3)]" in output
    remote.assert_nothing_left()


@pytest.mark.slow
def test_gpus_are_those_of_each_host(remote):
    """A stand-in for the driver's tool lists them."""
    tool = remote.sandbox.folder / "nvidia-smi"
    tool.write_text("#!/bin/sh\nfor n in 0 1 2 3; do echo GPU-$(uname -n)-$n; done\n")
    tool.chmod(0o755)
    env = {"PATH": f"{tool.parent}:{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": "5,6"}
    options = "-H", "node0,node1:2", "--gpus-per-worker", 2
    output = remote.launch(*options, "printenv", "CUDA_VISIBLE_DEVICES", env=env).expect(0)
    assert dict(re.findall(r"\[(\d)\] (.*)", output)) == {
        "0": "5,6",
        "1": "GPU-node1-0,GPU-node1-1",
        "2": "GPU-node1-2,GPU-node1-3",
    }


@pytest.mark.slow
def test_roles_wait_for_a_name_that_does_not_resolve_yet(sandbox):
    with named_cluster(sandbox.folder, 3) as cluster:
        job = {"DMLC_NUM_WORKER": 2, "DMLC_NUM_SERVER": 1, "DMLC_PS_ROOT_PORT": 9000}
        job["DMLC_PS_ROOT_URI"] = "head"

        def start(host, role, *command, **more):
            settings = {**job, "DMLC_ROLE": role, **more}
            return sandbox.start(cluster.on(host, [BPSLAUNCH, *command]), settings)

        waiting = [start(n, "worker", *WHEREABOUTS, DMLC_WORKER_ID=n) for n in (0, 1)]
        waiting += [start(2, "server")]
        scheduler = start(0, "scheduler")
        for each in waiting:
            each.wait_for_output("does not resolve")
        cluster.name_hosts({"head": 0})
        outputs = [each.expect(0) for each in [*waiting, scheduler]]
        assert places("".join(outputs)) == ["node0 0/1", "node1 0/1"]
