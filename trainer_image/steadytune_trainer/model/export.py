"""Turns a checkpoint into a Hugging Face model or adapter. It runs on one rank, outside any collective."""

import json
import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
from huggingface_hub import split_torch_state_dict_into_shards
from peft import LoraConfig
from safetensors.torch import save

from steadytune.store import files
from steadytune.store.checkpoints import Checkpoint
from steadytune.store.record import RunRecord
from steadytune_trainer.checkpoint.read import WholeTensors
from steadytune_trainer.model import source, tokenizer
from steadytune_trainer.model.build import mapped_model
from steadytune_trainer.wire import Assignment

ORIGIN = "steadytune.json"
FILE_BYTES = 2_000_000_000
_PEFT_PREFIX = "base_model.model."
# A loader that finds one of these takes the folder for a model.
_ENTRY_FILES = ("config.json", "adapter_config.json", ORIGIN)


def publish(
    assignment: Assignment,
    record: RunRecord,
    checkpoint: Checkpoint,
    base: Path,
    adapter: LoraConfig | None,
    tick: Callable[[], None],
) -> None:
    """Makes `model/` the export of that checkpoint. At any moment it is whole or absent."""
    claim, spec = assignment.claim, assignment.launch.spec
    target, scratch = claim.folder.export, claim.path / "scratch"
    origin = json.dumps({"step": checkpoint.step, "attempt": checkpoint.attempt}).encode()
    if (target / ORIGIN).is_file() and (target / ORIGIN).read_bytes() == origin:
        return

    draft = scratch / "export"
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True, exist_ok=True)
    if adapter:
        name = spec.model.name if record.model.commit else str(base.resolve())
        named = replace(
            adapter, base_model_name_or_path=name, revision=record.model.commit, inference_mode=True
        )
        write_adapter(checkpoint, named, draft)
    else:
        write_model(checkpoint, base, draft, tick)
    tokenizer.load(base, source.locate_template(spec.model, assignment.root)).save_pretrained(draft)
    (draft / ORIGIN).write_bytes(origin)
    for path in draft.iterdir():
        files.sync(path)
        tick()

    claim.check()
    files.replace_folder(draft, target, scratch / "replaced", _ENTRY_FILES)
    shutil.rmtree(scratch, ignore_errors=True)


def write_adapter(checkpoint: Checkpoint, config: LoraConfig, folder: Path) -> None:
    stored = WholeTensors(checkpoint)
    tensors = {_PEFT_PREFIX + name: tensor for name, tensor in stored.read(stored.weight_names).items()}
    _save(tensors, folder / "adapter_model.safetensors")
    config.target_modules = sorted(config.target_modules or [])
    config.save_pretrained(str(folder))


def write_model(
    checkpoint: Checkpoint, base: Path, folder: Path, tick: Callable[[], None], file_bytes: int = FILE_BYTES
) -> None:
    """In fp32, as trained. It takes the memory of a few copies of one output file."""
    stored, model = WholeTensors(checkpoint), mapped_model(base)
    trained = set(stored.weight_names)
    tied = {name for name, _ in model.named_parameters(remove_duplicate=False)} - dict(
        model.named_parameters()
    ).keys()
    untrained = {name: each for name, each in model.state_dict().items() if name not in trained | tied}
    plan = split_torch_state_dict_into_shards(
        {name: stored.outline(name) for name in stored.weight_names} | untrained, max_shard_size=file_bytes
    )
    for file_name, names in plan.filename_to_tensors.items():
        kept = {name: untrained[name].contiguous() for name in names if name not in trained}
        _save(stored.read([name for name in names if name in trained]) | kept, folder / file_name)
        tick()
    if plan.is_sharded:
        index = {"metadata": plan.metadata, "weight_map": plan.tensor_to_filename}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=1))
    model.config.dtype, model.config.architectures = torch.float32, [type(model).__name__]
    model.config.save_pretrained(folder)
    if (base / "generation_config.json").exists():
        shutil.copyfile(base / "generation_config.json", folder / "generation_config.json")


def _save(tensors: dict[str, torch.Tensor], path: Path) -> None:
    # Not save_file: it needs rename, makes the file private, and hides a full disk in an error of its own.
    path.write_bytes(save(tensors, {"format": "pt"}))
