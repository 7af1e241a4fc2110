"""`steadytune run`."""

import asyncio
import os
import sys
import uuid
from pathlib import Path

from steadytune.errors import BadInput, RunFailed
from steadytune.events import EventType
from steadytune.recovery import Job
from steadytune.spec import AnySpec, JobSpec
from steadytune.status.job import FailureKind, JobStatus, Phase
from steadytune.store.choice import open_run
from steadytune.store.folder import RunFolder
from steadytune.store.hold import hold
from steadytune.store.record import check_settings
from steadytune.text import counted, printable, step_range
from steadytune.units import show_memory
from steadytune_trainer.local import printing
from steadytune_trainer.local.display import Display, describe_time
from steadytune_trainer.local.driver import LocalDriver
from steadytune_trainer.report.history import RunHistory
from steadytune_trainer.report.timeline import Timeline
from steadytune_trainer.runtime import memory
from steadytune_trainer.runtime.grid import Grid
from steadytune_trainer.script import recipe

_CLUSTER_FIELDS = ("storage", "image", "podTemplate", "scheduling", "ttlSecondsAfterFinished")
_GONE_WRONG = {
    EventType.LOSS_SPIKE: "the loss spiked at step",
    EventType.ZERO_GRADIENT: "the gradient was zero at step",
    EventType.SKIPPED: "these steps were skipped:",
}


def main(spec: AnySpec, root: Path, output: Path) -> int:
    folder, uid = RunFolder(output), str(uuid.uuid4())
    _check_quickly(spec, root, folder)
    held = hold(folder, uid, "--output")
    with Display() as display:
        local_job = Job(uid, "node", spec, how_to_discard="press Ctrl-C twice")
        _mention_cluster_fields(local_job, display)
        driver = LocalDriver(local_job, root, folder, display)
        asyncio.run(driver.run())
    os.close(held)

    status = driver.status
    if status.phase is Phase.SUCCEEDED:
        printing.note(*_summary(status, spec, folder), stream=sys.stdout)
        return 0
    saved = status.latest_checkpoint.step if status.latest_checkpoint and spec.checkpoint.enabled else 0
    reached, kind = status.lost_until_step or status.step, status.last_failure and status.last_failure.kind
    if reached > saved and kind is not FailureKind.DIVERGED:
        display.say(f"Warning: the run has lost {step_range(saved + 1, reached)}.", style="yellow")
    if status.phase is Phase.FAILED:
        if kind is FailureKind.BAD_INPUT:
            raise BadInput(*status.message.split("\n"))
        if kind is FailureKind.DIVERGED:
            raise RunFailed(status.message)
        where = printable(f"The log is {folder.events}; tracebacks are in {folder.attempts}.")
        raise RunFailed(f"{status.message}\n{where}")
    where = "" if status.total_steps is None and local_job.script else f" from step {saved}"
    display.say(f"Run the same command again to go on{where}.")
    return 128 + (driver.stopped_by or 0)


def _check_quickly(spec: AnySpec, root: Path, folder: RunFolder) -> None:
    """The workers check all of this too, but only after seconds of imports."""
    if spec.suspend:
        raise BadInput("spec.suspend is true, so there is nothing to run. Remove it, or set it to false.")
    _check_processes(spec)
    if isinstance(spec, JobSpec):
        _check_inputs(spec, root, folder)
    else:
        recipe.check(folder, spec, root)
        recipe.check_size_of_checkpoint(folder, spec)


def _check_inputs(spec: JobSpec, root: Path, folder: RunFolder) -> None:
    # A script's image may lack what these import.
    from steadytune_trainer.data.sources.files import check_paths
    from steadytune_trainer.model.base import source

    check_paths(root, spec.data)
    source.locate(spec.model, root)
    source.locate_template(spec.model, root)
    Grid.of(spec)
    check_settings(folder, spec)
    if spec.start_from and spec.start_from.run and not folder.record.exists():
        open_run(root / spec.start_from.run, "spec.startFrom.run")


def _check_processes(spec: AnySpec) -> None:
    workers = spec.most_pods * spec.workers_per_node
    if (needed := workers * memory.PROCESS_BYTES) > (limit := memory.limit_bytes()):
        raise BadInput(
            f"spec.nodes: a local run starts all {workers:,} workers on this machine. They need "
            f"{show_memory(needed)} before any model is loaded, and it has {show_memory(limit)}. "
            "Lower nodes, spareNodes or processesPerNode, as with `--set nodes=2`, or use a cluster."
        )


def _mention_cluster_fields(job: Job, display: Display) -> None:
    spec = job.spec
    given = spec.model_dump(exclude_defaults=True)
    if unused := [name for name in _CLUSTER_FIELDS if name in given]:
        display.say(f"Used only in a cluster: {', '.join(unused)}.", style="dim")
    if spec.resources:
        display.say("Of resources, only the GPU count is used here.", style="dim")
    if spec.s3:
        display.say("In place of spec.s3, a local run uses the AWS variables and configuration.", style="dim")
    for secret in (each for each in job.secrets if not each.field.startswith("spec.s3")):
        login = {"HF_TOKEN": " or the hub login", "WANDB_API_KEY": " or the W&B login"}.get(secret.name, "")
        display.say(f"In place of {secret.field}, a local run uses {secret.name}{login}.", style="dim")


def _summary(status: JobStatus, spec: AnySpec, folder: RunFolder) -> list[str]:
    """Of the whole run, however many commands it took."""
    history = RunHistory(folder)
    losses = {"last loss": status.loss, "evaluation loss": status.eval_loss}
    facts = [f"{name} {value:.4f}" for name, value in losses.items() if value is not None]
    facts.append(counted(len(history.failures), "restart"))
    early = f" of {status.total_steps}, stopping early" if status.step < (status.total_steps or 0) else ""
    step = f" at step {status.step}{early}" if status.total_steps is not None else ""
    lines = [
        f"Succeeded{step}: {', '.join(facts)}.",
        describe_time(Timeline(history.attempts).split),
    ]
    for kind, words in _GONE_WRONG.items():
        if steps := sorted({each.details.step or 0 for each in history.events(kind)}):
            lines.append(f"Warning: {words} {', '.join(map(str, steps[:10]))}. See {folder.events}.")
    if isinstance(spec, JobSpec) and spec.export.enabled:
        which = " of the best step" if spec.export.select == "best" else ""
        lines.append(f"{'Adapter' if spec.lora else 'Model'}{which}: {folder.export}")
        if spec.export.merge:
            lines.append(f"Merged model: {folder.merged}")
        if spec.export.publish:
            lines.append(f"Published: {spec.export.publish}")
    return lines
