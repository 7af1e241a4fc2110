"""`steadytune validate` for a script. It checks what it can without running any of it."""

import ast
import json as json_format
import shlex
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from steadytune.errors import BadInput
from steadytune.spec import ScriptSpec
from steadytune.store.folder import RunFolder
from steadytune.text import counted
from steadytune_trainer.local import printing
from steadytune_trainer.script import recipe, source

_RECOVERY = {
    "protect": "The script calls steadytune.protect, so a restart resumes from the state of those objects.",
    "trainer": "The script seems to use a Trainer, so a restart resumes from its state. The job says before "
    "step 1 if it cannot.",
    "unknown": "The script shows neither a Trainer nor steadytune.protect. Unless it imports one of them, a "
    "restart runs it again, and it has to resume by itself.",
}
_NOT_CHECKED = ["its arguments", "its memory", "the packages of spec.image"]


def main(spec: ScriptSpec, root: Path, gpu_memory: int | None, output: Path | None, json: bool) -> int:
    if gpu_memory:
        raise BadInput("--gpu-memory: a script's memory cannot be planned. Leave the flag out.")
    warnings = list(_against_run(spec, root, RunFolder(output))) if output else []
    try:
        path = source.locate(spec.script, root)
    except BadInput as error:
        if not spec.storage:
            raise
        path = None  # It may be on the volume, or in the image.
        warnings.append(f"The script is not on this machine, so it is not checked. {error}")
    tree = source.parse(path) if path else ast.Module([], [])
    if missing := sorted(_missing_imports(tree, source.home(spec.script, root))):
        warnings.append(f"The script imports {', '.join(missing)}, which this Python does not have.")
    command, recovery = ["python", *spec.script.command], _recovery(tree)
    if json:
        facts = {"command": command, "ranks": spec.ranks, "recovery": recovery}
        print(json_format.dumps(facts | {"warnings": warnings, "notChecked": _NOT_CHECKED}, indent=1))
    else:
        printing.result(
            f"Command   {shlex.join(command)}",
            f"Ranks     {spec.ranks}, on {counted(spec.nodes, 'node')}",
            f"Recovery  {_RECOVERY[recovery]}",
            "",
            f"Not checked without running it: {'; '.join(_NOT_CHECKED)}.",
        )
    sys.stdout.flush()
    for warning in warnings:
        printing.note(f"warning: {warning}")
    return 0


def _against_run(spec: ScriptSpec, root: Path, folder: RunFolder) -> Iterator[str]:
    folder.check("--output")
    if warning := recipe.check(folder, spec, root)[1]:
        yield warning
    recipe.check_size_of_checkpoint(folder, spec)


def _missing_imports(tree: ast.Module, home: Path) -> set[str]:
    """Of those at the top level, which it cannot do without."""
    names = [each.name for node in tree.body if isinstance(node, ast.Import) for each in node.names]
    names += [node.module or "" for node in tree.body if isinstance(node, ast.ImportFrom) and not node.level]
    packages = {name.partition(".")[0] for name in names} - sys.modules.keys()
    own = {each for each in packages if (home / each).is_dir() or (home / f"{each}.py").is_file()}
    return {each for each in packages - own if not find_spec(each)}


def _recovery(tree: ast.Module) -> str:
    calls = (node.func for node in ast.walk(tree) if isinstance(node, ast.Call))
    names = {getattr(each, "attr", None) or getattr(each, "id", "") for each in calls}
    if "protect" in names:
        return "protect"
    return "trainer" if any(name.endswith("Trainer") for name in names) else "unknown"
