"""Stands in for a container engine: it follows docker/Dockerfile on this machine.

An image is a folder with a virtual environment. Debian's packages are this machine's own.
"""

import dataclasses
import json
import os
import shutil
import sys
from pathlib import Path

from dockerfile_parse import DockerfileParser

from support.processes import ROOT

DOCKERFILE = ROOT / "docker/Dockerfile"
_FOLDERS = ("/source", "/wheels", "/home/trainer")
# The user may still read everything, since this machine's Python may lie in root's home.
_ONLY_READING = "--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"


@dataclasses.dataclass
class Image:
    root: Path
    variables: dict
    user: str = "0:0"
    folder: str = "/"
    entry_point: tuple = ()
    default_command: tuple = ()

    def command(self, arguments):
        """As process 1 of its own namespace."""
        user, group = self.user.split(":")
        become = ["setpriv", f"--reuid={user}", f"--regid={group}", "--clear-groups"]
        alone = ["unshare", "--pid", "--fork", "--mount-proc", f"--wd={self.root}{self.folder}"]
        program = [*self.entry_point, *(arguments or self.default_command)]
        return [*alone, *become, *_ONLY_READING, "--no-new-privs", *program]


def _rooted(text, root):
    for folder in _FOLDERS:
        text = text.replace(folder, f"{root}{folder}")
    return text


def build_images(sandbox):
    """By the names of their stages."""
    images, arguments = {}, {}
    with DOCKERFILE.open("rb") as file:
        steps = DockerfileParser(fileobj=file).structure
    for step in steps:
        kind, text = step["instruction"], step["value"]
        if kind == "FROM":
            base, _, name = text.split()
            image = images[name] = _start(sandbox, sandbox.folder / name, images.get(base), base)
        elif kind == "RUN" and text.startswith("pip "):
            _run(sandbox, image, text, arguments)
        elif kind == "COPY":
            _copy(image, text.split(), images)
        elif kind in ("ARG", "ENV"):
            (arguments if kind == "ARG" else image.variables).update([text.split("=")])
        elif kind == "USER":
            image.user = text
        elif kind == "WORKDIR":
            image.folder = text
            Path(f"{image.root}{text}").mkdir(parents=True)
        elif kind == "ENTRYPOINT":
            image.entry_point = json.loads(text)
        elif kind == "CMD":
            image.default_command = json.loads(text)
        else:
            assert kind == "COMMENT" or text.startswith("apt-get "), f"cannot follow {kind} {text}"
    return images


def _start(sandbox, root, parent, base):
    if parent is None:
        assert base.startswith("python:")
        sandbox.start([sys.executable, "-m", "venv", root]).expect(0)
    else:
        shutil.copytree(parent.root, root, symlinks=True)
        for script in (root / "bin").iterdir():
            if not script.is_symlink():
                moved = script.read_bytes().replace(bytes(parent.root), bytes(root))
                script.write_bytes(moved)
    own = {"PATH": f"{root}/bin:{os.defpath}", "PYTHONPATH": "", "HOME": f"{root}/home/trainer"}
    if parent is None:
        return Image(root, own)
    return dataclasses.replace(parent, root=root, variables=parent.variables | own)


def _run(sandbox, image, line, arguments):
    # With this machine's home, where pip's settings are.
    variables = image.variables | arguments | {"HOME": Path.home()}
    command = ["sh", "-c", _rooted(line, image.root)]
    sandbox.start(command, variables, cwd=f"{image.root}{image.folder}").expect(0, 1200)


def _copy(image, words, images):
    *sources, target = words
    origin = images[sources.pop(0).partition("=")[2]].root if "=" in sources[0] else ROOT
    target = image.root / str(Path(image.folder, target)).lstrip("/")
    for source in (origin / each.lstrip("/") for each in sources):
        if source.is_dir():
            shutil.copytree(source, target, symlinks=True)
        else:
            shutil.copy(source, target)
