"""The loss curve with `training.fp8` beside that in bf16, on real text.

A second run in bf16 has the rows in another order. It shows how far chance alone moves the held-out loss.
"""

from contextlib import ExitStack
from statistics import mean

from benchmarks import contenders, figures
from benchmarks.turns import FOR_EVER
from benchmarks.work import job
from tests.runs import Folder, merged

STEPS, EVALUATIONS, BATCH = 160, 4, 32
TOLERANCE = 0.02
BF16, FP8 = "bf16", "FP8"
RUNS = {BF16: {}, FP8: {"fp8": True}, "bf16, in another order": {"seed": 1}}


def measure(work):
    if not work.data:
        raise SystemExit("This measure needs --data with real text, such as GSM8K's test.jsonl.")
    model = str(work.given or work.random_llama(work.llama or "100m", work.data))
    training = {"maxSteps": STEPS, "compile": True, "precision": "bf16", "warmupRatio": 0.1}
    changes = {
        "data": {"shuffle": True, "split": "train[:90%]", "eval": str(work.data), "evalSplit": "train[90%:]"},
        "training": training | {"learningRate": 2e-5 if work.given else 3e-4},
        "evaluation": {"everySteps": STEPS // EVALUATIONS},
        "checkpoint": {"enabled": False},
        "export": {"enabled": False},
    }
    spec = merged(job(model, str(work.data), BATCH, 1, lora=False), changes)
    with ExitStack() as stack:
        runs = {
            name: stack.enter_context(contenders.ours(work.home / name, merged(spec, {"training": own})))
            for name, own in RUNS.items()
        }
        for each in runs.values():
            each.turns.allow(FOR_EVER)
        for each in runs.values():
            each.finish()
    return {name: _curves(Folder(each.home / "run")) for name, each in runs.items()}


def _curves(run):
    lines = run.metrics()
    return {
        "losses": [each["loss"] for each in lines],
        "heldOut": [each["evalLoss"] for each in lines if "evalLoss" in each],
    }


def report(results, on_gpu):
    rows = [[name, *(f"{loss:.4f}" for loss in found["heldOut"])] for name, found in results.items()]
    pairs = zip(results[FP8]["losses"], results[BF16]["losses"], strict=True)
    gaps = [abs(ours / exact - 1) for ours, exact in pairs]
    last = results[FP8]["heldOut"][-1] / results[BF16]["heldOut"][-1] - 1
    detail = (
        f"steps differ by {mean(gaps):.2%} on average and {max(gaps):.2%} at most, the end by {last:+.2%}"
    )
    steps = [f"Step {STEPS * (number + 1) // EVALUATIONS}" for number in range(EVALUATIONS)]
    return figures.table(["Held-out loss", *steps], rows), [
        *(figures.figure(f"Held-out loss, {name}", ", ".join(losses)) for name, *losses in rows),
        figures.check("FP8 follows bf16", max(gaps) > 0 and abs(last) < TOLERANCE, detail),
    ]
