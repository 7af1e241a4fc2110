"""Whether DPO with LoRA ranks held-out pairs better than before. The pairs are those of `preference`."""

from benchmarks.harness import contenders, figures
from benchmarks.harness.turns import FOR_EVER
from benchmarks.harness.work import job
from benchmarks.speed.preference import BATCH, write_pairs
from tests.runs import Folder, merged

STEPS, HELD_OUT = 24, 60
LONGEST_CHARACTERS = 360


def measure(work):
    data, trained = write_pairs(work, BATCH * STEPS + HELD_OUT, LONGEST_CHARACTERS), BATCH * STEPS
    changes = {
        "preference": {},
        "data": {"split": f"train[:{trained}]", "eval": data, "evalSplit": f"train[{trained}:]"},
        "training": {"maxSteps": STEPS, "learningRate": 1e-4},
        "evaluation": {"everySteps": STEPS // 2},
    }
    with contenders.ours(work.home / "ours", merged(job(work.model, data, BATCH, 1, True), changes)) as ours:
        ours.turns.allow(FOR_EVER)
        ours.finish()
    run = Folder(ours.home / "run")
    return {
        "evaluations": [each for each in run.metrics() if "evalLoss" in each],
        "pairs": run.details("data", "examples"),
    }


def report(results, on_gpu):
    (trained, held_out), lines = results["pairs"], results["evaluations"]
    rows = [[each["step"], f"{each['evalRewardAccuracy']:.1%}", f"{each['evalLoss']:.3f}"] for each in lines]
    accuracy = lines[-1]["evalRewardAccuracy"]
    # Two standard errors of a coin.
    check = figures.check(
        "Better than chance", accuracy > 0.5 + held_out**-0.5, f"{trained} pairs, {held_out} held out"
    )
    return figures.table(["Step", "Held-out accuracy", "Held-out loss"], rows), [check]
