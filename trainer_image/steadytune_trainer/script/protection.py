"""Restores a script's objects, and keeps them at the end of each step. All ranks call every method alike."""

import math
import resource
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from steadytune.events import EventType
from steadytune.protocol import Outcome, WorkerPhase
from steadytune.status.job import Trouble
from steadytune.store.manifest import LoopState
from steadytune.store.retention import must_keep
from steadytune_trainer.checkpoint.restoring.origin import Origin
from steadytune_trainer.checkpoint.restoring.search import Search
from steadytune_trainer.checkpoint.restoring.verify import choose_together
from steadytune_trainer.checkpoint.saving.checkpointer import Checkpointer
from steadytune_trainer.checkpoint.state import State
from steadytune_trainer.ranks.metrics import Metrics
from steadytune_trainer.ranks.starts import first_progress
from steadytune_trainer.runtime import memory
from steadytune_trainer.runtime.device import peak_bytes
from steadytune_trainer.script import recipe
from steadytune_trainer.script.run import ScriptRun
from steadytune_trainer.script.state import generators
from steadytune_trainer.script.state.live import LiveState
from steadytune_trainer.script.state.objects import Stateful
from steadytune_trainer.script.state.stored import StoredState
from steadytune_trainer.tiers.plan import Tiers

PROCESS = "(process)"
"""The name of our own object. No keyword argument has it."""
_SHOWN = {
    "loss": "loss",
    "evalLoss": "eval_loss",
    "learningRate": "learning_rate",
    "epoch": "epoch",
    "tokensPerSecond": "tokens_per_second",
}


class _Process(Stateful):
    """What belongs to no object."""

    def __init__(self) -> None:
        self.generators: dict[str, Any] | None = None
        self.peak_bytes = 0
        """Of host memory, after the run's first step. A resumed attempt must plan before its own."""

    def state(self) -> Any:
        return {"generators": generators.global_states(), "peakBytes": self.peak_bytes}

    def state_before_training(self) -> Any:
        return None

    def load(self, state: Any) -> None:
        self.generators, self.peak_bytes = state["generators"], state["peakBytes"]


class Protection:
    def __init__(self, run: ScriptRun) -> None:
        """Finds the run's newest intact state."""
        self._run, self._link, self._group = run, run.link, run.group
        self._saves = run.spec.checkpoint.enabled
        self._origin = self._find() if self._saves else None
        self.stored: StoredState | None = None
        self.step = 0
        """The last that has ended."""
        if origin := self._origin:
            recipe.check_size(run.spec, origin.manifest.ranks)
            self.stored = StoredState(origin.manifest, origin.shards(run.agents), run.group.rank)
            self.step = origin.manifest.step
        self.is_resized = bool(origin and origin.manifest.ranks != run.group.size)
        self._process = _Process()
        self._checkpointer: Checkpointer | None = None
        run.let_run()

    def _find(self) -> Origin | None:
        run = self._run
        self._link.enter(WorkerPhase.LOADING, "Looking for the newest checkpoint.")
        search = Search(run.context, run.agents, run.fingerprint, is_last=lambda _: False)
        return choose_together(search.newest, run.agents, run.context)

    def restore(self, objects: Mapping[str, Stateful]) -> None:
        """Raises `CannotStore`. The global generators are left for `begin`."""
        self._state = LiveState({**objects, PROCESS: self._process}, self._group)
        if self._origin and self.stored:
            self._link.enter(WorkerPhase.LOADING, f"Loading {self._origin.describe()}.", self.step)
            self.stored.restore(self._state, not self.is_resized, self._link.tick)
            self._run.let_run()
        self._state.before_training, self.stored = {}, None

    def begin(self, total_steps: int, what: str) -> None:
        """Call it last of all before the first step. `what` names the script's loop for the user."""
        run, link, origin = self._run, self._link, self._origin
        if run.inputs:
            run.inputs.record(link.tick)
        self._metrics = Metrics(run.context, origin)
        self.progress = first_progress(run.context, origin, self._metrics, self.step, total_steps)
        link.clock.charge(None)
        link.clock.split.training_seconds = 0  # Until now it was starting.
        link.stop.set_work_at_stake(self._saves)
        link.show(self.progress)
        if origin or not run.is_announced:
            run.announce(origin, self.progress)
        elif self._group.is_leader:
            kept = "steps and keeps the state" if self._saves else "steps"
            message = f"steadytune follows the {kept} of {what}, up to step {total_steps}."
            link.event(EventType.PROTECT, message, step=self.step, totalSteps=total_steps)
        if origin:
            self._checkpointer = self._make_checkpointer()
            if self.step < total_steps and not self._checkpointer.begin(self.step, needs_save=False):
                self._stop()
            self._checkpointer.before_update()
        if origin and self._process.generators and self._group.rank < origin.manifest.ranks:
            generators.set_global_states(self._process.generators)

    def begin_step(self) -> None:
        step, self._began = self.step + 1, time.monotonic()
        self._link.clock.charge("redone" if step <= self._metrics.highest_step else "training")
        self._link.enter(WorkerPhase.STEPPING, "Training.", step)

    def end_step(self, line: Mapping[str, float], *, is_whole: bool = True) -> None:
        """It does not return after a stop. Nothing is kept of a step that leaves gradients to the next."""
        link, seconds = self._link, time.monotonic() - self._began
        self.log(line)
        if not self._saves:
            return
        with link.clock.charging("blocked"):
            if self._checkpointer is None:  # Only now have optimizers made their state.
                self._checkpointer = self._make_checkpointer()
            checkpointer = self._checkpointer
            flags = checkpointer.flags(self.step, seconds, work=1)
            sums = self._group.sum_by_name(stop=[link.stop.requested], open=[not is_whole], flags=flags)
            checkpointer.learn(sums["flags"])
            if any(sums["open"]):
                return
            if any(sums["stop"]) or not checkpointer.step_done(self.step):
                self._stop()
            checkpointer.before_update()  # Nothing tells when the script will next change its state.

    def log(self, line: Mapping[str, float]) -> None:
        """Counts the step, and writes its line. This is the part of `end_step` that needs no other rank."""
        self.step = self.progress.step = self.step + 1
        finite = {name: value for name, value in line.items() if math.isfinite(value)}
        self._metrics.write(self.step, **{"peakMemoryBytes": peak_bytes(self._group.device)} | finite)
        for name, field in _SHOWN.items():
            setattr(self.progress, field, finite.get(name, getattr(self.progress, field)))

    def finish(self) -> None:
        """Saves the last step, unless the attempt began with that on the volume."""
        origin = self._origin
        if self._saves and self.step and not (origin and origin.saved and origin.manifest.step == self.step):
            with self._link.clock.charging("blocked"):
                self._checkpointer = self._checkpointer or self._make_checkpointer()
                if not self._checkpointer.close(self.step, stopping=False, is_needed=False):
                    self._await_halt()
        self.leave()

    def leave(self) -> None:
        """The script goes on alone. It needs no other rank, and a save that is under way still ends."""
        self._link.clock.charge("exporting")
        self._run.let_run()

    def _stop(self) -> None:
        assert self._checkpointer
        self._checkpointer.close(self.step, stopping=True, is_needed=False)
        self._await_halt()

    def _await_halt(self) -> None:
        self._link.conclude(Outcome.STOPPED)
        self._link.await_halt()

    def _make_checkpointer(self) -> Checkpointer:
        run, live = self._run, self._state
        own_peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        self._process.peak_bytes = self._process.peak_bytes or own_peak
        live.refresh()
        if any(each.is_cuda for each in live.tensors.values()):
            self._group.device = torch.device("cuda", torch.cuda.current_device())
        state = State(
            tensors=live.tensors,
            saved_by=live.saved_by,
            is_on_every_node=False,
            fingerprint=run.fingerprint,
            document=LoopState,
            must_keep=lambda step: must_keep(step, [], run.spec),
            refresh=live.refresh,
        )
        return Checkpointer(
            run.context,
            run.agents,
            state,
            self._metrics,
            tiers=self._tiers(),
            origin=self._origin,
            step=self.progress.first_step,
            steps_per_epoch=1,
            is_patient=True,  # A script waits for each copy anyway.
        )

    def _tiers(self) -> Tiers:
        """As many as the tightest node has room for, beside its workers and their standbys."""
        spec, assignment = self._run.spec, self._run.context.assignment
        share = memory.limit_bytes() / assignment.ranks_on_host
        spare = share - self._process.peak_bytes - memory.PROCESS_BYTES
        spares, sizes = zip(*self._group.gather((spare, self._state.own_bytes)), strict=True)
        wanted = replace(Tiers.wanted(spec), base=False)
        tiers = wanted.within(min(spares), max(sizes), base_bytes=0)
        if (tiers.keeps, tiers.replicas) != (wanted.keeps, wanted.replicas):
            lack = f"The nodes lack the memory for all snapshots. {tiers.describe()}"
            self._link.set_trouble(Trouble.MEMORY_TIER_DROPPED, f"{lack} Raise spec.resources.limits.memory.")
        return tiers
