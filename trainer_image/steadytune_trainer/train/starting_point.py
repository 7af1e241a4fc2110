"""Where an attempt begins: at its run's newest snapshot or checkpoint, at another run's, or at step 0."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Self

import torch

from steadytune.records import digest
from steadytune.store import files, logs
from steadytune.store.attempts import Claim
from steadytune.store.checkpoints import Checkpoint
from steadytune.store.folder import RunFolder
from steadytune.store.manifest import Health, LossScale, Manifest, Score
from steadytune.store.record import RunRecord
from steadytune_trainer.checkpoint import start_from
from steadytune_trainer.checkpoint.agents import Agents
from steadytune_trainer.checkpoint.load import load_slices
from steadytune_trainer.checkpoint.origin import Origin
from steadytune_trainer.checkpoint.peft_adapter import PeftAdapter
from steadytune_trainer.checkpoint.resume import Search
from steadytune_trainer.checkpoint.state import OPTIMIZER_PREFIX
from steadytune_trainer.checkpoint.verify import Verify, await_file, choose_together
from steadytune_trainer.data.batches import Batches
from steadytune_trainer.model.loading import fill_trained
from steadytune_trainer.model.skeleton import Skeleton
from steadytune_trainer.runtime.grid import Grid
from steadytune_trainer.runtime.group import Group
from steadytune_trainer.runtime.link import Link
from steadytune_trainer.runtime.wire import Assignment
from steadytune_trainer.train import same_run
from steadytune_trainer.train.schedule import Schedule


@dataclass(frozen=True)
class StartingPoint:
    own: Origin | None = None
    other: Origin | None = None
    """The other run's checkpoint, which is used only while this run has none."""
    adapter: PeftAdapter | None = None
    """In place of `other`."""
    step: int = 0
    with_optimizer: bool = True
    scores: list[Score] = field(default_factory=list)

    @classmethod
    def find(
        cls,
        assignment: Assignment,
        record: RunRecord,
        batches: Batches,
        agents: Agents,
        group: Group,
        link: Link,
        meanwhile: Callable[[Origin], None] = lambda _: None,
    ) -> Self:
        """Collective. Of this run's own states. `meanwhile` is called while one is being verified."""
        spec = record.spec
        link.enter("loading", "Looking for the newest checkpoint.")

        def is_last(manifest: Manifest) -> bool:
            return Schedule(spec, batches, manifest.loop.scores).ends_at(manifest.step)

        search = Search(assignment, record, agents, is_last, link)
        if spec.checkpoint.enabled:
            own = choose_together(search.newest, agents, group, link, meanwhile)
        else:
            own = group.from_leader(search.awaiting_export)
            if own and not is_last(own.manifest):
                own = None
        if own is None:
            return cls()
        same_run.check_length(own.manifest.step, batches.total_steps)
        return cls(own=own, step=own.manifest.step, scores=own.manifest.loop.scores)

    @classmethod
    def first(
        cls,
        assignment: Assignment,
        record: RunRecord,
        batches: Batches,
        skeleton: Skeleton,
        agents: Agents,
        group: Group,
        link: Link,
    ) -> Self:
        """Collective. Where the run begins while it has no state of its own."""
        if not (wanted := record.spec.start_from):
            return cls()
        if wanted.adapter:
            link.enter("loading", "Reading the adapter to start from.")
            find = partial(PeftAdapter.find, record.spec, assignment.root, skeleton)
            adapter = group.from_leader(lambda: find(partial(link.enter, "loading"), link.tick))
            if group.is_leader:
                link.event(
                    "startFrom", f"Starting from the adapter {wanted.adapter}.", adapter=wanted.adapter
                )
            return cls(adapter=adapter)
        link.enter("loading", "Verifying the checkpoint to start from.")

        def check(verify: Verify, checkpoint: Checkpoint) -> None:
            candidate = Origin(checkpoint, checkpoint.read_manifest())
            checkpoint.check_missing(candidate.manifest)
            if problem := verify(candidate):
                raise problem

        def choose(verify: Verify) -> Origin:
            checkpoint, other = start_from.find(
                record.spec, assignment.root, skeleton.trainable, partial(check, verify)
            )
            start_from.check_contents(record, other)
            return Origin(checkpoint, checkpoint.read_manifest())

        origin = choose_together(choose, agents, group, link)
        step = origin.manifest.step if wanted.restore == "all" else 0
        start_from.check_length(step, batches.total_steps)
        if group.is_leader:
            if step:
                _keep_curve(RunFolder(assignment.root / str(wanted.run)), step, assignment.claim)
            what = f"step {origin.manifest.step} of {wanted.run}"
            message = f"Starting from {what} (restore: {wanted.restore})."
            link.event(
                "startFrom",
                message,
                run=wanted.run,
                step=origin.manifest.step,
                restore=wanted.restore,
            )
        return cls(other=origin, step=step, with_optimizer=wanted.restore != "weights")

    @property
    def source(self) -> Origin | None:
        return self.own or self.other

    @property
    def borrowed(self) -> str | None:
        """Tells the weights that `startFrom` gives from any others."""
        if self.other:
            return digest([shard.xxh3 for shard in self.other.manifest.files])
        return self.adapter.xxh3 if self.adapter else None

    @property
    def health(self) -> Health:
        """A run that continues another knows its losses, and begins without its alarms."""
        known = self.source.manifest.loop.health if self.source and self.step else Health()
        return known.model_copy(deep=True) if self.own else Health(losses=known.losses, lowest=known.lowest)

    @property
    def loss_scale(self) -> LossScale | None:
        return self.source.manifest.loop.loss_scale if self.source and self.with_optimizer else None

    def restore(
        self,
        state: dict[str, torch.Tensor],
        skeleton: Skeleton,
        seed: int,
        agents: Agents,
        link: Link,
        grid: Grid,
        rank: int,
    ) -> None:
        """Gives the trained weights their values, which they get nowhere else."""
        if source := self.source:
            link.enter("loading", f"Loading {source.describe()}.")
            wanted = [name for name in state if self.with_optimizer or not name.startswith(OPTIMIZER_PREFIX)]
            tensors = {name: state[name] for name in wanted}
            load_slices(source.shards(agents), source.manifest, tensors, grid, rank, link.tick)
            return
        fill_trained(skeleton, state, seed, link.show_progress("loading", "Loading the weights to train"))
        if self.adapter:
            await_file(self.adapter.path, link)
            weights = {name: each for name, each in state.items() if not name.startswith(OPTIMIZER_PREFIX)}
            self.adapter.load(weights, skeleton, link.tick)


def _keep_curve(other: RunFolder, step: int, claim: Claim) -> None:
    """For the report, as the other run may then be deleted."""
    logged = (logs.read_log(path, logs.is_metrics).lines for path in (other.earlier_metrics, other.metrics))
    claim.check()
    files.publish(
        claim.folder.earlier_metrics, logs.encode(n for each in logged for n in each if n["step"] <= step)
    )
