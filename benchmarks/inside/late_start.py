"""Makes a new run begin at a late step, with the logs that it would have by then. Then it takes turns."""

import os
from dataclasses import replace
from datetime import UTC, datetime

from benchmarks.inside import stepwise
from steadytune.events import EventType
from steadytune.status.checkpoints import CheckpointStatus, SaveTimings
from steadytune_trainer.train.loop import Loop

STEPS_BETWEEN_SAVES = 10


def install():
    stepwise.install()
    run, last = Loop.run, int(os.environ["STEADYTUNE_BENCH_STEP"])

    def run_late(loop, start):
        if start.own:
            return run(loop, start)
        line, _ = loop._train(1)
        for step in range(1, last + 1):
            loop.metrics.write(step, **line)
            if loop.group.is_leader and step % STEPS_BETWEEN_SAVES == 0:
                facts = {"path": "checkpoints/pruned", "bytes": 10**9, "timings": SaveTimings()}
                saved = CheckpointStatus(step=step, attempt=1, time=datetime.now(UTC), **facts)
                loop.link.event(EventType.COMMIT, f"Saved step {step}.", **saved.plain())
        return run(loop, replace(start, step=last))

    Loop.run = run_late
