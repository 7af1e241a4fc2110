"""`steadytune export` for a script's run: each protected module's `state_dict`, as a safetensors file."""

import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

from steadytune.errors import BadInput
from steadytune.store import choice
from steadytune.store.checkpoints import Checkpoint
from steadytune.units import show_bytes
from steadytune_trainer.checkpoint.restoring.sources import ShardFile
from steadytune_trainer.cli.outputs import check_output
from steadytune_trainer.local import printing
from steadytune_trainer.script.state.objects import Module
from steadytune_trainer.script.state.stored import StoredState


def main(
    folder: Path, output: str, step: int | str, merge: bool, precision: str | None, model: Path | None
) -> int:
    if merge or precision or model or "://" in output:
        raise BadInput(
            "A script's weights are written as they are, into a local folder. Give only --output and --step."
        )
    check_output(target := Path(output).resolve())
    checkpoint = choice.choose(choice.open_run(folder), step, "--step", Checkpoint.verify)
    manifest = checkpoint.read_manifest()
    stored = StoredState(
        manifest, [ShardFile(checkpoint.path / each.name) for each in manifest.files], rank=0
    )
    modules = {name: _weights(stored, name) for name, kind in stored.kinds.items() if kind == Module.__name__}
    if not any(modules.values()):
        raise BadInput(
            f"The checkpoint of step {checkpoint.step} has no module. Name the model in `protect`."
        )
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=f".{target.name}.") as scratch:
        (draft := Path(scratch, "draft")).mkdir()
        for name, weights in modules.items():
            if weights:
                save_file(weights, draft / f"{name}.safetensors", {"format": "pt"})
        draft.replace(target)
    for file in sorted(target.iterdir()):
        printing.result(f"Weights of step {checkpoint.step} ({show_bytes(file.stat().st_size)}): {file}")
    return 0


def _weights(stored: StoredState, name: str) -> dict[str, torch.Tensor]:
    """Under every name, so that `load_state_dict` takes them. The format wants tied ones apart."""
    weights, seen = {}, set()
    for key, value in stored.peek(name)["weights"].items():
        if isinstance(value, torch.Tensor):
            weights[key] = value.clone() if id(value) in seen else value
            seen.add(id(value))
    return weights
