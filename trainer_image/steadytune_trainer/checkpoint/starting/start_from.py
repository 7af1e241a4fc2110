"""`spec.startFrom`: finds the other run's checkpoint, and checks that this job can take it up."""

from collections.abc import Callable, Mapping
from pathlib import Path

import torch

from steadytune.errors import BadInput
from steadytune.spec import JobSpec, Lora
from steadytune.store import choice
from steadytune.store.checkpoints import Checkpoint
from steadytune.store.folder import RunFolder
from steadytune.store.record import RunRecord, read_record
from steadytune_trainer.checkpoint.state import misfit

FIELD = "spec.startFrom"


def open_other(spec: JobSpec, root: Path) -> tuple[RunFolder, RunRecord]:
    assert spec.start_from
    folder = choice.open_run(root / str(spec.start_from.run), f"{FIELD}.run")
    if (other := read_record(folder)) is None:
        raise BadInput(f"{FIELD}.run: {folder.path} has not trained yet. Let it save a checkpoint first.")
    _check_settings(spec, other.spec)
    if spec.lora and spec.lora.expert_rank and not other.model.adaptation:
        raise BadInput(
            f"{FIELD}: that run's adapter decides the experts' ranks. Remove spec.lora.expertRank."
        )
    theirs = {*(other.spec.model.add_tokens or ()), *(each.content for each in other.model.inherited.tokens)}
    if not theirs.issuperset(spec.model.add_tokens or ()):
        raise BadInput(
            f"{FIELD}: that run {'added other tokens' if theirs else 'added no tokens'}. Remove "
            "spec.model.addTokens; or export that run, and start from the export."
        )
    return folder, other


def find(
    spec: JobSpec, root: Path, trainable: Mapping[str, torch.Tensor], check: Callable[[Checkpoint], object]
) -> tuple[Checkpoint, RunRecord]:
    """`check` raises `Damaged` for a checkpoint that will not do."""
    assert spec.start_from
    folder, other = open_other(spec, root)

    def check_all(checkpoint: Checkpoint) -> None:
        manifest = checkpoint.read_manifest()
        manifest.check_recipe(other.fingerprints.recipe)
        if difference := misfit(manifest.tensors, trainable):
            raise BadInput(
                f"{FIELD}: that run trained other weights than this job does: {difference}. "
                "Use its spec.model and spec.lora, or export it and name the export in spec.model.name."
            )
        check(checkpoint)

    return choice.choose(folder, spec.start_from.step, f"{FIELD}.step", check_all), other


def _check_settings(spec: JobSpec, other: JobSpec) -> None:
    assert spec.start_from
    if bool(spec.lora) != bool(other.lora):
        theirs, flag = ("a LoRA adapter", " --merge") if other.lora else ("all weights", "")
        raise BadInput(
            f"{FIELD}: that run trained {theirs}, and this job does not. Match its spec.lora, or run "
            f"`steadytune export{flag}` on it and name the export in spec.model.name."
        )
    if spec.lora and other.lora:
        _check_scale(spec.lora, other.lora)
    if spec.start_from.restore == "all":
        for name, value in _order(spec).items():
            if value != _order(other)[name]:
                raise _other_position(name)


def _check_scale(ours: Lora, theirs: Lora) -> None:
    if (ours.rank, ours.alpha_or_default) != (theirs.rank, theirs.alpha_or_default):
        raise BadInput(
            f"{FIELD}: that run's adapter has rank {theirs.rank} and alpha {theirs.alpha_or_default:g}, and "
            "would mean something else with others. Set the same in spec.lora."
        )
    if ours.rslora != theirs.rslora:
        raise BadInput(f"{FIELD}: that run's spec.lora.rslora differs, and with it the scale. Set the same.")


def _order(spec: JobSpec) -> dict[str, object]:
    """With the data, these decide which examples a step has."""
    return {
        "spec.training.batchSize": spec.training.batch_size,
        "spec.data.shuffle": spec.data.shuffle,
        "a repeat in spec.data.sources": [each.repeat for each in spec.data.sources or []],
        "spec.training.seed": spec.data.shuffle and spec.training.seed,
    }


def _other_position(what: str) -> BadInput:
    return BadInput(
        f"{FIELD}.restore: `all` goes on from that run's position in the data, but {what} differs from its. "
        "Make it the same, or use `optimizer` to begin at step 0."
    )


def check_length(first_step: int, total_steps: int) -> None:
    if first_step > total_steps:
        raise BadInput(
            f"{FIELD}.restore: `all` begins at step {first_step}, past the {total_steps} steps of this job. "
            "Raise spec.training.epochs or maxSteps, or use `optimizer` to begin at step 0."
        )


def check_contents(record: RunRecord, other: RunRecord) -> None:
    """The part that needs the model's files and the tokens."""
    spec = record.spec
    assert spec.start_from
    ours, theirs = (
        {file.xxh3 for name, file in each.model.files.items() if name.endswith(".safetensors")}
        for each in (record, other)
    )
    if spec.lora and ours != theirs:
        raise BadInput(
            f"{FIELD}: that run's adapter belongs to other base weights ({other.spec.model.name}). "
            "Name those in spec.model."
        )
    check_tokens(spec, record.fingerprints.data, other)


def check_tokens(spec: JobSpec, fingerprint: str, other: RunRecord) -> None:
    if spec.start_from and spec.start_from.restore == "all" and fingerprint != other.fingerprints.data:
        raise _other_position("the tokenized data")
