"""What is shipped: the sdist, the wheel, and one binary for every processor."""

import platform
import shutil
import sys
import zipfile

import pytest

from support.jobs import require
from support.processes import ROOT
from support.tiers import slow

JOB = """
import importlib.util, numpy as np, byteps_like as bps
bps.init()
assert importlib.util.find_spec("tensorflow") is None
print(set(bps.push_pull(np.full(10**5, bps.rank() + 1), op=bps.Sum).tolist()), bps.__file__)
"""
TENSORFLOW_JOB = """
import byteps_like.keras, byteps_like.tensorflow as bps
bps.init()
print(int(bps.push_pull(1, op=bps.Sum)), bps.__file__)
"""


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_job_runs_from_the_wheel_that_the_sdist_builds(sandbox):
    def run(*command, **env):
        return sandbox.start(command, {"PYTHONPATH": "", **env}).expect(0, seconds=800)

    # `build` makes the wheel from the sdist, in an environment that has no TensorFlow.
    run(sys.executable, "-m", "build", "--outdir", "dist", ROOT)
    (wheel,) = sandbox.folder.glob("dist/*.whl")
    assert len(list(sandbox.folder.glob("dist/*.tar.gz"))) == 1
    venv = sandbox.folder / "venv"
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    run(sys.executable, "-m", "pip", "--python", venv / "bin/python", "install", wheel)
    for transport in ("shm", "ucx"):
        launch = [venv / "bin/bpslaunch", "-np", 2, "--servers", 1, "--transport", transport]
        assert run(*launch, venv / "bin/python", "-c", JOB).count(f"{{3}} {venv}") == 2

    # The wheel's op, in this environment's TensorFlow.
    unpacked = sandbox.folder / "unpacked"
    zipfile.ZipFile(wheel).extractall(unpacked)
    assert (unpacked / "byteps_like/py.typed").exists()
    assert (unpacked / "_byteps_like_torch.py").exists()  # or `import torch` would fail
    assert "class Request" in (unpacked / "byteps_like/_native.pyi").read_text()
    launch = [venv / "bin/bpslaunch", "-np", 2, "env", f"PYTHONPATH={unpacked}"]
    assert run(*launch, sys.executable, "-c", TENSORFLOW_JOB).count(f"2 {unpacked}") == 2


def emulator(name):
    require(platform.machine() == "x86_64" and shutil.which(name), f"needs x86-64 and {name}")
    return name


@pytest.mark.parametrize(("processor", "kernel"), [("qemu64", "portable"), slow("Haswell", "avx2")])
def test_the_same_binary_runs_on_older_processors(sandbox, processor, kernel):
    tests = ROOT / "build/release/tests/cpp/engine_tests"
    require(tests.exists(), "needs the C++ tests, which `make test-cpp` builds")
    command = [emulator("qemu-x86_64"), "-cpu", processor, tests, "--test-case=kernel*,placement*"]
    assert f"best kernel: {kernel}" in sandbox.start(command).expect(0)


@pytest.mark.slow
def test_the_portable_kernel_is_right_on_arm(sandbox):
    sources = [
        "csrc/sum/kernels/kernel.cc",
        "csrc/sum/kernels/kernel_portable.cc",
        "tests/cpp/kernel_test.cc",
    ]
    build = [emulator("aarch64-linux-gnu-g++"), "-std=c++20", "-O1", "-static", "-ffp-contract=off"]
    build += ["-Icsrc", *sources, "tests/cpp/main.cc", "-o", sandbox.folder / "kernels"]
    sandbox.start(build, cwd=ROOT).expect(0)
    assert "best kernel: portable" in sandbox.start([emulator("qemu-aarch64"), "kernels"]).expect(0)
