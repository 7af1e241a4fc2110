"""What the parts of a script's attempt share."""

import os
from functools import cached_property

from steadytune.protocol import Progress, WorkerPhase
from steadytune.spec import ScriptSpec
from steadytune.store.record import read_script_record
from steadytune.text import counted
from steadytune_trainer.checkpoint.agents import Agents
from steadytune_trainer.checkpoint.restoring.origin import Origin
from steadytune_trainer.ranks.starts import announce
from steadytune_trainer.runtime.context import CommonContext
from steadytune_trainer.script import recipe


class ScriptRun:
    def __init__(self, context: CommonContext) -> None:
        """Checks and records the recipe. All ranks must call it."""
        assert isinstance(context.spec, ScriptSpec)
        self.context, self.spec, self.link, self.group = context, context.spec, context.link, context.group
        self.is_claimed = False
        """Whether a loop has asked for protection. Only one can have it."""
        self.is_announced = False
        self.inputs: recipe.Inputs | None = None
        self.link.enter(WorkerPhase.PREPARING, "Checking the script.")
        self.fingerprint, self.was_protected = self.group.from_leader(self._record)
        self._pids = self.group.gather(os.getpid())
        self._members = Agents(context).members

    @cached_property
    def agents(self) -> Agents:
        """As they are when the script has set itself up. All ranks must ask for it."""
        return Agents(self.context)

    def announce(self, origin: Origin | None = None, progress: Progress | None = None) -> None:
        details: dict[str, object] = {
            "nodes": len(self._members),
            "agents": [{"node": node, "pid": member.pid} for node, member in enumerate(self._members)],
        }
        announce(self.context, origin, progress, counted(self.group.size, "rank"), self._pids, details)
        self.is_announced = True

    def announce_unprotected(self) -> None:
        if not self.is_announced:
            self.link.show(Progress(first_step=0, step=0, total_steps=None))
            self.link.clock.charge("training")
            self.announce()

    def let_run(self) -> None:
        """From here on the script reports no steps, and a stop reaches it as SIGTERM."""
        self.link.enter(WorkerPhase.RUNNING, "Running the script.")
        self.link.stop.set_work_at_stake(False)

    def warn(self, message: str) -> None:
        """Of what holds for all ranks."""
        if self.group.is_leader:
            self.link.warn(message)

    def _record(self) -> tuple[str, bool]:
        claim, root = self.context.claim, self.context.assignment.root
        record, warning = recipe.check(claim.folder, self.spec, root, self.link.tick)
        if warning:
            self.link.warn(warning)
        if record != read_script_record(claim.folder):
            record.write(claim)
        self.inputs = recipe.Inputs(record, claim, root)
        return record.fingerprint, record.protected
