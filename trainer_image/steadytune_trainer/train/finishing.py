"""The leader's last stage: the export, and tidying up."""

import shutil

from steadytune.events import EventType
from steadytune.store.checkpoints import Checkpoint
from steadytune.store.manifest import Score, best_first
from steadytune.text import counted
from steadytune_trainer.export.publish import publish
from steadytune_trainer.runtime.context import Context
from steadytune_trainer.runtime.device import memory_peaks
from steadytune_trainer.train.setup.building import ModelBuilder
from steadytune_trainer.train.setup.job import ResolvedJob


def finish(
    context: Context,
    job: ResolvedJob,
    builder: ModelBuilder,
    step: int,
    scores: list[Score],
    last: Checkpoint | None,
) -> None:
    link, claim = context.link, context.claim
    link.stop.set_work_at_stake(False)
    if step < job.batches.total_steps:
        best, patience = best_first(scores)[0], context.spec.evaluation.early_stop_patience or 0
        link.event(
            EventType.EARLY_STOP,
            f"Stopped early at step {step}: {counted(patience, 'evaluation')} in a row did not improve on "
            f"{best.loss:.4f} at step {best.step}.",
            step=step,
            bestStep=best.step,
        )
    if context.spec.export.enabled and last:
        link.clock.charge("exporting")
        publish(context, job.record, last, builder.base)
    for scratch in claim.folder.attempts.glob("*/scratch"):
        if int(scratch.parent.name) <= claim.number:
            shutil.rmtree(scratch, ignore_errors=True)
    link.clock.charge(None)
    link.event(EventType.FINISH, f"Finished at step {step}.", step=step, **memory_peaks(context.group.device))
