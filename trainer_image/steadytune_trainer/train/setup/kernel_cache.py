"""Keeps compiled kernels and their tuning with the run, so that no restart or new pod compiles again.

They are code. So the compiler works in an empty private folder, and gets only what this run has stored.
"""

import io
import os
import platform
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import peft
import torch
import transformers

from steadytune import __version__
from steadytune.records import digest
from steadytune.store import files
from steadytune_trainer.runtime.context import Context

_FOLDER_VARIABLES = {"TORCHINDUCTOR_CACHE_DIR": "", "TRITON_CACHE_DIR": "triton"}


def key_of(device: torch.device, rank: int | None) -> str:
    """A graph names its GPU's index, and with tensor parallelism its `rank`'s process group."""
    gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else None
    hardware = [platform.machine(), torch.backends.cpu.get_cpu_capability(), gpu, str(device)]
    versions = [each.__version__ for each in (torch, transformers, peft)]
    versions += [__version__, platform.python_version()]
    return digest([hardware, versions, torch.get_num_threads(), rank])


@contextmanager
def restored(context: Context, key: str) -> Iterator[bool]:
    """Collective. Yields whether there are any. Afterwards, the first rank with each key stores new ones."""
    archive = context.claim.folder.kernels / f"{key}.zip"
    stores = context.group.gather(key).index(key) == context.group.rank
    with tempfile.TemporaryDirectory(prefix="steadytune-kernels-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        os.environ.update({variable: str(folder / part) for variable, part in _FOLDER_VARIABLES.items()})
        _unpack(context, archive, folder)
        known = _contents(folder)
        yield bool(known)
        if stores and (found := _contents(folder)) - known:
            _store(context, archive, folder, found)


def _contents(folder: Path) -> set[Path]:
    return {path for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock"}


def _unpack(context: Context, archive: Path, folder: Path) -> None:
    try:
        with suppress(FileNotFoundError), zipfile.ZipFile(io.BytesIO(archive.read_bytes())) as stored:
            if damaged := stored.testzip():
                raise zipfile.BadZipFile(f"{damaged} does not match its checksum")
            stored.extractall(folder)
    except (zipfile.BadZipFile, zlib.error) as error:
        context.link.warn(f"kernels/{archive.name} is damaged, so the kernels are compiled again: {error}.")


def _store(context: Context, archive: Path, folder: Path, paths: set[Path]) -> None:
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as packed:
        for path in sorted(paths):
            packed.write(path, path.relative_to(folder))
    context.claim.check()
    try:
        archive.parent.mkdir(exist_ok=True)
        files.publish(archive, content.getvalue())
    except OSError as error:
        context.link.warn(f"The compiled kernels are not kept for the next start. {files.explain(error)}")
