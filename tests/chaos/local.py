"""Faults for `steadytune run`. Its run folder is on a FUSE mount where one can be had."""

import itertools
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from functools import reduce

import psutil

from tests import faultfs
from tests.chaos.campaign import ENDLESS, build_inputs
from tests.chaos.target import Expected, Target
from tests.runs import Folder, Run, is_alive, merged, tiny_spec

AT_STAKE = "The stop waits for the volume"


def spec_of(inputs, parts):
    spec = reduce(merged, [ENDLESS, *parts], tiny_spec("model", inputs / "rows.jsonl"))
    return spec | {"model": {"name": str(inputs / spec["model"]["name"])}}


class LocalTarget(Target):
    helpers = 0
    """The processes of all agents that are no workers."""

    def __init__(self, run):
        self.folder = self.run = run
        self.faults, self.until, self.ranks = run.faults, run.until, run.spec["nodes"]

    @staticmethod
    def factory(home):
        inputs, numbers = build_inputs(home / "inputs"), itertools.count()

        @contextmanager
        def open_target(*parts):
            place, spec = home / str(next(numbers)), spec_of(inputs, parts)
            with ExitStack() as stack:
                if faultfs.available():
                    mount = stack.enter_context(faultfs.mounted(place))
                    target = FuseTarget(Run(place, spec, mount=mount), mount)
                else:
                    print("No FUSE here, so the volume will not fill up, fail or hang.")
                    target = LocalTarget(Run(place, spec))
                stack.callback(target.run.kill)
                yield target

        return open_target

    def start(self):
        self.run.start()

    def run_whole(self, steps):
        self.run.start(training={"maxSteps": steps}).finish()

    def finish_at(self, choose_step):
        self.run.process.terminate()
        self.run.finish(143)
        self.run_whole(choose_step(self.step))

    def keep(self):
        return Folder(self.run.path)

    def rest(self):
        """Until the replicas are sent, and the standby workers have done their imports."""

        def idle():
            workers = [
                w for agent in psutil.Process(self.run.process.pid).children() for w in agent.children()
            ]
            before = sum(worker.cpu_times().user for worker in workers)
            time.sleep(0.3)
            expected = 2 * self.ranks + self.run.spec.get("spareNodes", 0) + self.helpers
            return len(workers) == expected and sum(w.cpu_times().user for w in workers) - before < 0.05

        self.until(idle, "the standby workers were ready")

    def mend(self):
        pass

    def signal_worker(self, rank, name):
        worker = self.run.worker(rank)
        self.mark()
        worker.send_signal(signal.Signals[f"SIG{name}"])

    def said(self):
        return self.run.stderr

    def run_python(self, rank, *arguments):
        subprocess.run([sys.executable, "-c", *arguments], check=True)

    def kill_node(self, *ranks):
        for agent in [self.run.worker(rank).parent() for rank in ranks]:
            agent.kill()
        return self.lost_node(rank=ranks[0])

    @contextmanager
    def paused(self, **changes):
        self.run.process.send_signal(signal.SIGINT)
        self.run.finish(130)
        yield
        self.run.start(**changes)

    def fault_silent_node(self, rng):
        rank = rng.randrange(self.ranks)
        worker = self.run.worker(rank)
        for process in (worker.parent(), worker):
            process.suspend()
        return self.lost_node(rank=rank)

    def fault_drained_node(self, rng):
        self.run.worker(rng.randrange(self.ranks)).parent().terminate()
        return self.drained_node()

    def fault_drained_node_without_a_driver(self, rng):
        agent, driver = (
            self.run.worker(rng.randrange(self.ranks)).parent(),
            psutil.Process(self.run.process.pid),
        )
        driver.suspend()
        agent.terminate()
        self.until(lambda: agent.status() == psutil.STATUS_ZOMBIE, "the agent left")
        driver.resume()
        expected = self.drained_node()
        if self.ranks == 1:  # Nobody is left to tell that it had a warning.
            expected.failure, expected.failures = {"kind": "NodeLost"}, (0, 1)
        return expected

    def fault_terminated_worker(self, rng):
        self.signal_worker(rng.randrange(self.ranks), "TERM")
        return Expected(most_lost=0)

    def fault_ctrl_c(self, rng, **changes):
        with self.paused(**changes):
            return Expected(source="volume", most_lost=0)

    def fault_resize(self, rng):
        self.ranks = rng.choice([each for each in (1, 2, 3) if each != self.ranks])
        return self.fault_ctrl_c(rng, nodes=self.ranks)

    def _agents(self):
        return [self.run.worker(rank).parent() for rank in range(self.ranks)]

    def _await_the_warning(self, before):
        self.until(lambda: self.said().count(AT_STAKE) > before, "it said what is at stake")
        self.await_failed_saves(1)

    def fault_ctrl_c_on_a_failing_volume(self, rng):
        number = rng.choice([signal.SIGINT, signal.SIGTERM])
        with self.failing_volume(rng):
            before = self.said().count(AT_STAKE)
            self.run.process.send_signal(number)
            self._await_the_warning(before)
        self.run.finish(128 + number).start()
        return Expected(source="volume", most_lost=0)

    def fault_all_nodes_drained_on_a_failing_volume(self, rng):
        with self.failing_volume(rng):
            before = self.said().count(AT_STAKE)
            for agent in self._agents():
                agent.terminate()
            self._await_the_warning(before)
        return Expected(source="volume", most_lost=0)

    def fault_drained_node_on_a_failing_volume(self, rng):
        if self.ranks == 1:
            return None
        with self.failing_volume(rng):
            starts = len(self.folder.events("start"))
            expected = self.fault_drained_node(rng)
            self.until(lambda: len(self.folder.events("start")) > starts, "the restart")
        return expected

    def fault_paused_driver(self, rng):
        self.run.process.send_signal(signal.SIGSTOP)
        time.sleep(rng.uniform(5, 12))
        self.run.process.send_signal(signal.SIGCONT)
        self.hold(steps_ahead=20).unlink()
        return Expected(restarts=0)

    def fault_deletion_while_a_node_is_silent(self, rng):
        """As in a cluster, the nodes that answer are told to leave, and no driver looks after them."""
        if self.ranks == 1:
            return None
        gate, agents, rank = self.hold(steps_ahead=3), self._agents(), rng.randrange(self.ranks)
        self.rest()
        silent, step = [agents.pop(rank), self.run.worker(rank)], self.step
        for process in (psutil.Process(self.run.process.pid), *silent):
            process.suspend()
        gate.unlink()
        for agent in agents:
            agent.terminate()
        self.until(lambda: not any(map(is_alive, agents)), "the others left")
        for process in silent:
            process.kill()
        self.run.kill()
        self.run.start()
        return Expected(source="volume", least_step=step - 1)

    def fault_killed_command(self, rng):
        self.run.kill()
        self.run.start()
        return Expected(source="volume")


class FuseTarget(LocalTarget):
    def __init__(self, run, mount):
        super().__init__(run)
        self.mount = mount

    @contextmanager
    def failing_volume(self, rng):
        self.mount.set(write=[rng.choice(["*/shard-*", "*manifest*"]), rng.choice(["ENOSPC", "EIO"])])
        self.await_failed_saves(1)
        yield
        self.mount.set()

    def _break_writes(self, glob, error, words):
        def told():
            return self.run.stderr.count(words)

        before = told()
        self.mount.set(write=[glob, error])
        self.until(lambda: told() > before, f"'{words}' was reported")
        self.mount.set()
        step = self.step
        self.until(lambda: max([0, *self.folder.details("commit", "step")[-1:]]) > step, "saves worked again")
        return Expected(restarts=0)

    def fault_full_disk(self, rng):
        return self._break_writes("*", "ENOSPC", "No space left on device")

    def fault_io_error(self, rng):
        return self._break_writes(rng.choice(["*/shard-*", "*manifest*"]), "EIO", "Input/output error")

    def fault_stuck_write(self, rng):
        return self._break_writes(f"*/shard-{rng.randrange(self.ranks):05}-*", "stuck", "has not answered")
