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
from steadytune.store.attempts import Claim
from steadytune_trainer.runtime.group import Group
from steadytune_trainer.runtime.link import Link

_FOLDER_VARIABLES = {"TORCHINDUCTOR_CACHE_DIR": "", "TRITON_CACHE_DIR": "triton"}


def key_of(device: torch.device, rank: int | None) -> str:
    """A graph names its GPU's index, and with tensor parallelism its `rank`'s process group."""
    gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else None
    hardware = [platform.machine(), torch.backends.cpu.get_cpu_capability(), gpu, str(device)]
    versions = [each.__version__ for each in (torch, transformers, peft)] + [
        __version__,
        platform.python_version(),
    ]
    return digest([hardware, versions, torch.get_num_threads(), rank])


@contextmanager
def restored(claim: Claim, key: str, group: Group, link: Link) -> Iterator[bool]:
    """Collective. Yields whether there are any. Afterwards, the first rank with each key stores new ones."""
    archive, stores = claim.folder.kernels / f"{key}.zip", group.gather(key).index(key) == group.rank
    with tempfile.TemporaryDirectory(prefix="steadytune-kernels-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        os.environ.update({variable: str(folder / part) for variable, part in _FOLDER_VARIABLES.items()})
        _unpack(archive, folder, link)
        known = _contents(folder)
        yield bool(known)
        if stores and (found := _contents(folder)) - known:
            _store(claim, archive, folder, found, link)


def _contents(folder: Path) -> set[Path]:
    return {path for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock"}


def _unpack(archive: Path, folder: Path, link: Link) -> None:
    try:
        with suppress(FileNotFoundError), zipfile.ZipFile(io.BytesIO(archive.read_bytes())) as stored:
            if damaged := stored.testzip():
                raise zipfile.BadZipFile(f"{damaged} does not match its checksum")
            stored.extractall(folder)
    except (zipfile.BadZipFile, zlib.error) as error:
        link.warn(f"kernels/{archive.name} is damaged, so the kernels are compiled again: {error}.")


def _store(claim: Claim, archive: Path, folder: Path, paths: set[Path], link: Link) -> None:
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as packed:
        for path in sorted(paths):
            packed.write(path, path.relative_to(folder))
    claim.check()
    try:
        archive.parent.mkdir(exist_ok=True)
        files.publish(archive, content.getvalue())
    except OSError as error:
        link.warn(f"The compiled kernels are not kept for the next start. {files.explain(error)}")
