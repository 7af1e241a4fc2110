"""Replaces the schedule of our training loop: it saves in each way in turn, with plain steps in between."""

import json
import os
import shutil
import time

import psutil
import torch

from benchmarks.harness import disk
from benchmarks.harness.figures import in_rotation
from benchmarks.harness.turns import Turns
from benchmarks.inside import savers
from steadytune_trainer.train.loop import Loop


class Schedule:
    def __init__(self, loop):
        self.loop, self.turns, self.step = loop, Turns(), 0
        self.saver, self.waited = None, 0.0
        wait_for_ours = loop.checkpointer.before_update

        def before_optimizer():
            began = time.monotonic()
            wait_for_ours()
            if self.saver:
                self.saver.before_optimizer()
            self.waited += time.monotonic() - began

        loop.checkpointer.before_update = before_optimizer

    def background_seconds(self):
        """The CPU time of this rank's other threads, and its share of the agent's."""
        agent = sum(psutil.Process().parent().cpu_times()[:2]) / self.loop.group.size
        return time.process_time() - time.thread_time() + agent

    def fill_slots(self):
        """So that no slot is being mapped while a save is timed."""
        saving = self.loop.checkpointer
        for _ in range(saving.ledger.tiers.slots):
            self.train()
            saving.keep_in_memory(self.step)

    def train(self):
        self.step += 1
        self.loop._train(self.step)
        if self.loop.group.device.type == "cuda":  # Or a save that waits for the optimizer would pay for it.
            torch.cuda.current_stream().synchronize()

    def plain(self, seconds):
        """A step's mean seconds with no save, and the CPU seconds of its other threads."""
        self.train()  # Not timed: the disk and the kernel are still clearing away the last checkpoint.
        began, cpu, first = time.monotonic(), self.background_seconds(), self.step
        while self.step == first or self.loop.group.any(time.monotonic() < began + seconds):
            self.train()
        steps = self.step - first
        return (time.monotonic() - began) / steps, (self.background_seconds() - cpu) / steps

    def save(self, saver):
        """Trains on until the save is over on all ranks."""
        group, folder = self.loop.group, self.turns.folder / f"peer-{self.step}"
        group.barrier()
        self.saver, self.waited, first = saver, 0.0, self.step
        began, cpu = time.monotonic(), self.background_seconds()
        saver.begin(self.step, folder)
        blocked = time.monotonic() - began
        while group.any(saver.is_busy()):
            self.train()
        seconds, cpu = time.monotonic() - began, self.background_seconds() - cpu
        self.saver = None
        ranks = group.gather((blocked + self.waited, (saver.durable_at or began) - began, seconds, cpu))
        if group.is_leader:  # Not charged to the peers, although our own pruning is to us.
            shutil.rmtree(folder, ignore_errors=True)
            os.sync()
        group.barrier()
        worst = dict(
            zip(("blocked", "durable", "seconds", "cpu"), map(max, zip(*ranks, strict=True)), strict=True)
        )
        return worst | {"steps": self.step - first}

    def compare(self, order, rounds, plain_seconds):
        """Plain steps are the yardstick, so they should last about as long as a save."""
        size = self.loop.group.sum(self.loop.checkpointer.transfers.layout.file_bytes)[0]
        ways, before = {}, self.plain(plain_seconds)
        for turn in range(rounds):
            for name in in_rotation(order, turn):
                if name not in ways:
                    ways[name] = savers.SAVERS[name](self.loop)
                    if isinstance(ways[name], savers.DcpStager):  # Not timed: its first save allocates.
                        self.save(ways[name])
                        before = self.plain(plain_seconds)
                found = self.save(ways[name])
                after = self.plain(plain_seconds) if found["steps"] else before
                step_seconds, step_cpu = ((a + b) / 2 for a, b in zip(before, after, strict=True))
                found["lost"] = found["seconds"] - found["steps"] * step_seconds
                found["cpu"] -= found["steps"] * step_cpu
                before = after
                if self.loop.group.is_leader:
                    self.turns.say("saved", way=name, stepSeconds=step_seconds, bytes=size, **found)


def run(loop, start):
    settings, schedule = json.loads(os.environ["STEADYTUNE_BENCH_SETTINGS"]), Schedule(loop)
    schedule.fill_slots()  # Meanwhile the standby workers are importing.
    schedule.turns.wait(1, loop.link.tick)
    if rate := settings.get("bytesPerSecond"):
        disk.throttle(rate / loop.group.size)
    schedule.compare(settings["ways"], settings["rounds"], settings["plainSeconds"])
    schedule.turns.wait(2, loop.link.tick)


def install():
    Loop.run = run
