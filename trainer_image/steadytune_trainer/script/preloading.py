"""Does a script's slowest imports while its worker stands by, so that no restart pays for them."""

import ast
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from steadytune.spec import Script
from steadytune_trainer.script import source

# These do nothing at their import that depends on the rank, or that a fork would break.
LIBRARIES = {
    *("accelerate", "datasets", "numpy", "pandas", "peft", "safetensors", "steadytune", "torch"),
    *("torchaudio", "torchdata", "torchvision", "tqdm", "transformers", "trl", "yaml"),
}


def preload(script: Script, root: Path) -> None:
    with suppress(Exception):  # The script will meet the same error, where it can be reported.
        if path := source.locate(script, root):
            for statement in leading_imports(source.parse(path), source.home(script, root)):
                exec(compile(ast.Module([statement], []), path, "exec"), {})
        # Any optimizer's constructor imports it, which takes a second.
        import torch._dynamo  # noqa: F401


def leading_imports(script: ast.Module, home: Path) -> Iterator[ast.stmt]:
    """Up to the first line that could prepare the ground for later imports, as by setting a variable."""
    for statement in script.body[bool(ast.get_docstring(script)) :]:
        if isinstance(statement, ast.Import):
            modules = [each.name for each in statement.names]
        elif isinstance(statement, ast.ImportFrom) and statement.module and not statement.level:
            modules = [statement.module]
        else:
            return
        for package in (each.partition(".")[0] for each in modules):
            is_own = (home / f"{package}.py").exists() or (home / package / "__init__.py").exists()
            if is_own or package not in LIBRARIES | sys.stdlib_module_names:
                return
        yield statement
