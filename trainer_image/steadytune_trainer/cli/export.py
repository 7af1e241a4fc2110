"""`steadytune export`. It only reads the run folder, so it is safe beside a running job."""

import shutil
import tempfile
from pathlib import Path

from rich.console import Console
from rich.progress import Progress

from steadytune.errors import BadInput
from steadytune.store import choice, files
from steadytune.store.checkpoints import Checkpoint
from steadytune.store.folder import RunFolder
from steadytune.store.record import RunRecord, read_record
from steadytune.units import show_bytes
from steadytune_trainer.cli.activity import Activity
from steadytune_trainer.cli.outputs import check_output
from steadytune_trainer.export import upload
from steadytune_trainer.export.write import ENTRY_FILES, ExportRequest
from steadytune_trainer.hub import buckets
from steadytune_trainer.local import printing
from steadytune_trainer.model.base import source


def main(
    folder: Path, output: str, step: int | str, merge: bool, precision: str | None, model: Path | None
) -> int:
    run = choice.open_run(folder)
    remote = upload.destination("--output", output) if upload.is_remote(output) else None
    if (record := read_record(run)) is None:
        raise BadInput(
            f"{folder} has no run.json, so its job has not trained yet. Let it save a checkpoint first."
        )
    if record.model.chat_template and record.model.chat_template_text is None:
        raise BadInput(
            f"{folder} does not hold its job's chat template. Run that job once more, to record it."
        )
    if merge and not record.spec.lora:
        raise BadInput(
            "--merge: this run trained all weights, so it has no adapter to merge. Leave the flag out."
        )
    if precision not in (None, "auto", "fp32") and record.spec.lora and not merge:
        raise BadInput("--precision: an adapter stays in fp32. Add --merge, or leave the flag out.")

    def check(checkpoint: Checkpoint) -> None:
        checkpoint.verify().check_recipe(record.fingerprints.recipe)

    checkpoint = choice.choose(run, step, "--step", check)
    export = ExportRequest(record, checkpoint, merge, precision or record.spec.export.precision)
    if remote:
        remote.check(record.fingerprints.recipe)
        with tempfile.TemporaryDirectory(prefix="steadytune-export-") as scratch:
            size = _export(export, Path(scratch) / "model", run, model)
            with Activity() as activity:
                remote.upload(Path(scratch) / "model", activity.tell)
    else:
        size = _export(export, target := Path(output).resolve(), run, model)
        output = str(target)
    kind = "Adapter" if export.is_adapter else "Merged model" if merge else "Model"
    printing.result(f"{kind} of step {checkpoint.step} ({size}, {export.dtype_name}): {output}")
    return 0


def _export(export: ExportRequest, output: Path, run: RunFolder, model: Path | None) -> str:
    """Returns the size of its weights."""
    if not export.is_at(output):
        check_output(output)
        _write(export, output, _find_base(run, export.record, model, export.reads_base_weights))
    elif damage := export.damage_at(output):
        raise BadInput(f"--output: {output} holds this export, but {damage}. Remove it, and export again.")
    return show_bytes(sum(path.stat().st_size for path in output.glob("*.safetensors")))


def _write(export: ExportRequest, output: Path, base: Path) -> None:
    draft, console = output.with_name(f".{output.name}.partial"), Console(stderr=True)
    try:
        with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
            task = bar.add_task(f"Exporting step {export.checkpoint.step}", total=1)
            notes = export.write(draft, base, lambda done: bar.update(task, completed=done))
        files.replace_folder(draft, output, draft.with_suffix(".empty"), ENTRY_FILES)
        for note in notes:
            printing.note(f"warning: {note}")
    except PermissionError as error:
        raise BadInput(f"--output: {files.explain(error)} Name a place that you can write to.") from None
    except BaseException:
        if export.checkpoint.is_committed():
            raise
        raise BadInput(
            f"The job has pruned step {export.checkpoint.step} meanwhile. Export a newer one, or raise "
            "spec.checkpoint.keepLast."
        ) from None
    finally:
        for leftover in (draft, draft.with_suffix(".empty")):
            shutil.rmtree(leftover, ignore_errors=True)


def _find_base(run: RunFolder, record: RunRecord, named: Path | None, weights: bool) -> Path:
    known, model = record.model, record.spec.model
    if (known.commit or model.name.startswith(buckets.SCHEME)) and not named:
        with Activity() as activity:
            named = source.fetch_again(model, run.path, known, weights, activity.tell)[0]
        if known.commit:
            return named
    places = [named] if named else [run.path / each for each in known.folders] or [Path(model.name)]
    needed = {name: each for name, each in known.files.items() if weights or "safetensors" not in name}
    for place in places:
        changed = [name for name, each in needed.items() if not each.matches(place / name)]
        if not changed:
            return place
    found = any((place / name).is_file() for name in needed)
    problem = f"differs in {', '.join(changed[:5])} from" if found else "is not"
    raise BadInput(
        f"{place} {problem} the base model that this run began with ({model.name}). Name its folder with "
        "--model."
    )
