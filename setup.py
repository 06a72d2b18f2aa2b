"""Drives CMake. The metadata is in pyproject.toml."""

import os
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent


class BuildWithCMake(build_ext):
    def run(self) -> None:
        # The Makefile rebuilds an editable install in the same folder.
        build = ROOT / "build/release" if self.editable_mode else Path(self.build_temp).resolve()
        package = Path(self.get_ext_fullpath("byteps_like._native")).resolve().parent
        cores = len(os.sched_getaffinity(0))
        options = ["-DCMAKE_BUILD_TYPE=Release", f"-DPython_EXECUTABLE={sys.executable}"]
        for arguments in (
            # A cache from an earlier build would point into that build's temporary environment.
            ["--fresh", "-S", str(ROOT), "-B", str(build), "-G", "Ninja", *options],
            ["--build", str(build), "--parallel", str(cores)],
            ["--install", str(build), "--prefix", str(package)],
        ):
            subprocess.run(["cmake", *arguments], check=True)


# These two are installed inside the package, where the source tree has only links to them.
BESIDE = ("launcher", "server")
INSIDE = find_packages(include=["byteps_like*"], exclude=[f"*.{name}*" for name in BESIDE])
OUTSIDE = find_packages(include=[f"{name}*" for name in BESIDE])

setup(
    packages=[*INSIDE, *(f"byteps_like.{name}" for name in OUTSIDE)],
    package_dir={f"byteps_like.{name}": name for name in BESIDE},
    ext_modules=[Extension("byteps_like._native", sources=[])],
    cmdclass={"build_ext": BuildWithCMake},
)
