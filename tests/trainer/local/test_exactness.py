"""Whatever happens on the way, the result is that of an undisturbed run."""

import random
import time

import pytest

# CI runs this case on the oldest torch and transformers, through the kit.
FULL = pytest.param(
    "full", marks=pytest.mark.skipif("not config.getoption('both_recipes')", reason="on request")
)


@pytest.mark.parametrize("recipe", [FULL, "lora"])
@pytest.mark.long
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
