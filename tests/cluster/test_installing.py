"""Each way of installing, into a clean environment outside the checkout, and then the demo."""

import re
import shutil
import subprocess
import sys
import tarfile
import zipfile

import pytest

from support.processes import ROOT

pytestmark = pytest.mark.timeout(1800)


@pytest.fixture(scope="module")
def distributions(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run(["make", "-C", ROOT, "wheel", f"DIST={folder}"], check=True)
    (sdist,), (wheel,) = folder.glob("*.tar.gz"), folder.glob("*.whl")
    return sdist, wheel


def install_and_run_the_demo(sandbox, requirement, examples=ROOT / "examples", pip=(), **variables):
    venv = sandbox.folder / "venv"

    def run(*command):
        env = {"PYTHONPATH": "", "PATH": f"{venv}/bin:/usr/bin:/bin", **variables}
        return sandbox.start(command, env).expect(0, 1200)

    try:
        run(sys.executable, "-m", "venv", venv)
        run("pip", "install", *pip, f"byteps_like[tensorflow] @ {requirement}", "scikit-learn")
        assert str(venv) in run("python", "-c", "import byteps_like; print(byteps_like.__file__)")
        demo = shutil.copy(examples / "keras_digits.py", sandbox.folder)
        output = run("bpslaunch", "-np", 2, "--servers", 2, "python", demo)
        assert "the weights of all 2 workers are identical" in output
    finally:
        shutil.rmtree(venv)


def test_from_the_sdist(sandbox, distributions):
    with tarfile.open(distributions[0]) as sdist:
        sdist.extractall(sandbox.folder, filter="data")
    (examples,) = sandbox.folder.glob("byteps_like-*/examples")
    install_and_run_the_demo(sandbox, distributions[0].as_uri(), examples)


def test_from_the_wheel_with_no_compiler_in_reach(sandbox, distributions):
    only_wheels, path = ["--only-binary", ":all:"], sandbox.folder / "venv/bin"
    install_and_run_the_demo(sandbox, distributions[1].as_uri(), pip=only_wheels, PATH=path)


def test_from_a_git_url(sandbox):
    """It installs the last commit. Older pips want a host in the URL."""
    install_and_run_the_demo(sandbox, f"git+{ROOT.as_uri().replace('//', '//localhost', 1)}")


def test_the_wheel_is_portable_and_typed(sandbox, distributions):
    wheel = distributions[1]
    said = " ".join(sandbox.start(["auditwheel", "show", wheel]).expect(0).split())
    assert re.search(r'platform tag: "(manylinux\w+)"', said)[1] in wheel.name
    names = zipfile.ZipFile(wheel).namelist()
    assert {"byteps_like/py.typed", "byteps_like/_native.pyi"} <= set(names)
    assert not [name for name in names if ".libs/" in name], "it links to a library of this machine"
