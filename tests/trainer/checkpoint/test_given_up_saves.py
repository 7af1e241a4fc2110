"""A save that was given up never commits, although the call that stalled returns later."""

import os
import threading

import pytest

from steadytune.store import files
from steadytune_trainer.checkpoint.saving import snapshot
from steadytune_trainer.runtime import memory
from tests.runs import wait_for


def small_chunks():
    snapshot.CHUNK_BYTES = 8192


@pytest.mark.parametrize(("place", "streaming"), [("shard", True), ("shard", False), ("commit", False)])
def test_a_save_that_was_given_up_never_commits(new_job, monkeypatch, place, streaming):
    run = new_job(checkpoint={"everySteps": 1, "keepLast": 9}, recovery={"hangTimeout": "1s"})
    module, name = {"shard": (os, "pwrite"), "commit": (files, "sync")}[place]
    real = getattr(module, name)

    def stalling(*arguments):
        """The save of step 1 stalls here until step 3 has changed the state."""
        if threading.current_thread() is not threading.main_thread():
            wait_for(lambda: len(run.metrics()) >= 3, "step 3")
        return real(*arguments)

    monkeypatch.setattr(module, name, stalling)
    if streaming:
        monkeypatch.setattr(memory, "available_bytes", lambda: 1000)
    run.run(prepare=small_chunks)

    assert run.details("saveFailed", "step").count(1) == 1
    assert 1 not in run.details("commit", "step") + run.steps_saved()
    assert run.steps_saved()[-1] == 4
