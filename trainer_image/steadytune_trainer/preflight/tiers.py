"""Which memory tiers a job gets, what they take, and what a fault will then cost."""

from dataclasses import dataclass, replace
from math import ceil, inf
from typing import Self

from steadytune.spec import JobSpec
from steadytune.text import counted
from steadytune.units import show_bytes, show_memory
from steadytune_trainer.preflight.estimate import Estimate
from steadytune_trainer.tiers.plan import SPARE_SHARE, Tiers


@dataclass(frozen=True)
class TierPlan:
    spec: JobSpec
    estimate: Estimate
    wanted: Tiers
    tiers: Tiers

    @classmethod
    def of(cls, spec: JobSpec, estimate: Estimate, host_bytes: int | None) -> Self:
        wanted = Tiers.wanted(spec, hybrid=estimate.grid.replicas > 1)
        spare = host_bytes - estimate.process_bytes if host_bytes else inf
        return cls(
            spec, estimate, wanted, wanted.within(spare, estimate.snapshot_bytes, estimate.frozen_bytes)
        )

    def bytes_by_tier(self, tiers: Tiers) -> dict[str, int]:
        """In one pod."""
        state = self.estimate.snapshot_bytes
        return {
            "snapshots": tiers.slots * state,
            "replicas": tiers.replicas * tiers.replica_slots * state,
            "frozenWeights": self.estimate.frozen_bytes * tiers.base,
        }

    @property
    def host_bytes(self) -> int:
        return self.estimate.process_bytes + sum(self.bytes_by_tier(self.tiers).values())

    def limit_for(self, tiers: Tiers) -> int:
        """The least memory limit under which a pod gets those."""
        return int(self.estimate.process_bytes + sum(self.bytes_by_tier(tiers).values()) / SPARE_SHARE) + 1

    def describe(self) -> str:
        tiers, sizes = self.tiers, self.bytes_by_tier(self.tiers)
        parts = [f"{counted(tiers.slots, 'snapshot')} {show_memory(sizes['snapshots'])}"]
        if tiers.replicas:
            parts += [
                f"{counted(tiers.replicas * tiers.replica_slots, 'replica')} {show_memory(sizes['replicas'])}"
            ]
        if sizes["frozenWeights"]:
            parts += [f"frozen weights {show_memory(sizes['frozenWeights'])}"]
        if self.estimate.loading_bytes:
            parts += [f"loading the largest weight {show_memory(self.estimate.loading_bytes)}"]
        return ", ".join(parts)

    def shortage(self) -> str | None:
        """What is dropped for lack of memory. Fewer slots for a tier that is there are no shortage."""
        wanted, tiers, needs = self.wanted, self.tiers, []
        if wanted.keeps and tiers.slots < 3:
            what = "snapshots during a write to the volume" if tiers.keeps else "snapshots to restart from"
            needs.append((what, Tiers(slots=3)))
        if tiers.replicas < wanted.replicas:
            needs.append((counted(wanted.replicas, "replica"), Tiers(3, 2, wanted.replicas)))
        if wanted.base and self.estimate.frozen_bytes and not tiers.base:
            needs.append(("a copy of the frozen weights to restart from", replace(wanted, base=True)))
        if not needs:
            return None
        listed = "; ".join(f"{what} ({ceil(self.limit_for(each) / 2**30)}Gi)" for what, each in needs)
        return (
            f"A pod's memory has no room for these, each with the limit that it needs: {listed}. "
            f"{tiers.describe()} Raise spec.resources.limits.memory."
        )

    @property
    def _from_volume(self) -> str:
        if not self.spec.checkpoint.enabled:
            return "all steps"
        return (
            f"the steps since the last checkpoint, and reading {show_bytes(self.estimate.checkpoint_bytes)}"
        )

    def cost_of_crash(self) -> str:
        if not self.tiers.keeps:
            return self._from_volume
        every = self.spec.checkpoint.memory.every_steps
        steps = f"at most {counted(every, 'finished step')}" if every else "the steps since the last snapshot"
        steps += ", or more during a write to the volume" if self.tiers.slots < 3 else ""
        reads = self.estimate.frozen_bytes and not self.tiers.base
        return f"{steps}; it reads {'the base model' if reads else 'no weights'} from the volume"

    def cost_of_lost_node(self) -> str:
        if not self.tiers.replicas:
            return self._from_volume
        if self.estimate.grid.replicas > 1:
            return "the steps of a crash; the other nodes have the same state"
        sent = show_bytes(self.estimate.snapshot_bytes)
        return f"the steps of a crash, and those during which {sent} reach a peer"
