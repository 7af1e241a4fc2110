"""The leader's last work: `model/` and `merged/`. At any moment each is whole or absent."""

import errno
import shutil
from functools import partial
from pathlib import Path

from steadytune.errors import BadInput
from steadytune.events import EventType
from steadytune.protocol import WorkerPhase
from steadytune.status.job import Trouble
from steadytune.store import choice, files
from steadytune.store.checkpoints import Checkpoint
from steadytune.store.record import RunRecord
from steadytune_trainer.export import upload
from steadytune_trainer.export.write import ENTRY_FILES, ExportRequest
from steadytune_trainer.runtime.context import Context
from steadytune_trainer.tiers.handover import RETRY_SECONDS

MOST_REFUSALS = 3
_REFUSALS = {
    *files.FORBIDDEN,
    *files.UNSUPPORTED,
    errno.EMFILE,
    errno.EISDIR,
    errno.EFBIG,
    errno.ENAMETOOLONG,
}


def publish(context: Context, record: RunRecord, last: Checkpoint, base: Path) -> None:
    """As with the last save, there is nothing better to do than to wait for a failing volume to heal.
    A refusal does not heal, so it ends the job.
    """
    link, refusals = context.link, 0
    link.enter(WorkerPhase.EXPORTING, "Exporting the model.")
    while True:
        try:
            _publish(context, record, last, base)
        except OSError as error:
            refusals += error.errno in _REFUSALS
            if refusals == MOST_REFUSALS:
                raise BadInput(
                    f"The volume refuses the export: {files.explain(error)} The last step is kept. Mend that "
                    "and run the job again, or use `steadytune export` with a folder elsewhere."
                ) from None
            message = f"The export failed and will be tried again. {files.explain(error)}"
            link.set_trouble(Trouble.SAVE_FAILING, message)
            link.event(EventType.SAVE_FAILED, message)
            link.pause(RETRY_SECONDS)
        else:
            link.set_trouble(Trouble.SAVE_FAILING, None)
            break
    if place := check_destination(record):
        claim, settings = context.claim, record.spec.export
        folder = claim.folder.merged if settings.merge else claim.folder.export
        claim.check()
        place.upload(folder, partial(link.enter, WorkerPhase.EXPORTING))
        link.event(EventType.PUBLISH, f"Uploaded {folder.name}/ to {settings.publish}.", path=folder.name)


def check_destination(record: RunRecord) -> upload.Destination | None:
    """Also before step 1, while a mistake costs nothing."""
    if not (address := record.spec.export.publish):
        return None
    (place := upload.destination("spec.export.publish", address)).check(record.fingerprints.recipe)
    return place


def _publish(context: Context, record: RunRecord, last: Checkpoint, base: Path) -> None:
    claim, link, spec, checkpoint = context.claim, context.link, record.spec, last
    if spec.export.select == "best":
        checkpoint = choice.choose(
            claim.folder,
            "best",
            "spec.export.select",
            lambda each: each == last or each.verify(link.tick),
            "Set spec.export.select to last, or use `steadytune export` with --step",
        )
    scratch = claim.folder.scratch(claim.number)
    targets = [claim.folder.export, claim.folder.merged] if spec.export.merge else [claim.folder.export]
    for target in targets:
        export = ExportRequest(record, checkpoint, target == claim.folder.merged, spec.export.precision)
        if export.is_at(target):
            if not (damage := export.damage_at(target, link.tick)):
                continue
            link.warn(f"In {target.name}/, {damage}, so it is exported again.")
        draft, what = scratch / target.name, f"step {checkpoint.step} to {target.name}/"
        show = link.show_progress(WorkerPhase.EXPORTING, f"Exporting {what}")
        notes = export.write(draft, base, show)
        claim.check()
        files.replace_folder(draft, target, scratch / "replaced", ENTRY_FILES)
        for leftover in (draft, scratch / "replaced"):
            shutil.rmtree(leftover, ignore_errors=True)
        link.event(EventType.EXPORT, f"Exported {what}.", step=checkpoint.step, path=target.name)
        for note in notes:
            link.warn(f"{target.name}/: {note}")
