"""A script's recipe: its code, its arguments and the inputs that they name. The leader records it."""

import os
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from steadytune.errors import BadInput
from steadytune.records import digest
from steadytune.spec import ScriptSpec
from steadytune.store import checkpoints
from steadytune.store.attempts import Claim
from steadytune.store.contents import FileId
from steadytune.store.folder import RunFolder
from steadytune.store.manifest import Damaged
from steadytune.store.record import ScriptRecord, other_recipe, read_script_record
from steadytune.text import shorten
from steadytune_trainer.script import source

_INPUT_ENDINGS = (".yaml", ".yml", ".toml", ".json", ".py", ".jinja", ".jsonl", ".csv", ".txt", ".parquet")
_TO_GO_ON = "To go on from its state all the same, write `allowChanges: true` under spec.script."


def check(
    folder: RunFolder, spec: ScriptSpec, root: Path, on_block: Callable[[], None] = lambda: None
) -> tuple[ScriptRecord, str | None]:
    """Returns the record to go on with, and a warning if the recipe has changed."""
    stored = read_script_record(folder)
    if path := source.locate(spec.script, root):
        source.parse(path)
    code = FileId.of(path, stored.source if stored else None, on_block) if path else None
    fingerprint = digest([code and code.xxh3, spec.script.args])
    fresh = ScriptRecord(spec=spec, fingerprint=fingerprint, source=code)
    if stored is None:
        return fresh, None
    files = {
        name: FileId.of(root / name, known, on_block)
        for name, known in stored.files.items()
        if (root / name).is_file()
    }
    record = stored.model_copy(update={"spec": spec, "source": code, "files": files})
    if not (changes := list(_changes(stored, record))):
        return record, None
    changed = f"The recipe has changed since the last attempt: {'; '.join(changes)}."
    if not stored.protected:
        return fresh, f"{changed} Whether the script resumes from its own files is up to it."
    if spec.script.allow_changes:
        return record, f"{changed} The run goes on from its state, as spec.script.allowChanges says."
    if checkpoints.committed(folder):
        raise other_recipe(changes, _TO_GO_ON)
    fresh.fingerprint = digest([fingerprint, stored.fingerprint])  # No snapshot in memory passes for its own.
    return fresh, f"{changed} The run has no checkpoint, so it starts afresh."


def check_size(spec: ScriptSpec, ranks_before: int) -> None:
    if ranks_before != spec.ranks and not spec.script.resizable:
        raise BadInput(
            f"The run's state is of {ranks_before} ranks, and the job now has {spec.ranks}. A script's batch "
            "usually depends on that. Go back to that number, or write `resizable: true` under spec.script."
        )


def check_size_of_checkpoint(folder: RunFolder, spec: ScriptSpec) -> None:
    """Before the script has spent any time on its setup."""
    if saved := checkpoints.committed(folder):
        with suppress(Damaged, OSError):
            check_size(spec, max(saved).read_manifest().ranks)


def _changes(old: ScriptRecord, new: ScriptRecord) -> Iterator[str]:
    was, now = old.spec.script, new.spec.script
    if (old.source and old.source.xxh3, was.module) != (new.source and new.source.xxh3, now.module):
        yield f"the script {now.path or now.module} has changed"
    if was.args != now.args:
        before, after = (shorten(shlex.join(each.args), 300) or "empty" for each in (was, now))
        yield f"spec.script.args was {before} and is now {after}"
    yield from (
        f"{name} has changed" for name, file in new.files.items() if file.xxh3 != old.files[name].xxh3
    )


class Inputs:
    """Learns which files the script builds on. Only its reads and writes tell an input from an output."""

    def __init__(self, record: ScriptRecord, claim: Claim, root: Path) -> None:
        self._record, self._claim, self._root = record, claim, root.resolve()
        named = (part for each in record.spec.script.args for part in (each, each.partition("=")[2]))
        self._named = {os.path.realpath(root / each) for each in named if each.endswith(_INPUT_ENDINGS)}
        self._read: set[str] = set()
        self._written: set[str] = set()
        self._pid = os.getpid()
        if self._named:
            sys.addaudithook(self._audit)

    def record(self, on_block: Callable[[], None]) -> None:
        """Call it when the script has set itself up, and its state is to be kept."""
        record, files = self._record, dict(self._record.files)
        for path in {*map(Path, self._read - self._written), *self._own_modules()}:
            if path.is_file() and (name := self._name(path)) not in files:
                files[name] = FileId.of(path, None, on_block)
        if not record.protected or files != record.files:
            record.files, record.protected = files, True
            record.write(self._claim)

    def _name(self, path: Path) -> str:
        return str(path.relative_to(self._root) if path.is_relative_to(self._root) else path)

    def _own_modules(self) -> Iterator[Path]:
        home = source.home(self._record.spec.script, self._root)
        for name, module in list(sys.modules.items()):
            file = getattr(module, "__dict__", {}).get("__file__")
            package = name.partition(".")[0]
            if isinstance(file, str) and file.startswith((f"{home / package}.py", f"{home / package}/")):
                yield Path(file)

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            target, is_write = arguments[0], arguments[2] & (os.O_WRONLY | os.O_RDWR)
        elif event == "os.rename":
            target, is_write = arguments[1], True
        else:
            return
        if not (isinstance(target, str | os.PathLike) and str(target).endswith(_INPUT_ENDINGS)):
            return
        if (path := os.path.realpath(target)) in self._named and os.getpid() == self._pid:
            (self._written if is_write else self._read).add(path)
            if is_write and self._record.files.pop(self._name(Path(path)), None):
                with suppress(OSError):
                    self._record.write(self._claim)
