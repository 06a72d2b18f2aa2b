"""Makes `import horovod...` or `import byteps...` give this package's modules."""

import argparse
import importlib
import importlib.util
import os
import sys
from collections.abc import Iterable
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

from byteps_like._keras.advice import has_own_keras_2
from byteps_like.errors import UsageError

TARGETS = {"byteps": "byteps_like", "horovod": "byteps_like.horovod"}
# Each folder holds one module, of the alias's name, that calls `alias`.
_STUBS = Path(__file__).with_name("_aliases")


def alias(name: str) -> None:
    """From now on, importing "horovod" or "byteps" and their submodules gives this package's."""
    if name not in TARGETS:
        raise UsageError(f"the alias must be 'byteps' or 'horovod', not {name!r}")
    target = importlib.import_module(TARGETS[name])
    present = sys.modules.get(name, target)
    if present is not target and _STUBS not in Path(present.__dict__.get("__file__") or "").parents:
        raise UsageError(f"another {name} is imported already; call alias({name!r}) before that")
    sys.modules[name] = target
    _finder.names.add(name)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--alias",
        action="append",
        default=[],
        choices=TARGETS,
        help="make that import give byteps_like, so that a script runs unedited",
    )
    parser.add_argument(
        "--legacy-keras",
        action="store_true",
        help="make tf.keras Keras 2 (TF_USE_LEGACY_KERAS=1); needs the package tf_keras",
    )


def environment_for(names: Iterable[str], legacy_keras: bool) -> dict[str, str]:
    """The variables with which any Python that is started has these aliases."""
    changes = {"TF_USE_LEGACY_KERAS": "1"} if legacy_keras and not has_own_keras_2() else {}
    if folders := [str(_STUBS / name) for name in names]:
        changes["PYTHONPATH"] = os.pathsep.join(
            filter(None, [*folders, os.environ.get("PYTHONPATH")])
        )
    return changes


class _Finder(MetaPathFinder, Loader):
    """Hands out the same module objects, so that a process has one job and one of each class."""

    def __init__(self) -> None:
        self.names: set[str] = set()

    def find_spec(self, fullname: str, path: object, target: object = None) -> ModuleSpec | None:
        if fullname.partition(".")[0] not in self.names:
            return None
        return importlib.util.find_spec(_real_name(fullname)) and ModuleSpec(fullname, self)

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(_real_name(module.__name__))
        if module.__name__ == "byteps.server":  # in BytePS, importing it plays the role
            importlib.import_module("byteps_like.server.roles").serve()


def _real_name(name: str) -> str:
    first, dot, rest = name.partition(".")
    return TARGETS[first] + dot + rest


_finder = _Finder()
