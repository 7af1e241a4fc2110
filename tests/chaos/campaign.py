"""Deals faults to a job one after another, and checks what it says and loses each time."""

import time
from dataclasses import dataclass

from tests import tiny

# The schedule is constant, so a run's length can be chosen once its faults are dealt.
ENDLESS = {
    "training": {"epochs": None, "maxSteps": 10**6, "schedule": "constant", "microBatchTokens": 64},
    "checkpoint": {"everySteps": 2, "keepEverySteps": 20},
    "recovery": {"hangTimeout": "5s", "nodeLostTimeout": "5s", "maxRestarts": 8},
}
RECIPES = {
    "lora": {"lora": {"rank": 3, "dropout": 0.1}},
    "full": {"lora": None},
    "resized": {"lora": None, "model": {"name": "model-without-dropout"}, "training": {"learningRate": 3e-4}},
}
PHASES = ("forward", "backward", "optimizing")


def build_inputs(folder):
    tiny.build_model(folder / "model", attention_dropout=0.1)
    tiny.build_model(folder / "model-without-dropout")
    tiny.write_data(folder / "rows.jsonl")
    return folder


@dataclass
class Expected:
    """What a fault must lead to."""

    failure: dict | None = None
    """Facts that the one new failure event must hold."""
    warned: bool = False
    restarts: bool = True
    damaged_step: int | None = None


@dataclass
class Result:
    name: str
    rested: bool
    seconds: float | None


class Target:
    """A running job. Each method whose name starts with `fault_` deals a fault and returns an `Expected`."""

    folder = faults = ranks = None

    def until(self, condition, what):
        raise NotImplementedError

    @property
    def step(self):
        return max([0, *(line["step"] for line in self.folder.metrics()[-1:])])

    def mark(self):
        """Notes the moment of the fault."""
        self.struck_at = time.time()

    def hold(self, steps_ahead=1):
        gate = self.faults.add("gate", 0, step=self.step + steps_ahead)
        self.until(lambda: gate.exists() and gate.read_text(), "the gate was reached")
        return gate

    def _inject(self, rng, action, kind):
        # Past any earlier failure's step: the same error at the same step twice rightly ends a job.
        earlier = max([0, *filter(None, self.folder.details("failure", "step"))])
        rank, phase = rng.randrange(self.ranks), rng.choice(PHASES)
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

    def fault_damaged_checkpoint(self, rng):
        gate = self.hold(steps_ahead=6)
        step = (int(gate.read_text()) - 1) // 2 * 2
        self.until(lambda: self.folder.details("commit", "step")[-1:] == [step], "the last save")
        newest = max(self.folder.checkpoints(), key=lambda path: path.name.split("-")[::-1])
        victim = rng.choice(sorted(newest.iterdir()))
        match rng.randrange(3):
            case 0:
                tiny.flip_bit(victim, -6)
            case 1:
                victim.write_bytes(victim.read_bytes()[:-9])
            case 2:
                victim.unlink()
        expected = self.fault_killed_worker(rng)
        expected.damaged_step = step
        return expected


def disturb(target, rng, count, resizes):
    names = [name for name in dir(target) if name.startswith("fault_") and name != "fault_resize"]
    deck, results = [], []
    target.start()
    target.until(lambda: target.step >= 3, "the first steps")
    while len(results) < count:
        deck = deck or rng.sample(names + ["fault_resize"] * 4 * resizes, len(names) + 4 * resizes)
        results.append(_deal(target, rng, deck.pop()))
        seconds = "no restart" if results[-1].seconds is None else f"{results[-1].seconds:.1f} s"
        print(f"step {target.step:4}: {results[-1].name} ({seconds})", flush=True)
    target.finish_at(lambda step: step + 20 - step % 20)
    return results


def _deal(target, rng, name):
    folder = target.folder
    if rested := rng.random() < 0.75:
        gate = target.hold()
        target.rest()
        gate.unlink()
    time.sleep(rng.uniform(0, 0.3))
    before = {type_: len(folder.events(type_)) for type_ in ("start", "failure", "stop", "damaged")}

    def new(type_):
        return folder.events(type_)[before[type_] :]

    target.mark()
    expected = getattr(target, name)(rng)
    seconds = None
    if expected.restarts:
        start = target.until(lambda: new("start"), f"the restart after {name}")[0]
        step = start["details"]["step"]
        line = target.until(lambda: folder.metrics()[step : step + 1], "the next step")[0]
        seconds = line["time"] - target.struck_at
    target.mend()

    assert len(new("start")) == expected.restarts, (name, new("start"))
    assert len(new("failure")) == bool(expected.failure), (name, new("failure"))
    if expected.failure:
        assert new("failure")[0]["details"].items() >= expected.failure.items(), (expected, new("failure"))
    assert [each["details"]["step"] for each in new("damaged")] == list(filter(None, [expected.damaged_step]))
    if expected.warned:
        previous = folder.details("start", "attempt")[-2]
        taken = (folder.path / f"attempts/{previous:04}/metrics.jsonl").read_text().count("\n")
        assert step == folder.details("start", "step")[-2] + taken, f"{name} lost a step"
    return Result(name.removeprefix("fault_").replace("_", " "), rested, seconds)


def _shards(folder, step):
    (checkpoint,) = folder.path.glob(f"checkpoints/step-{step:08}-*")
    return {path.name: path.read_bytes() for path in checkpoint.glob("*.safetensors")}


def compare(folders, target, exact):
    """Runs `target` undisturbed, as far as the longest of the disturbed runs."""
    target.run_whole(max(len(folder.metrics()) for folder in folders))
    for folder in folders:
        ours, last = folder.curve(), len(folder.metrics())
        theirs = target.folder.curve()[:last]
        if exact:
            assert ours == theirs, folder.path
            assert _shards(folder, last) == _shards(target.folder, last), folder.path
            print(f"{last} steps: the losses, weights and moments are bit-identical.", flush=True)
        else:
            assert [(a["step"], a["tokens"]) for a in ours] == [(b["step"], b["tokens"]) for b in theirs]
            gap = max(abs(a["loss"] - b["loss"]) for a, b in zip(ours, theirs, strict=True))
            assert gap < 1e-4, (gap, folder.path)
            print(f"{last} steps with resizes: the same tokens, and losses within {gap:.1e}.", flush=True)
