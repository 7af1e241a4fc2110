"""Writes an export into a folder. It holds one tensor at a time, whatever the size of the files."""

import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
import xxhash

from steadytune.store import files
from steadytune.store.checkpoints import Checkpoint
from steadytune.store.record import RunRecord
from steadytune_trainer.checkpoint.header import Entry, header
from steadytune_trainer.checkpoint.restoring.load import WholeTensors
from steadytune_trainer.checkpoint.state import check_fit
from steadytune_trainer.export import companions, serving
from steadytune_trainer.export.tensors import Adapter, WholeModel
from steadytune_trainer.hub.selection import ADAPTER_CONFIG, CONFIG, INDEX, ORIGIN
from steadytune_trainer.model.base.weights import Tensors
from steadytune_trainer.model.precision import DTYPES, export_precision
from steadytune_trainer.model.skeleton import Skeleton
from steadytune_trainer.runtime import memory

ENTRY_FILES = (CONFIG, ADAPTER_CONFIG, ORIGIN)
"""A loader that finds one of these takes the folder for a model."""
FILE_BYTES = 5_000_000_000
OnProgress = Callable[[float], None]


@dataclass(frozen=True)
class ExportRequest:
    record: RunRecord
    checkpoint: Checkpoint
    """It must have been verified."""
    merge: bool
    precision: str

    @property
    def is_adapter(self) -> bool:
        return bool(self.record.spec.lora) and not self.merge

    @property
    def reads_base_weights(self) -> bool:
        """Layers that are trained beside an adapter may have buffers, which PEFT wants too."""
        lora = self.record.spec.lora
        return not lora or self.merge or bool(lora.extra_modules)

    @cached_property
    def dtype_name(self) -> str:
        if self.is_adapter:
            return "fp32"
        if self.precision != "auto":
            return self.precision
        trained_in = self.checkpoint.read_manifest().loop.precision
        return export_precision("auto", trained_in, of_release=bool(self.record.model.quantized_with))

    def origin(self) -> bytes:
        """Tells this export from any other."""
        facts: dict[str, object] = {
            "step": self.checkpoint.step,
            "attempt": self.checkpoint.attempt,
            "recipe": self.record.fingerprints.recipe,
            "kind": "adapter" if self.is_adapter else "model",
            "precision": self.dtype_name,
        }
        if self.is_adapter and (quantization := self.record.spec.model.quantization):
            facts["baseQuantization"] = quantization.plain()
        if args := self.record.template_args:
            facts["chatTemplateArgs"] = args
        return json.dumps(facts).encode()

    def is_at(self, folder: Path) -> bool:
        return _listing(folder, self.origin()) is not None

    def damage_at(self, folder: Path, on_block: Callable[[], None] = lambda: None) -> str | None:
        """Of an export that `is_at` the folder. Only weights are hashed, as users may edit the settings."""
        for name, xxh3 in (_listing(folder, self.origin()) or {}).items():
            if not (path := folder / name).is_file():
                return f"{name} is missing"
            if (xxh3 and files.hash_file(path, on_block) != xxh3) or not _parses(path):
                return f"{name} is damaged"
        return None

    def write(self, folder: Path, base: Path, on_progress: OnProgress) -> list[str]:
        """Returns once all is durable, with any advice on serving it. What was in `folder` is removed."""
        memory.return_large_blocks()
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True, exist_ok=True)
        spec, commit = self.record.spec, self.record.model.commit
        skeleton = Skeleton.of_run(base, self.record, with_weights=self.reads_base_weights)
        trained = WholeTensors(self.checkpoint)
        check_fit(trained.manifest, skeleton.trainable)
        notes = companions.write(self.record, base, folder, self.is_adapter)
        if self.is_adapter:
            adapter = Adapter(skeleton, trained)
            hashes = _write_files(adapter, folder, "adapter_model{suffix}.safetensors", None, on_progress)
            config = adapter.config(spec.model.name if commit else str(base.resolve()), commit)
            config.save_pretrained(str(folder))
            notes += serving.vllm_notes(config, has_merged=spec.export.merge)
            if problem := adapter.keys.problem():
                notes.append(f"{problem} Use the merged model, which `steadytune export --merge` writes.")
        else:
            dtype = DTYPES[self.dtype_name]
            model = WholeModel(skeleton, trained, dtype)
            hashes = _write_files(model, folder, "model{suffix}.safetensors", FILE_BYTES, on_progress)
            companions.update_config(folder, skeleton.files.model, dtype, skeleton.trust_code)
        listing = {name: hashes.get(name) for name in files.list_names(folder) if (folder / name).is_file()}
        (folder / ORIGIN).write_text(json.dumps(json.loads(self.origin()) | {"files": listing}))
        for path in folder.rglob("*"):
            files.sync(path)
            on_progress(1)
        return notes


def _listing(folder: Path, origin: bytes) -> dict[str, str | None] | None:
    """The files and their hashes, if the folder holds that export. An older export lists none."""
    with suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError):
        match json.loads((folder / ORIGIN).read_bytes()):
            case {**facts} if isinstance(listing := facts.pop("files", {}), dict):
                return listing if facts == json.loads(origin) else None
    return None


def _parses(path: Path) -> bool:
    with suppress(ValueError):
        return path.suffix != ".json" or json.loads(path.read_bytes()) is not None
    return False


def _write_files(
    tensors: Adapter | WholeModel, folder: Path, pattern: str, file_bytes: int | None, on_progress: OnProgress
) -> dict[str, str]:
    """Returns each file's hash."""
    outline = {name: each for group in tensors.groups for name, each in tensors.outline(group).items()}
    total, done = sum(each.nbytes for each in outline.values()), 0
    split = _split(outline, file_bytes or total)
    values = (pair for group in tensors.groups for pair in tensors.read(group).items())
    places, hashes = dict[str, str](), {}
    for number, names in enumerate(split, 1):
        path = folder / pattern.format(suffix=f"-{number:05}-of-{len(split):05}" if len(split) > 1 else "")
        hasher = xxhash.xxh3_64()
        with path.open("wb") as file:
            for block in _blocks({name: outline[name] for name in names}, values):
                done += file.write(block)
                hasher.update(block)
                on_progress(min(1, done / total))
        places |= dict.fromkeys(names, path.name)
        hashes[path.name] = hasher.hexdigest()
    if len(split) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": places}
        (folder / INDEX).write_text(json.dumps(index, indent=1))
    return hashes


def _blocks(outline: Tensors, values: Iterator[tuple[str, torch.Tensor]]) -> Iterator[bytes | memoryview]:
    yield header([Entry(name, each.dtype, list(each.shape)) for name, each in outline.items()], {})
    for expected in outline:
        name, tensor = next(values)
        assert name == expected
        yield tensor.detach().contiguous().view(-1).view(torch.uint8).numpy().data


def _split(outline: Tensors, file_bytes: int) -> list[list[str]]:
    """In order, so that each file is written from start to end, as object stores demand."""
    split: list[list[str]] = []
    room = -1
    for name, tensor in outline.items():
        if tensor.nbytes > room:
            split.append([])
            room = file_bytes
        split[-1].append(name)
        room -= tensor.nbytes
    return split
