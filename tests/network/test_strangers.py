"""Garbage, oversized and half-sent messages and idle connections, on a job's own ports."""

import contextlib
import random
import signal
import socket
import struct

import psutil
import pytest
import zmq

from support.bare import PRELUDE, BareJob, status
from support.jobs import system_ucx
from support.processes import python, wait_until
from support.tiers import slow

WAITING = "exchange(); print('training', flush=True); wait_for_file(); exchange()"
ZMTP = b"\xff" + bytes(8) + b"\x7f\x03\x01" + b"NULL".ljust(20, b"\0") + bytes(32)
READY = b"\x04\x1c\x05READY\x0bSocket-Type\x00\x00\x00\x06DEALER"
NUISANCES = [
    b"\xff",
    b"GET / HTTP/1.1\r\n\r\n",
    random.Random(0).randbytes(100_000),
    ZMTP[:30],
    ZMTP + READY + b"\x02" + struct.pack(">Q", 1 << 40),  # far too long
    ZMTP + READY + b"\x02" + struct.pack(">Q", 200_000) + b"half",
    *[b""] * 200,
]


def listeners(process):
    """Of a process that the test started."""
    sockets = psutil.Process(process.popen.pid).net_connections("all")
    tcp = {tuple(each.laddr) for each in sockets if each.status == psutil.CONN_LISTEN}
    prefix = f"@byteps_like-{process.popen.pid}-"
    names = {each.laddr for each in sockets if str(each.laddr).startswith(prefix)}
    return [*tcp, *(f"\0{name[1:]}" for name in names)]


def pester(address, held, patience=30):
    """Returns whether it could connect at all."""
    kind = (socket.AF_UNIX, socket.SOCK_SEQPACKET) if isinstance(address, str) else ()
    for nuisance in NUISANCES:
        connection = held.enter_context(socket.socket(*kind))
        connection.settimeout(patience)
        if connection.connect_ex(address) != 0:
            return False
        with contextlib.suppress(OSError):
            if nuisance:
                connection.sendall(nuisance)
    return True


@pytest.mark.parametrize("secret", [slow(""), "s"])
def test_the_control_port(sandbox, secret):
    job = BareJob(sandbox, "shm", WAITING, BYTEPS_SECRET=secret).wait_until_training()
    scheduler = psutil.Process(job.scheduler.popen.pid)
    memory = scheduler.memory_info().rss
    with contextlib.ExitStack() as held:
        (address,) = listeners(job.scheduler)
        assert pester(address, held)
        context = held.enter_context(zmq.Context())
        flood = held.enter_context(context.socket(zmq.DEALER))
        flood.linger, flood.sndtimeo, flood.sndhwm = 0, 1000, 10
        flood.connect("tcp://{}:{}".format(*address))
        with contextlib.suppress(zmq.Again):
            for _ in range(2000):
                flood.send(bytes(200_000))
        assert [each["state"] for each in status(job.settings)["processes"]].count("lost") == 0
        assert scheduler.memory_info().rss - memory < 100 << 20  # the flood is 400 MB
        job.go_on_and_succeed()


@pytest.mark.parametrize("transport", ["shm", slow("ucx"), slow("the system's ucx")])
def test_data_ports_during_start_up_and_after_it(sandbox, transport):
    settings = sandbox.cluster_settings(2, 0, BYTEPS_TRANSPORT=transport.split()[-1])
    if "system" in transport:
        settings["BYTEPS_UCX_LIBRARY"] = system_ucx()
    scheduler = sandbox.role(settings, "scheduler")
    slow = sandbox.start(python(PRELUDE + WAITING), settings | {"DMLC_WORKER_ID": 1})
    wait_until(lambda: status(settings)["processes"])
    slow.popen.send_signal(signal.SIGSTOP)  # so the other rank's ports stay open
    target = sandbox.start(python(PRELUDE + WAITING), settings | {"DMLC_WORKER_ID": 0})
    wait_until(lambda: any(each["transport"] for each in status(settings)["processes"]))
    addresses = listeners(target)
    assert len(addresses) == (1 if transport == "shm" else 2)

    with contextlib.ExitStack() as held:
        assert all(pester(address, held) for address in addresses)
        slow.popen.send_signal(signal.SIGCONT)
        target.wait_for_output("training")
        assert not any(pester(address, held, patience=1) for address in addresses)
        (sandbox.folder / "go").touch()
        for process in (target, slow, scheduler):
            process.expect(0)
