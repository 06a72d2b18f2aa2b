"""Starts real processes with deadlines, and sees to it that none is left."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
import uuid
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[2]
BPSLAUNCH = str(Path(sys.executable).with_name("bpslaunch"))
BPSCTL = str(Path(sys.executable).with_name("bpsctl"))
DEADLINE = 120
# Every descendant inherits it, so even an orphan can be told from other people's processes.
MARK = "BPS_TEST_SANDBOX"


def wait_until(condition, seconds=DEADLINE):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition did not come true in time"
        time.sleep(0.02)
    return value


def python(script):
    return [sys.executable, "-c", script]


class Sighting:
    """A process as it was when it was seen. It may exit at any time, and this still answers."""

    def __init__(self, process):
        self._process, self.pid = process, process.pid
        with process.oneshot():
            self._name, self._cmdline = process.name(), process.cmdline()
            self.parent_pid, self.user_id = process.ppid(), process.uids().effective
            self.is_stopped = process.status() == psutil.STATUS_STOPPED
        # Last: a process that has begun to exit has none, so the rest is that of a live one.
        self._environ = process.environ()
        if not self._environ:
            raise psutil.NoSuchProcess(self.pid)

    def name(self):
        return self._name

    def cmdline(self):
        return self._cmdline

    def environ(self):
        return self._environ

    def sockets(self):
        """Those that it has now."""
        with contextlib.suppress(psutil.NoSuchProcess):
            return self._process.net_connections("all")
        return []

    def send_signal(self, number):
        with contextlib.suppress(psutil.NoSuchProcess):
            self._process.send_signal(number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _sightings(is_wanted):
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if is_wanted(process):
                found.append(Sighting(process))
    return found


class Process:
    def __init__(self, command, environment, log, **options):
        self.log = log
        with log.open("wb") as output:
            options = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output, **options}
            self.popen = subprocess.Popen(command, env=environment, **options)

    @property
    def output(self):
        return self.log.read_bytes().decode(errors="replace")

    def children(self):
        return _sightings(lambda process: process.ppid() == self.popen.pid)

    def wait(self, seconds=DEADLINE):
        try:
            return self.popen.wait(seconds)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"still running after {seconds} s:\n{self.output}") from None

    def expect(self, code, seconds=DEADLINE):
        """Waits for this exit code, and returns the output."""
        assert self.wait(seconds) == code, self.output
        return self.output

    def wait_for_output(self, text, count=1):
        wait_until(lambda: self.output.count(text) >= count or self.popen.poll() is not None)
        assert self.output.count(text) >= count, self.output


class Sandbox:
    def __init__(self, folder):
        self.folder = folder
        self.processes = []
        self.variables = {}  # for every process
        self._mark = uuid.uuid4().hex
        self._ports = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.alive():
            process.kill()
        for process in self.processes:
            process.popen.wait()
        for port in self._ports:
            port.close()

    def environment(self, env=None):
        foreign = ("DMLC_", "BYTEPS_", "UCX_", "NVIDIA_VISIBLE", "OMP_NUM", "TF_NUM")
        environment = {k: v for k, v in os.environ.items() if not k.startswith(foreign)}
        environment |= {MARK: self._mark, "PYTHONPATH": f"{ROOT / 'tests'}:{ROOT}"}
        environment["OPENBLAS_NUM_THREADS"] = "1"  # idle ones spin whenever NumPy is imported
        return environment | self.variables | {k: str(v) for k, v in (env or {}).items()}

    def start(self, command, env=None, **options):
        environment = self.environment(env)
        log = self.folder / f"{len(self.processes)}.log"
        options.setdefault("cwd", self.folder)
        self.processes.append(Process([str(word) for word in command], environment, log, **options))
        return self.processes[-1]

    def launch(self, *arguments, **options):
        return self.start([BPSLAUNCH, *arguments], **options)

    def free_port(self):
        """A port that stays reserved: only a listener with SO_REUSEADDR, like ZeroMQ, gets it."""
        holder = socket.socket()
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        self._ports.append(holder)
        return holder.getsockname()[1]

    def cluster_settings(self, machines, servers, **more):
        return {
            "DMLC_NUM_WORKER": machines,
            "DMLC_NUM_SERVER": servers,
            "DMLC_PS_ROOT_URI": "127.0.0.1",
            "DMLC_PS_ROOT_PORT": self.free_port(),
            **more,
        }

    def role(self, settings, role, *command, **more):
        return self.launch(*command, env={**settings, "DMLC_ROLE": role, **more})

    def alive(self):
        return _sightings(lambda process: process.environ().get(MARK) == self._mark)

    def assert_nothing_left(self, seconds=10, sparing=()):
        """`sparing` names the programs that the test itself keeps running."""

        def left():
            return [each.cmdline() for each in self.alive() if each.name() not in sparing]

        try:
            wait_until(lambda: not left(), seconds)
        except AssertionError:
            raise AssertionError(f"still running: {left()}") from None

    def logs(self):
        return "\n".join(process.output for process in self.processes)
