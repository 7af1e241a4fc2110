"""Makes each worker tell how long its threads stood still, and how long training waited for slots."""

import threading
import time

from benchmarks.harness.turns import Turns
from steadytune_trainer.checkpoint.saving.mapping import MappedSlots
from steadytune_trainer.train.loop import Loop

TICK_SECONDS = 0.01


def install():
    turns, train, stalls, waits = Turns(), Loop._train, [], []

    def tick():
        """The heartbeat's thread waits for the interpreter as long as this one does."""
        while True:
            began = time.monotonic()
            time.sleep(TICK_SECONDS)
            stalls.append(time.monotonic() - began - TICK_SECONDS)

    def timed(method):
        def run(*arguments, **options):
            began, result = time.monotonic(), method(*arguments, **options)
            waits.append(time.monotonic() - began)
            return result

        return run

    def told(loop, step):
        if not stalls:
            stalls.append(0)
            threading.Thread(target=tick, daemon=True).start()
        began, result = time.monotonic(), train(loop, step)
        ledger = loop.checkpointer.ledger
        facts = {"seconds": time.monotonic() - began, "stall": max(stalls), "slotWait": sum(waits)}
        turns.say("stepped", attempt=ledger.attempt, step=step, **facts)
        waits.clear()
        return result

    # Training calls the first. A snapshot calls the others, and the optimizer may be waiting for that.
    for name in ("prepare", "reserve", "get"):
        setattr(MappedSlots, name, timed(getattr(MappedSlots, name)))
    Loop._train = told
