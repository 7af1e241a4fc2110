"""Replaces the schedule of our training loop: it saves in each way in turn, with plain steps in between."""

import json
import os
import shutil
import time

import torch

from benchmarks.figures import in_rotation
from benchmarks.inside import savers
from benchmarks.turns import Turns
from steadytune_trainer.train.loop import Loop


def other_threads_seconds():
    return time.process_time() - time.thread_time()


class Schedule:
    def __init__(self, loop):
        self.loop, self.turns, self.step = loop, Turns(), 0
        self.saver, self.waited = None, 0.0
        wait_for_ours = loop.checkpointer.wait_for_snapshot

        def before_optimizer():
            began = time.monotonic()
            wait_for_ours()
            if self.saver:
                self.saver.before_optimizer()
            self.waited += time.monotonic() - began

        loop.checkpointer.wait_for_snapshot = before_optimizer

    def train(self):
        self.step += 1
        self.loop._train(self.step)
        if self.loop.group.device.type == "cuda":  # Or a save that waits for the optimizer would pay for it.
            torch.cuda.current_stream().synchronize()

    def plain(self, seconds):
        """A step's mean seconds with no save, and the CPU seconds of its other threads."""
        self.train()  # Not timed: the disk and the kernel are still clearing away the last checkpoint.
        began, cpu, first = time.monotonic(), other_threads_seconds(), self.step
        while self.step == first or self.loop.group.any(time.monotonic() < began + seconds):
            self.train()
        steps = self.step - first
        return (time.monotonic() - began) / steps, (other_threads_seconds() - cpu) / steps

    def save(self, saver):
        """Trains on until the save is over on all ranks."""
        group, folder = self.loop.group, self.turns.folder / f"peer-{self.step}"
        group.sum(0)
        self.saver, self.waited, first = saver, 0.0, self.step
        began, cpu = time.monotonic(), other_threads_seconds()
        saver.begin(self.step, folder)
        blocked = time.monotonic() - began
        while group.any(saver.is_busy()):
            self.train()
        seconds, cpu = time.monotonic() - began, other_threads_seconds() - cpu
        self.saver = None
        ranks = group.gather((blocked + self.waited, (saver.durable_at or began) - began, seconds, cpu))
        if group.is_leader:  # Not charged to the peers, although our own pruning is to us.
            shutil.rmtree(folder, ignore_errors=True)
            os.sync()
        group.sum(0)
        worst = dict(
            zip(("blocked", "durable", "seconds", "cpu"), map(max, zip(*ranks, strict=True)), strict=True)
        )
        return worst | {"steps": self.step - first}

    def compare(self, ways, order, rounds, plain_seconds):
        """Plain steps are the yardstick, so they should last about as long as a save."""
        size = self.loop.group.sum(self.loop.checkpointer._writer._layout.file_bytes)[0]
        before = self.plain(plain_seconds)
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


def run(loop, from_other_run):
    settings, schedule = json.loads(os.environ["STEADYTUNE_BENCH_SETTINGS"]), Schedule(loop)
    schedule.train()
    ways = {"Ours": savers.Ours(loop)}
    schedule.save(ways["Ours"])  # Not timed: a first save allocates, and the standby workers are importing.
    schedule.turns.wait(1, loop.link.tick)
    if rate := settings.get("bytesPerSecond"):
        savers.throttle(rate / loop.group.size)
    schedule.compare(ways, settings["ways"], settings["rounds"], settings["plainSeconds"])
    schedule.turns.wait(2, loop.link.tick)


def install():
    Loop.run = run
