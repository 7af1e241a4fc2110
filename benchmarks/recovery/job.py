"""A real job through a kill: SmolLM2 with LoRA, with default settings but for frequent saves.

Two shorter runs have `deterministic` set. One of them is killed too, and must end with the other's bits.
"""

import itertools
import time
from contextlib import ExitStack
from dataclasses import dataclass

import torch

from benchmarks.harness import contenders, figures
from benchmarks.harness.turns import FOR_EVER
from benchmarks.harness.work import SMOL
from benchmarks.saving import saves
from steadytune.errors import BadInput
from steadytune.spec.jobfile import parse_spec
from steadytune_trainer.data.batches import Batches
from steadytune_trainer.data.tokens.arrow_file import Tokens
from steadytune_trainer.hub.errors import Unavailable
from tests.runs import Folder, merged

MADE_UP_ROWS, TOKENS = 1319, 160
SCORED_EXAMPLES = 8


@dataclass
class Schedule:
    steps: int
    save_every: int
    kill_after: int

    def spec(self):
        return {"training": {"maxSteps": self.steps}, "checkpoint": {"everySteps": self.save_every}}


# The default run's, and the deterministic ones'. 42 steps are an epoch of GSM8K's test set.
ON_GPU = Schedule(42, 6, 35), Schedule(10, 4, 6)
ON_CPU = Schedule(16, 3, 14), Schedule(6, 3, 4)
CPU_BATCH = 2


def measure(work):
    (model, origin), (long, short) = _model(work), ON_GPU if work.on_gpu else ON_CPU
    data = str(work.data or work.made_up_rows(model, MADE_UP_ROWS, TOKENS, spread=0.35))
    base = {"model": {"name": model}, "lora": {}, "data": {"train": data}}
    base["training"] = {} if work.on_gpu else {"batchSize": CPU_BATCH}
    spec, exact = merged(base, long.spec()), merged(base, short.spec())
    exact["training"]["deterministic"] = True
    results = {
        "model": origin,
        "data": work.data.name if work.data else "made-up rows",
        "steps": long.steps,
        "batch": parse_spec(spec).training.batch_size,
    }
    work.publish(results)
    with ExitStack() as stack:
        tuned = stack.enter_context(contenders.ours(work.home / "default", spec))
        # These two import meanwhile, and then stand still until the first has been measured.
        whole, killed = pair = [
            stack.enter_context(contenders.ours(work.home / name, exact, OMP_WAIT_POLICY="PASSIVE"))
            for name in ("undisturbed", "killed")
        ]
        for each in (tuned, killed):
            each.turns.allow(1)
        whole.all_ranks("waiting", 1)
        for each in (tuned, killed):  # A standby worker that could not be forked imports after this step.
            each.all_ranks("done", 1)
            each.settle()
        results["recoverySeconds"] = _train_through_a_kill(tuned, long)
        whole.turns.allow(FOR_EVER)
        _train_through_a_kill(killed, short)
        tuned.finish()
        work.publish(results := results | _figures(tuned, spec, long))
        work.publish(results := results | _losses(_folder(tuned), model, work.on_gpu))
        for each in pair:
            each.finish()
    one, other = map(_folder, pair)
    return results | {
        "deterministicStarts": other.details("start", "step"),
        "differingSteps": [a["step"] for a, b in zip(one.curve(), other.curve(), strict=True) if a != b],
        "sameExport": one.export() == other.export(),
    }


def _model(work):
    """Its folder, and what to call it."""
    try:
        return work.model, f"a random Llama ({work.llama})" if work.llama else str(work.given or SMOL)
    except (BadInput, Unavailable) as error:
        figures.progress(f"job: {error}")
        return work.random_llama("smol", work.data), "random weights in the shape of SmolLM2-135M"


def _folder(contender):
    return Folder(contender.home / "run")


def _train_through_a_kill(contender, schedule):
    """Returns the seconds from the kill until a step is done again, and lets the run go on to its end."""
    last = schedule.kill_after
    contender.turns.allow(last)
    (worker,) = contender.all_ranks("waiting", last + 1)
    contender.until(lambda: last - last % schedule.save_every in _folder(contender).details("commit", "step"))
    figures.progress(f"job: {contender.home.name}: killing the worker after step {last}")
    began = time.time()
    contender.kill(worker["pid"])
    contender.turns.allow(FOR_EVER)
    return contender.until(lambda: contender.turns.heard("done", began))[0]["time"] - began


def _figures(contender, spec, schedule):
    run = _folder(contender)
    tokens = Tokens(next(run.path.glob("tokens/train*.arrow")))
    batches = Batches(len(tokens), parse_spec(spec))
    # Up to the kill, and without the first two: one allocates, and the other has waited for its turn.
    done = contender.turns.heard("done")[1 : schedule.kill_after]
    steps = [
        (before["time"], line["time"], float(tokens.lengths[batches.examples(line["step"])].sum()))
        for before, line in itertools.pairwise(done)
    ]
    commits = [
        (run_line["time"], timings)
        for step, timings in run.details("commit", "step", "timings")
        for run_line in done
        if run_line["step"] == step
    ]
    rates, lost = cost_of_saves(steps, [(at, at + timings["commitSeconds"]) for at, timings in commits])
    return {
        "starts": run.details("start", "step"),
        "start": run.events("start")[0],
        "logged": [line["step"] for line in run.metrics()],
        "losses": [line["loss"] for line in run.metrics()],
        "tokensPerSecond": rates,
        "lostSeconds": lost,
        "blockedSeconds": [timings["blockedSeconds"] for _, timings in commits],
        "durableSeconds": [timings["commitSeconds"] for _, timings in commits],
    }


def cost_of_saves(steps, spans):
    """The tokens per second of the steps that no save overlaps, and the seconds that each save added.

    A step is its start, its end and its tokens. A save spans from its start to its commit, and cannot have
    cost more than that. It is charged with all of that if the disk is so slow that no step is without one.
    """
    beside = [[step for step in steps if step[0] < end and step[1] > start] for start, end in spans]
    plain = [step for step in steps if not any(step in each for each in beside)]
    rates = [tokens / (end - start) for start, end, tokens in plain or steps]
    usual = figures.median(rates) if plain else float("inf")
    added = (sum(end - start - tokens / usual for start, end, tokens in each) for each in beside)
    return rates, [min(seconds, end - start) for seconds, (start, end) in zip(added, spans, strict=True)]


@torch.no_grad()
def _losses(run, base, on_gpu):
    """Of the first training examples, by stock PEFT: without the exported adapter, and with it."""
    from tests import plain

    run.spec, device = {"model": {"name": base}}, "cuda" if on_gpu else "cpu"
    model = plain.load_export(run, quietly=False).eval().to(device)
    examples = plain.examples(run)[:SCORED_EXAMPLES]

    def loss():
        total = 0
        for example in examples:
            tokens, trained = (
                torch.tensor([row], device=device) for row in (example.tokens, example.trained)
            )
            total += model(input_ids=tokens, labels=tokens.where(trained, -100)).loss.item()
        return total / len(examples)

    with model.disable_adapter():
        before = loss()
    return {"lossBefore": before, "lossAfter": loss()}


def _resumed(starts):
    return len(starts) == 2 and starts[1] > 0


def report(results, on_gpu):
    text = (
        f"{results['model']} and {results['data']}, {results['steps']} steps of {results['batch']} examples"
    )
    found = [figures.figure("LoRA on", text)]
    if starts := results.get("starts"):
        found += [
            figures.figure("Start", results["start"]["message"]),
            figures.check(
                "Resumed after the kill, and logged each step once",
                _resumed(starts) and results["logged"] == list(range(1, results["steps"] + 1)),
                f"attempts began at steps {starts}",
            ),
            figures.figure("Kill to next step done", figures.show([results["recoverySeconds"]], " s")),
            figures.figure("Tokens per second", figures.show(results["tokensPerSecond"])),
            *saves.targets(*(figures.median(results[name]) for name in ("blockedSeconds", "lostSeconds"))),
            figures.figure("A save is durable after", figures.show(results["durableSeconds"], " s")),
        ]
    if "lossAfter" in results:
        before, after = results["lossBefore"], results["lossAfter"]
        found.append(
            figures.check(
                "The export loads, and the loss fell", after < before, f"{before:.4f} to {after:.4f}"
            )
        )
    if "sameExport" in results:
        starts, differing = results["deterministicStarts"], results["differingSteps"]
        detail = f"attempts began at steps {starts}" + (f"; step {differing[0]} differs" if differing else "")
        detail += "" if results["sameExport"] else "; the exports differ"
        same = _resumed(starts) and results["sameExport"] and not differing
        found.append(figures.check("Bit-identical with `deterministic`", same, detail))
    return "One worker is killed.", found
