"""Runs a benchmark's `install()` in each worker of a real `steadytune run`, once its imports are done."""

import importlib
import os
import sys

if "steadytune_trainer.worker" in sys.orig_argv:
    from steadytune_trainer.worker.connection import Connection

    def wait_for_assignment(connection, wait=Connection.wait_for_assignment):
        importlib.import_module(os.environ["STEADYTUNE_BENCH_HOOK"]).install()
        return wait(connection)

    Connection.wait_for_assignment = wait_for_assignment
