"""Tries the save path before step 1, while a fault in it costs nothing."""

import math
import shutil
from itertools import islice

from steadytune.errors import BadInput
from steadytune.protocol import WorkerPhase
from steadytune.store import files
from steadytune_trainer.checkpoint.saving.snapshot import ShardLayout, Snapshot
from steadytune_trainer.checkpoint.state import State
from steadytune_trainer.runtime.context import Context
from steadytune_trainer.tiers.shard_file import write_shard


def try_saving(context: Context, state: State) -> None:
    """All ranks must call it. Each writes the beginning of its real shard, and the leader publishes."""
    claim, group, link = context.claim, context.group, context.link
    layout = ShardLayout(state.tensors, state.saved_by(group.rank))
    keeps_checkpoints = context.spec.checkpoint.enabled
    link.enter(WorkerPhase.TRYING, "Trying the save path.")
    items = group.sum(layout.items)[0]
    expected = sum(math.prod(each.shape) for each in layout.tensors.values())
    assert items == expected, f"the ranks would save {items:.0f} of the state's {expected} numbers"
    parent = claim.folder.checkpoints if keeps_checkpoints else claim.folder.scratch(claim.number)
    place = parent / f".trial-{claim.number:04}"
    try:
        snapshot = Snapshot(layout, layout.device, slot=None)
        beginning = islice(snapshot.blocks(), 2)
        write_shard(place / f"rank-{group.rank}", beginning, lambda _: link.tick())
        snapshot.release()
        if group.is_leader:
            files.publish(place / "manifest", b"")
    except OSError as error:
        if error.errno in files.FORBIDDEN:
            raise BadInput(
                f"A trial save failed: {files.explain(error)} Make {parent} a folder that the job can write "
                "to."
            ) from None
        raise
    group.barrier()
    if group.is_leader:
        for path in parent.glob(".trial-*"):
            if path <= place:  # Also those of attempts that died.
                shutil.rmtree(path, ignore_errors=True)
