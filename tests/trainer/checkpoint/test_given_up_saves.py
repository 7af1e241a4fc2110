"""A save that was given up never commits, although the call that stalled returns later."""

import itertools
import os
import threading
from functools import partial

import pytest

from steadytune.store import files
from steadytune_trainer.checkpoint import snapshot
from steadytune_trainer.runtime import memory
from steadytune_trainer.train.optimizer import Optimizer


def stall(place, streaming):
    """The save of step 1 stalls there until step 3 has changed the state."""
    module, name = {"shard": (os, "pwrite"), "commit": (files, "sync")}[place]
    real, changed, steps = getattr(module, name), threading.Event(), itertools.count(1)

    def stalling(*arguments):
        if threading.current_thread().name == "save":
            changed.wait()
        return real(*arguments)

    def step(*arguments, real=Optimizer.step):
        real(*arguments)
        if next(steps) == 3:
            changed.set()

    setattr(module, name, stalling)
    Optimizer.step = step
    if streaming:
        memory.available_bytes, snapshot.CHUNK_BYTES = lambda *_: 1000, 8192


@pytest.mark.parametrize(("place", "streaming"), [("shard", True), ("shard", False), ("commit", False)])
def test_a_save_that_was_given_up_never_commits(new_job, place, streaming):
    run = new_job(checkpoint={"everySteps": 1, "keepLast": 9}, recovery={"hangTimeout": "1s"})
    run.run(prepare=partial(stall, place, streaming))

    assert run.details("saveFailed", "step").count(1) == 1
    assert 1 not in run.details("commit", "step") + run.steps_saved()
    assert run.steps_saved()[-1] == 4
