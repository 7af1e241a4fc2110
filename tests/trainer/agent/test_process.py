"""What counts as progress while a worker is in a long library call."""

import subprocess
import sys
from types import SimpleNamespace

import psutil

from steadytune_trainer.agent.process import WorkerProcess
from steadytune_trainer.runtime.wire import Heartbeat
from tests.runs import wait_for

SPIN_THEN_LOAD = """
import select, sys
print(flush=True)
while not select.select([sys.stdin], [], [], 0)[0]:
    pass
weights = b"w" * 2**24
print(flush=True)
while True:
    pass
"""


def test_a_rank_that_spins_while_loading_makes_no_progress_and_one_that_reads_weights_does():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", SPIN_THEN_LOAD], **pipes) as child:
        try:
            worker = WorkerProcess(SimpleNamespace(pid=child.pid, returncode=None), (None, None), None, None)
            worker.heartbeat, process = Heartbeat(phase="loading"), psutil.Process(child.pid)
            child.stdout.readline()
            worker.look_for_progress()
            before, used = worker.advanced_at, sum(process.cpu_times()[:2])

            wait_for(lambda: sum(process.cpu_times()[:2]) > used + 0.3, "the rank to spin")
            worker.look_for_progress()
            assert worker.advanced_at == before

            child.stdin.close()
            child.stdout.readline()
            worker.look_for_progress()
            assert worker.advanced_at > before
        finally:
            child.kill()
