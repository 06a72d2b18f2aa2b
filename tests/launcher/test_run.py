"""`byteps_like.run`, from a script and in a real notebook kernel."""

import re
import sys

import pytest
from jupyter_client import KernelManager

import byteps_like as bps
from byteps_like import horovod
from support.processes import DEADLINE, ROOT, python, wait_until

CELL = """
import os, time, tensorflow as tf, byteps_like
tf.ones(1) + 1
offset = 100
def work(mode):
    byteps_like.init()
    rank = byteps_like.rank()
    print("hello from", rank, "é")
    if mode == "fail" and rank == 1: raise KeyError("on purpose")
    if mode == "wait": time.sleep(200)
    return offset + rank + int(byteps_like.push_pull(1, op=byteps_like.Sum))
"""


class Kernel:
    def __init__(self, sandbox):
        self.sandbox, self.manager = sandbox, KernelManager(ip="127.0.0.1")
        self.manager.start_kernel(env=sandbox.environment(), cwd=sandbox.folder)
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(DEADLINE)

    def begin(self, code):
        self._request, self.shown = self.client.execute(code), ""
        return self

    def read(self, until=None):
        """Until the cell has shown `until` twice, or has ended."""
        while until is None or self.shown.count(until) < 2:
            message = self.client.get_iopub_msg(timeout=DEADLINE)
            content = message["content"]
            if message["parent_header"].get("msg_id") == self._request:
                self.shown += content.get("text", "") + "\n".join(content.get("traceback", []))
                if content.get("execution_state") == "idle":
                    break
        return re.sub(r"\x1b\[[\d;]*m", "", self.shown)

    def assert_alone(self):
        own = [self.manager.provisioner.pid]
        wait_until(lambda: [each.pid for each in self.sandbox.alive()] == own, 10)


@pytest.fixture
def kernel(sandbox):
    kernel = Kernel(sandbox)
    yield kernel
    kernel.client.stop_channels()
    kernel.manager.shutdown_kernel(now=True)
    sandbox.assert_nothing_left()


@pytest.mark.slow
def test_in_a_kernel_that_has_tensorflow(kernel):
    kernel.begin(CELL).read()
    for workers, results in ((2, "[102, 103]"), (3, "[103, 104, 105]")):
        shown = kernel.begin(f"print(byteps_like.run(work, {workers}, 1, args=['add']))").read()
        assert "[1] hello from 1 é" in shown
        assert results in shown
        kernel.assert_alone()

    shown = kernel.begin("byteps_like.run(work, np=2, args=['fail'])").read()
    assert re.search(r'on rank 1:.*in work\n.*raise KeyError\("on purpose"\)', shown, re.S), shown
    assert shown.rstrip().endswith("KeyError: 'on purpose'")

    kernel.begin("byteps_like.run(work, np=2, servers=1, args=['wait'])").read("hello")
    kernel.manager.interrupt_kernel()
    assert "KeyboardInterrupt" in kernel.read()
    kernel.assert_alone()

    kernel.begin("byteps_like.run(work, np=2, servers=1, args=['wait'])").read("hello")
    kernel.manager.restart_kernel(now=True)
    kernel.assert_alone()


@pytest.mark.alone
def test_the_example_notebook(sandbox):
    jupyter = [sys.executable, "-m", "jupyter", "execute", ROOT / "examples/notebook.ipynb"]
    sandbox.start([*jupyter, "--output", sandbox.folder / "executed"]).expect(0)
    executed = (sandbox.folder / "executed.ipynb").read_text()
    assert "Epoch 15/15" in executed
    assert float(re.search(r"held-out accuracy ([\d.]+)%", executed)[1]) >= 95
    sandbox.assert_nothing_left()


FAILURES = """
import os, threading, pytest, byteps_like as bps
bps.alias("horovod")
import horovod
class Odd(Exception):
    def __init__(self, a, b): super().__init__(a + b)
def odd(): raise Odd("x", "y")
def killed(): bps.init(); bps.rank() and os.kill(os.getpid(), 9)
lock = threading.Lock()
assert horovod.run(lambda a, b: (bps.init(), bps.rank() + a + b)[1], (1,), {"b": 2}, 2) == [3, 4]
assert bps.run(lambda: os.environ["WORD"], env={"WORD": "$HOME"}) == ["$HOME"]
for call, error, text in [
    (lambda: bps.run(odd), RuntimeError, "rank 0 raised Odd: xy"),
    (lambda: bps.run(lambda: exit(3)), RuntimeError, "raised SystemExit: 3"),
    (lambda: bps.run(killed, 2), bps.JobError, "rank 1 .* was killed by SIGKILL"),
    (lambda: bps.run(lambda: lock), TypeError, "cannot send the function"),
    (lambda: bps.run(threading.Lock), TypeError, "cannot pickle"),
    (lambda: bps.run(int, env={"BYTEPS_TIMEOUT": "soon"}), bps.JobError, "BYTEPS_TIMEOUT is"),
    (lambda: horovod.run(lambda: 1 / 0), RuntimeError, "raised ZeroDivisionError"),
]:
    with pytest.raises(error, match=text): call()
"""


def test_results_and_failures_reach_a_script(sandbox):
    sandbox.start(python(FAILURES)).expect(0)
    sandbox.assert_nothing_left()


def test_wrong_arguments_start_nothing():
    for call, text in [
        (lambda: bps.run(int, np=0), "np must be 1 or more"),
        (lambda: horovod.run(int, hosts="a:1", hostfile="b"), "not both"),
        (lambda: horovod.run(int, use_gloo=True, use_mpi=True), "not both"),
    ]:
        with pytest.raises(ValueError, match=text):
            call()
