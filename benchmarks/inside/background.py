"""Makes our trainer tell, for each step, its CPU time and whether any saving went on beside it."""

import time

import psutil

from benchmarks.harness.turns import Turns
from benchmarks.inside import stepwise
from steadytune_trainer.checkpoint.saving.policy import SnapshotPolicy
from steadytune_trainer.train.loop import Loop

WARM_UP_STEPS = 8
"""Each has a snapshot, so that every slot is allocated."""


def install():
    stepwise.install()
    turns, train, is_time, agent = Turns(), Loop._train, SnapshotPolicy.is_time, psutil.Process().parent()

    def accounted(loop, step):
        ledger = loop.checkpointer.ledger
        saving = bool(ledger.taking or ledger.sending or ledger.writing)
        result = train(loop, step)
        turns.say("cost", step=step, saving=saving, cpu=time.process_time() + sum(agent.cpu_times()[:2]))
        return result

    Loop._train = accounted
    SnapshotPolicy.is_time = lambda policy, now: policy._step < WARM_UP_STEPS or is_time(policy, now)
