"""Finds a script's file, without running or importing any of it."""

import ast
import sys
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from pathlib import Path

from steadytune.errors import BadInput
from steadytune.spec import Script


def home(script: Script, root: Path) -> Path:
    """The folder that Python puts first on its path."""
    return (root / script.path).resolve().parent if script.path else root.absolute()


def locate(script: Script, root: Path) -> Path | None:
    """None for a module that has no source file."""
    if script.path:
        if not (path := root / script.path).is_file():
            raise BadInput(
                f"spec.script.path: {path} is not a file. Write its path from the job file's folder or, in a "
                "cluster, from the volume's root."
            )
        return path
    top, *inner = str(script.module).split(".")
    found = PathFinder.find_spec(top, [str(root.absolute())])
    if not (found and found.origin):  # A plain folder of that name does not hide an installed package.
        found = _installed(top) or found
    for name in inner:
        found = _inside(found, name)
    if found and found.submodule_search_locations is not None:
        found = _inside(found, "__main__")
    if found is None:
        raise BadInput(
            f"spec.script.module: `python -m {script.module}` finds nothing to run. Install its package, or "
            f"put it in {root.absolute()}."
        )
    return Path(found.origin) if found.origin and found.origin.endswith(".py") else None


def _installed(name: str) -> ModuleSpec | None:
    return sys.modules[name].__spec__ if name in sys.modules else find_spec(name)


def _inside(package: ModuleSpec | None, name: str) -> ModuleSpec | None:
    folders = package.submodule_search_locations if package else None
    return PathFinder.find_spec(name, list(folders)) if folders else None


def parse(path: Path) -> ast.Module:
    try:
        return ast.parse(path.read_bytes(), str(path))
    except (SyntaxError, ValueError) as error:
        raise BadInput(f"spec.script: {path} is not valid Python: {error}. Correct it.") from None
