"""Fills in a public module's `__all__`, so that no module lists its names a second time.

Type checkers see no `__all__`, and reach the same names by their own rule: what a module defines,
takes with a star, or imports as `name as name`.
"""

import inspect
import sys
from types import ModuleType
from typing import Any


def export(module_name: str, *more: str | ModuleType, with_imports: bool = False) -> None:
    """Exports the functions, classes and bound methods that the module has defined so far.

    `more` adds single names, and the names of modules that it has imported with a star.
    `with_imports` is for a module that imports nothing for its own use.
    """
    module = sys.modules[module_name]
    names = {
        name
        for name, value in _public_values(module).items()
        if with_imports or inspect.ismethod(value) or inspect.getmodule(value) is module
    }
    for each in more:
        names.update([each] if isinstance(each, str) else _names_of(each))
    vars(module)["__all__"] = sorted(names)


def _names_of(module: ModuleType) -> list[str]:
    return list(getattr(module, "__all__", None) or _public_values(module))


def _public_values(module: ModuleType) -> dict[str, Any]:
    found = ((name, value) for name, value in vars(module).items() if not name.startswith("_"))
    return {name: value for name, value in found if not inspect.ismodule(value)}
