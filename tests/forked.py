"""Runs attempts on real ranks, with the agents' tiers in this process and no other part of an agent.

The ranks are forked from a process that has done the imports, so a job takes a second where `steadytune run`
takes ten. On a GPU they are spawned, as CUDA survives no fork.
"""

import json
import multiprocessing
import os
import signal
import time
import traceback
from functools import partial
from multiprocessing.connection import wait

from steadytune.errors import BadInput
from steadytune.protocol import Launch
from steadytune.spec.jobfile import parse_spec
from steadytune.store import attempts, checkpoints, record
from steadytune.store.folder import RunFolder
from steadytune_trainer.agent.process import WORKER_VARIABLES
from steadytune_trainer.runtime.history import History
from steadytune_trainer.runtime.link import Link
from steadytune_trainer.runtime.wire import Assignment
from tests.injected.sitecustomize import hang_here, share_one_gpu
from tests.nodes import SECRET, Nodes
from tests.runs import PATIENCE_SECONDS, Folder, merged, wait_for

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.forked_imports"])
_BAD_INPUT = 2


def _log(path, event):
    with path.open("a") as file:
        file.write(json.dumps(event.plain()) + "\n")


class _Link(Link):
    """Does the agent's part: it logs events, and stops or kills its rank at a chosen phase and step."""

    def __init__(self, assignment, faults):
        self._events, self._faults = assignment.run_folder / "events.jsonl", faults
        super().__init__(self._log)

    def _log(self, update):
        if update.event:
            _log(self._events, update.event)

    def enter(self, phase, *arguments, **options):
        super().enter(phase, *arguments, **options)
        match self._faults.get((phase, self.heartbeat.step)):
            case "stop":
                self.stop.request()
            case "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            case "hang":
                hang_here()


def _work(assignment, faults, prepare, device):
    os.environ.update(WORKER_VARIABLES | os.environ, OMP_NUM_THREADS="1", NCCL_SOCKET_IFNAME="lo")
    import torch

    from steadytune_trainer.train.attempt import run_attempt

    if device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif torch.cuda.device_count() < assignment.ranks:
        share_one_gpu(assignment)
    torch.set_num_threads(1)
    try:
        if prepare:
            prepare()
        run_attempt(assignment, _Link(assignment, faults))
    except BaseException as error:
        text = str(error) if isinstance(error, BadInput) else traceback.format_exc()
        (assignment.claim.path / f"error-{time.time_ns()}").write_text(text)
        os._exit(_BAD_INPUT if isinstance(error, BadInput) else 1)

    if assignment.rank:  # Like a real worker, it keeps its connections until it is killed.
        signal.pause()
    os._exit(0)


class Forked(Folder):
    def __init__(self, path, spec, root=None, device="cpu"):
        super().__init__(path)
        self.spec, self._root, self._device = spec, root or self.path.parent, device
        self._context = _CONTEXT if device == "cpu" else multiprocessing.get_context("spawn")
        self.nodes = Nodes(lambda event, _: _log(self.path / "events.jsonl", event))

    def run(self, faults=None, prepare=None, in_place=False, kill_when=None, **changes):
        """One attempt. `faults` maps (phase, step) to "stop", "kill" or "hang" for the leader, and each rank
        first calls `prepare`. All are killed once `kill_when` holds. Raises the job's BadInput.

        Afterwards the nodes go, as a suspended job's do. With `in_place` they stay for the next attempt.
        """
        self.spec, faults = merged(self.spec, changes), faults or {}
        try:
            self._attempt(faults, prepare, kill_when)
            if "stop" in faults.values() and not in_place:
                self.nodes.flush()
        finally:
            if not in_place:
                self.nodes.close()
        return self

    def _attempt(self, faults, prepare, kill_when):
        spec, folder = parse_spec(self.spec), RunFolder(self.path)
        record.check_settings(folder, spec)
        claim = attempts.Claim(folder, checkpoints.last_attempt(folder) + 1)
        self.nodes.run(claim.number, spec, self.path)
        claim.take("job")
        launch = Launch(spec=spec, leader_address="127.0.0.1", store_port=self.nodes.address(0).port)
        shared = {"attempt": claim.number, "launch": launch}
        shared |= {"root": self._root, "run_folder": self.path}
        shared |= {"agent_pid": os.getpid(), "peer_secret": SECRET}
        shared["history"] = History.of(self._lines("events.jsonl"))
        ranks = []
        for rank in range(spec.ranks):
            place = {"rank": rank, "rank_on_host": rank, "ranks": spec.ranks, "ranks_on_host": spec.ranks}
            place["peer_port"] = self.nodes.address(rank // spec.workers_per_node).port
            arguments = Assignment(**shared, **place), {} if rank else faults, prepare, self._device
            ranks.append(self._context.Process(target=_work, args=arguments, daemon=True))
            ranks[-1].start()
        ended = partial(wait, [each.sentinel for each in ranks])
        try:
            if kill_when:
                wait_for(lambda: ended(0) or kill_when(), "the moment to kill")
            over = ended(0 if kill_when else PATIENCE_SECONDS)
        finally:
            for each in ranks:
                each.kill()
                each.join()
        self.nodes.end_attempt()
        assert over or kill_when, "the attempt hangs"
        errors = [path.read_text() for path in sorted(claim.path.glob("error-*"))]
        if any(each.exitcode == _BAD_INPUT for each in ranks):
            raise BadInput(*errors[0].split("\n"))
        if kill_when:
            assert not over, errors or "it ended before the kill"
        elif "kill" in faults.values():
            assert ranks[0].exitcode == -signal.SIGKILL, errors or "the kill never struck"
        else:
            assert ranks[0].exitcode == 0, errors[0] if errors else [each.exitcode for each in ranks]

    def steps_saved(self):
        return [int(path.name.split("-")[1]) for path in self.checkpoints()]
