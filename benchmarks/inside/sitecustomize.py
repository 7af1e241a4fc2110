"""Runs a benchmark's `install()` in each worker of a real `steadytune run`, once its imports are done."""

import importlib
import json
import os
import sys

if "steadytune_trainer.worker" in sys.orig_argv and "STEADYTUNE_BENCH_HOOK" in os.environ:
    from steadytune_trainer.worker.connection import Connection

    def wait_for_assignment(connection, wait=Connection.wait_for_assignment):
        Connection.wait_for_assignment = wait  # A forked successor has the hook already.
        importlib.import_module(os.environ["STEADYTUNE_BENCH_HOOK"]).install()
        return wait(connection)

    Connection.wait_for_assignment = wait_for_assignment
elif "steadytune_trainer.agent" in sys.orig_argv:  # It writes the shards, each on a thread.
    settings = json.loads(os.environ.get("STEADYTUNE_BENCH_SETTINGS", "{}"))
    if "bytesPerSecond" in settings:
        from benchmarks.harness import disk

        disk.throttle(settings["bytesPerSecond"] / settings["ranks"])
