"""The local faults for a user's script. Each rank must end with what torchrun gives it."""

import itertools
import json
from contextlib import contextmanager
from functools import reduce

from tests import faultfs
from tests.chaos.campaign import ENDLESS, build_inputs
from tests.chaos.local import FuseTarget
from tests.chaos.target import Expected
from tests.runs import merged
from tests.trainer.scripts.driving import ScriptRun, under_torchrun

SCRIPTS = {"trainer": {"program": "trainers.py"}, "loop": {"program": "loop.py"}}
_FOR_EVER = 10**6


class ScriptTarget(FuseTarget):
    phases = ("stepping",)
    helpers = 1  # The script's store.

    def __init__(self, place, mount, model, program, **spec):
        self._program, self._model = program, model
        run = ScriptRun.of_program(place, program, *self._arguments(_FOR_EVER), mount=mount, **spec)
        super().__init__(run, mount)

    @staticmethod
    def factory(home):
        if not faultfs.available():
            raise SystemExit("The faults for scripts need FUSE. Install fuse3, and allow /dev/fuse.")
        model, numbers = build_inputs(home / "inputs") / "model", itertools.count()

        @contextmanager
        def open_target(*parts):
            place, spec = home / str(next(numbers)), reduce(merged, [ENDLESS, {"training": None}, *parts])
            spec["checkpoint"].setdefault("everySteps", None)
            with faultfs.mounted(place) as mount:
                target = ScriptTarget(place, mount, model, **spec)
                try:
                    yield target
                finally:
                    target.run.kill()

        return open_target

    def _arguments(self, steps):
        if self._program == "loop.py":
            return ["fsdp", steps]
        constant = {"max_steps": steps, "lr_scheduler_type": "constant", "save_strategy": "no"}
        return ["sft", self._model, "--arguments", json.dumps(constant)]

    def run_whole(self, steps):
        first, *rest = map(str, self._arguments(steps))
        arguments = [first, str(self.run.home / "out"), *rest]
        self.run.start(script={"args": arguments, "allowChanges": True}).finish()

    def keep(self):
        return self.run

    def compare(self, runs, exact):
        for run in runs:
            steps = len(run.metrics())
            expected = under_torchrun(run.home, self._program, *self._arguments(steps), ranks=self.ranks)
            assert run.results() == expected, run.home
            print(f"{steps} steps: the losses and weights are those of torchrun, bit for bit.", flush=True)

    def fault_terminated_worker(self, rng):
        """The signal is the script's own, and it has no handler."""
        self.signal_worker(rank := rng.randrange(self.ranks), "TERM")
        return Expected({"kind": "Crash", "rank": rank})

    def fault_room_for_one_slot(self, rng):
        """That fault changes the bundled trainer's plan, which a script does not have."""
