"""Whatever happens on the way, the result is that of a plain, undisturbed loop."""

import random
import shutil
import signal
import time

import pytest

from tests import tiny
from tests.forked import Forked


@pytest.mark.parametrize("recipe", ["full", "lora"])
def test_killed_at_random_moments_ends_bit_identical(new_run, undisturbed, recipe):
    rng = random.Random(recipe)
    run = new_run(recipe, checkpoint={"everySteps": 1, "keepLast": 1})
    # Step 3's save has just begun when step 4 does. The gates keep the run from ending before a kill lands.
    run.faults.add("kill", rank=0, step=4)
    cue, fence = run.faults.add("gate", 0, step=8), run.faults.add("gate", 0, step=12, untilStop=False)
    last_cue = run.faults.add("gate", 1, step=14)
    run.start()

    run.reach(cue)
    victim = run.worker(rng.randrange(2))
    cue.unlink()
    time.sleep(rng.uniform(0, 0.3))
    victim.kill()
    run.until(lambda: len(run.events("failure")) == 2, "the second failure")
    fence.with_suffix(".json").unlink(missing_ok=True)

    run.reach(last_cue)
    run.kill()
    run.start().finish()

    run.assert_same_result(undisturbed(recipe))
    resumed_from = run.details("start", "step")
    assert len(resumed_from) == 4
    assert resumed_from[1] >= 2 and resumed_from[2] >= 6 and resumed_from[3] >= 12  # noqa: PT018
    assert [line["step"] for line in run.metrics()] == list(range(1, 19))
    assert len(list(run.path.glob("checkpoints/*"))) == 1


def test_a_moved_run_resumes_on_other_ranks_with_the_same_steps(new_run, tmp_path):
    # Rank 2 of 3 holds nothing of a rank-2 adapter, so some slices are empty.
    changes = {
        "model": {"name": str(tiny.build_model(tmp_path / "model"))},
        "lora": {"rank": 2, "dropout": 0.0},
    }
    run = new_run(nodes=3, **changes)
    whole = Forked(tmp_path / "whole", run.spec).run(nodes=1)
    gate = run.faults.add("gate", 0, step=8)
    run.start().reach(gate)
    run.process.send_signal(signal.SIGTERM)
    run.finish(143)
    run.path = shutil.move(run.path, tmp_path / "moved")
    run.start(nodes=2, training={"microBatchTokens": 1000, "activationCheckpointing": True}).finish()

    assert run.details("start", "step") == [0, 8]
    assert [line["tokens"] for line in run.metrics()] == [line["tokens"] for line in whole.metrics()]
    assert [line["loss"] for line in run.metrics()] == pytest.approx(
        [e["loss"] for e in whole.metrics()], abs=1e-4
    )
