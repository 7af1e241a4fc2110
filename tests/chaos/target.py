"""The faults that a job can be dealt wherever it runs, and what each must lead to."""

import time
from contextlib import contextmanager
from dataclasses import dataclass

from tests import tiny
from tests.chaos.campaign import compare

# Run beside an agent, with its pid and a pattern such as own-1. It flips a bit in each slot that matches.
FLIP = """
import contextlib, fnmatch, glob, os, sys
flipped = set()  # A slot that is being written is open twice.
for path in glob.glob(f"/proc/{sys.argv[1]}/fd/*"):
    if os.path.isfile(path) and fnmatch.fnmatch(os.path.realpath(path), f"/memfd:steadytune-{sys.argv[2]} *"):
        with contextlib.suppress(FileNotFoundError):
            facts = os.fstat(slot := os.open(path, os.O_RDWR))
            if facts.st_ino not in flipped:
                flipped.add(facts.st_ino)
                os.pwrite(slot, bytes([os.pread(slot, 1, facts.st_size - 6)[0] ^ 1]), facts.st_size - 6)
"""


@dataclass
class Expected:
    """What a fault must lead to."""

    failure: dict | None = None
    """Facts that the new failure events must hold."""
    failures: tuple = (1,)
    """How many of them there may be."""
    restarts: int = 1
    source: str | None = "memory"
    """Of the last restart."""
    most_lost: int | None = 1
    """Of the finished steps. From the volume, it is those since the last commit, unless this is 0."""
    least_step: int = 0
    """That it may resume from."""
    damaged_step: int | None = None
    damaged_in_memory: bool = False
    falls_back: bool = False
    """To a checkpoint before the last."""


class Target:
    """A running job. Each method whose name starts with `fault_` deals a fault and returns an `Expected`, or
    None if the job has too few nodes for that fault.
    """

    folder = faults = ranks = None
    phases = ("forward", "backward", "optimizing")
    """Of a step, in their order."""

    def until(self, condition, what):
        raise NotImplementedError

    @property
    def step(self):
        return max([0, *(line["step"] for line in self.folder.metrics()[-1:])])

    def compare(self, folders, exact):
        compare(folders, self, exact)

    def pods(self):
        """Their names, where a pod may move."""

    def mark(self):
        """Notes the moment of the fault."""
        self.struck_at = time.time()

    def hold(self, steps_ahead=1):
        gate = self.faults.add("gate", 0, self.step + steps_ahead, self.phases[0])
        self.until(lambda: gate.exists() and gate.read_text(), "the gate was reached")
        return gate

    def lost_node(self, **facts):
        return Expected({"kind": "NodeLost", **facts}, source=self._without_a_node, most_lost=2)

    def drained_node(self):
        return Expected(source=self._without_a_node, most_lost=0)

    @property
    def _without_a_node(self):
        return "peer" if self.ranks > 1 else "volume"

    def _struck(self, marker):
        self.until(marker.exists, f"fault {marker.name} struck")
        self.struck_at = marker.stat().st_mtime

    def _inject(self, rng, action, kind):
        # Past any earlier failure's step: the same error at the same step twice rightly ends a job.
        earlier = max([0, *filter(None, self.folder.details("failure", "step"))])
        rank, phase = rng.randrange(self.ranks), rng.choice(self.phases)
        marker = self.faults.add(action, rank, max(earlier, self.step) + 1, phase)
        step = int(self.until(lambda: marker.exists() and marker.read_text(), f"{action} struck"))
        self.struck_at = marker.stat().st_mtime
        return Expected({"kind": kind, "rank": rank, "phase": phase, "step": step})

    def fault_exception(self, rng):
        return self._inject(rng, rng.choice(["raise", "cuda-error"]), "Crash")

    def fault_segfault(self, rng):
        return self._inject(rng, "segfault", "Crash")

    def fault_out_of_memory(self, rng):
        return self._inject(rng, "gpu-memory", "OutOfMemory")

    def fault_hung_rank(self, rng):
        return self._inject(rng, "hang", "Hang")

    def fault_frozen_rank(self, rng):
        rank = rng.randrange(self.ranks)
        self.signal_worker(rank, "STOP")
        return Expected({"kind": "Hang", "rank": rank})

    def fault_killed_worker(self, rng):
        rank = rng.randrange(self.ranks)
        self.signal_worker(rank, "KILL")
        return Expected({"kind": "Crash", "rank": rank})

    def fault_killed_during_the_copy(self, rng):
        rank = rng.randrange(self.ranks)
        marker = self.faults.add("kill-in-copy", rank, self.step + 1, self.phases[-1])
        self._struck(marker.with_suffix(".copying"))
        return Expected({"kind": "Crash", "rank": rank})

    def fault_killed_during_the_restore(self, rng):
        marker = self.faults.add("kill-in-restore", rng.randrange(self.ranks), phase="loading")
        self.fault_killed_worker(rng)
        self._struck(marker)
        return Expected({"kind": "Crash"}, failures=(2,))

    def _kill_agent_in(self, rng, phase):
        rank = rng.randrange(self.ranks)
        self._struck(self.faults.add("kill", rank, phase=phase))
        return self.lost_node(rank=rank)

    def fault_node_killed_during_the_send(self, rng):
        return self._kill_agent_in(rng, "send") if self.ranks > 1 else None

    def fault_node_killed_during_the_write(self, rng):
        return self._kill_agent_in(rng, "write")

    def fault_worker_killed_during_the_write(self, rng):
        self._struck(gate := self.faults.add("gate", rng.randrange(self.ranks), phase="write"))
        expected, starts = self.fault_killed_worker(rng), len(self.folder.events("start"))
        self.until(lambda: len(self.folder.events("start")) > starts, "the restart")
        gate.unlink()
        return expected

    def fault_killed_node(self, rng):
        return self.kill_node(rng.randrange(self.ranks))

    def fault_killed_leaders_node(self, rng):
        return self.kill_node(0)

    def fault_killed_node_and_its_holder(self, rng):
        if self.ranks == 1:
            return None
        rank = rng.randrange(self.ranks)
        self.kill_node(rank, (rank + 1) % self.ranks)
        return Expected({"kind": "NodeLost"}, source="volume", failures=(1, 2))

    def fault_second_node_before_the_new_replica(self, rng):
        """The first one's replacement goes too, or the only node that has its shard."""
        if self.ranks == 1:
            return None
        first, starts = rng.randrange(self.ranks), len(self.folder.events("start"))
        held = self.hold()
        self.rest()
        self.kill_node(first)
        gates = [self.faults.add("gate", each, phase="send") for each in range(self.ranks)]
        held.unlink()
        self.until(lambda: len(self.folder.events("start")) > starts, "the first restart")
        self.mend()
        self._struck(gates[first])
        second = (first + rng.randrange(2)) % self.ranks
        spared = self.kill_node(second).source == "peer" and second == first
        for gate in gates:
            gate.with_suffix(".json").unlink(missing_ok=True)
            gate.unlink(missing_ok=True)
        # A checkpoint may have overtaken the snapshot that the peer still has.
        source, origin = None if spared else "volume", self.folder.details("start", "step")[starts]
        return Expected(
            {"kind": "NodeLost"},
            source=source,
            failures=(2, 3),
            restarts=2,
            most_lost=None,
            least_step=origin * spared,
        )

    def fault_flipped_byte_in_memory(self, rng):
        gate, rank = self.hold(steps_ahead=4), rng.randrange(self.ranks)
        self.rest()
        committed = self.folder.details("commit", "step")[-1]
        agent = self.folder.details("start", "agents")[-1][rank]["pid"]
        self.run_python(rank, FLIP, str(agent), f"own-{rank}")
        expected = self.fault_killed_worker(rng)
        gate.unlink()
        expected.source, expected.damaged_in_memory = self._without_a_node, True
        if expected.source == "volume":  # Or the older snapshot that was on its way there.
            expected.source, expected.most_lost, expected.least_step = None, None, committed
        return expected

    def fault_all_snapshots_damaged(self, rng):
        gate = self.hold(steps_ahead=4)
        self.rest()
        for rank, agent in enumerate(self.folder.details("start", "agents")[-1]):
            self.run_python(rank, FLIP, str(agent["pid"]), "[or]*")
        expected = self.fault_killed_worker(rng)
        gate.unlink()
        expected.source, expected.damaged_in_memory = "volume", True
        return expected

    @contextmanager
    def failing_volume(self, rng):
        """It takes no shard. Steps go on until some are only in memory."""
        faults = [self.faults.add("full", rank, phase="write", always=True) for rank in range(self.ranks)]
        self.until(lambda: any(each.exists() for each in faults), "a save failed")
        yield
        for each in faults:
            each.with_suffix(".json").unlink()

    def await_failed_saves(self, count):
        """By any attempt's leader."""
        before = len(self.folder.events("saveFailed"))
        self.until(
            lambda: len(self.folder.events("saveFailed")) >= before + count, "the save was tried again"
        )

    def fault_room_for_one_slot(self, rng):
        """The attempt after a first kill has only that, and a second kill ends it."""
        room = self.faults.add("room", 0, phase="loading", states=1.5)
        attempt = self.folder.details("start", "attempt")[-1]
        self.fault_killed_worker(rng)
        self.until(lambda: self.folder.details("start", "attempt")[-1] > attempt, "the first restart")
        resumed = self.step
        self.until(
            lambda: self.folder.details("commit", "step")[-1] > resumed + 2, "a save from the one slot"
        )
        assert room.exists()
        assert "no room for these" in self.said()
        self.fault_killed_worker(rng)
        return Expected({"kind": "Crash"}, source="volume", failures=(2,), restarts=2)

    def fault_damaged_checkpoint(self, rng):
        """In a pause, as memory would otherwise hide it."""
        self.until(lambda: len(self.folder.checkpoints()) > 1, "a second checkpoint")
        with self.paused():
            newest = max(self.folder.checkpoints(), key=lambda path: path.name.split("-")[::-1])
            victim = rng.choice(sorted(newest.iterdir()))
            match rng.randrange(3):
                case 0:
                    tiny.flip_bit(victim, -6)
                case 1:
                    victim.write_bytes(victim.read_bytes()[:-9])
                case 2:
                    victim.unlink()
        # Without its manifest, it never was a checkpoint.
        damaged = int(newest.name.split("-")[1]) if (newest / "manifest.json").exists() else None
        return Expected(source="volume", damaged_step=damaged, falls_back=True)
