"""Tokens per second beside TRL's SFTTrainer and Unsloth, on the same tokens in the same order.

A CPU's speed drifts, so there all trainers are alive at once and take each step in turn.
A last step repeats the first one's rows: all trainers must have started at the same loss, and lowered it.
Peak memory is the resident size of all of a trainer's processes, with our agent and standby workers.
"""

import math
import re
import time
from contextlib import ExitStack, contextmanager
from functools import partial

import torch

from benchmarks.harness import contenders, figures
from benchmarks.harness.work import EXAMPLES, job, share_examples
from benchmarks.speed.throughput_peers import DEFAULTS, UNSLOTH, trl_settings, unsloth_settings
from steadytune_trainer.model.kernels import onednn
from tests.runs import Folder, merged

BATCH = 8
GPU_BATCH, GPU_TOKENS = 32, 500
GPU_WARM_STEPS = 3
"""Not timed. A first step allocates, and on a GPU the next few still compile kernels for new lengths."""
OURS, STOCK = "steadytune", "steadytune, on torch's own matrix products"
COMPILED = "steadytune, compiled"
FIRST_LOSS_TOLERANCE = 0.02


def measure(work, search=False, method=None, unsloth=None, only=None):
    cases = [("LoRA", 1), ("Full", 1)] + [("LoRA", work.ranks)] * (work.ranks > 1)
    results, failures = {}, []
    for trained, ranks in [(method, 1)] if method else cases[:1] if search or work.brief else cases:
        race = Race(work, trained, ranks, failures)
        starters = race.ours(search, compiled=bool(method) or not (search or work.brief))
        starters |= race.peers(search, unsloth)
        starters = {
            name: each for name, each in starters.items() if name == OURS or re.search(only or "", name)
        }
        for case in race.run(starters, one_by_one=work.on_gpu or search):
            results[f"{trained}, {ranks} rank{'s' * (ranks > 1)}"] = case
            work.publish(results)
    if failures:
        raise contenders.GaveOut("\n".join(map(str, failures)))
    return results


class Race:
    """One epoch is timed. The step after it repeats the first, and shows what was learned."""

    def __init__(self, work, method, ranks, failures, batch=BATCH, rate=None):
        self._work, self._method, self._ranks, self._failures = work, method, ranks, failures
        self._home, self._model = work.home / f"{method}-{ranks}", work.model_or("1b")
        self._batch, self._warm = (GPU_BATCH * ranks, GPU_WARM_STEPS) if work.on_gpu else (batch, 1)
        self._rate = rate or (2e-5 if method == "Full" else 2e-4)
        self._results, self._lengths = {}, []

    def ours(self, search, compiled):
        """By name, what starts each trainer."""
        work, count = self._work, self._batch * (self._warm + self._work.rounds)
        tokens = GPU_TOKENS if work.on_gpu else 180
        spec = self._spec(str(work.data or work.made_up_rows(self._model, count, tokens, spread=0.35)), count)
        found = {OURS: self._our_starter("ours", spec)}
        if compiled:
            found[COMPILED] = self._our_starter("compiled", merged(spec, {"training": {"compile": True}}))
        if onednn.is_faster_on_onednn() and not (work.on_gpu or search or work.brief):
            found[STOCK] = self._our_starter("stock", spec, "stock_products")
        return found

    def peers(self, search, unsloth):
        work, batch = self._work, self._batch // self._ranks
        found = self.trl(trl_settings(batch, work.on_gpu, search, work.brief))
        if unsloth and self._method != "Full" and self._ranks == 1:
            for name, each in unsloth_settings(batch).items():
                found[name] = self._peer_starter(name, each, "unsloth_sft", unsloth)
        return found

    def trl(self, settings):
        return {name: self._peer_starter(name, each, "trl_sft") for name, each in settings.items()}

    def _spec(self, data, count):
        changes = {
            "model": {"quantization": {}} if self._method == "QLoRA" else {},
            "data": {"split": f"train[:{count}]"},
            "training": {"learningRate": self._rate},
            "checkpoint": {"enabled": False},
        }
        return merged(job(self._model, data, self._batch, self._ranks, self._method != "Full"), changes)

    def _our_starter(self, folder, spec, *hook):
        return partial(contenders.ours, self._home / folder, spec, *hook)

    def _peer_starter(self, name, options, script, python=None):
        settings = {
            "model": self._model,
            "examples": str(self._home / "ours" / EXAMPLES),
            "method": self._method,
            "options": options | {"learning_rate": self._rate},
        }
        return partial(contenders.peer, self._home / name, script, settings, self._ranks, python=python)

    def run(self, starters, one_by_one):
        """Yields the results so far. `one_by_one` is for trainers that would not fit the memory at once."""
        with ExitStack() as stack:
            alive = {name: stack.enter_context(start(held=True)) for name, start in starters.items()}
            for name in list(alive):
                with self._turn_of(name, alive) as trainer:
                    trainer.all_ranks("waiting", 0)
            for heat in [[name] for name in alive] if one_by_one else [list(alive)]:
                yield from self._run_heat({name: alive[name] for name in heat})

    def _run_heat(self, alive):
        timed = range(self._warm + 1, self._warm + self._work.rounds + 1)
        with ExitStack() as stack:
            for trainer in alive.values():
                stack.enter_context(trainer).turns.allow(0)
            self._lengths = self._lengths or share_examples(alive[OURS])[1]
            for name in list(alive):
                with self._turn_of(name, alive) as trainer:
                    trainer.turns.allow(self._warm)
                    trainer.all_ranks("done", self._warm)
            for trainer in alive.values():
                trainer.settle()
            for turn, step in enumerate(timed):
                for name in figures.in_rotation(alive, turn) if alive else []:
                    with self._turn_of(name, alive) as trainer:
                        self._time(name, trainer, step)
                yield self._results
            for name in list(alive):
                with self._turn_of(name, alive) as trainer:
                    self._results[name] |= _learning(trainer, timed.stop)
        yield self._results

    @contextmanager
    def _turn_of(self, name, alive):
        """A peer that gives out leaves the race. That is no failure if the setting does not fit the GPU."""
        try:
            yield alive[name]
        except contenders.GaveOut as failure:
            if name.startswith(OURS):
                raise
            del alive[name]
            self._results.pop(name, None)
            if "OutOfMemoryError" in str(failure):
                figures.progress(f"{self._home.name}: {name}: it does not fit the GPU")
            else:
                self._failures.append(failure)

    def _time(self, name, trainer, step):
        seconds, line = trainer.take_step(step)
        found = self._results.setdefault(name, {"tokensPerSecond": []})
        tokens = sum(self._lengths[(step - 1) * self._batch : step * self._batch])
        found["tokensPerSecond"].append(tokens / seconds)
        found.setdefault("examplesPerSecond", []).append(self._batch / seconds)
        found["devicePeak"] = line["devicePeak"]
        if name in (OURS, COMPILED):
            found.setdefault("flopsPerSecond", []).append(line["flopsPerSecond"])
            found.setdefault("matrixRate", []).append(self._ranks * _matrix_rate(trainer))
        if not self._work.on_gpu:
            found["ranksPeak"], found["otherProcesses"] = trainer.memory()
        figures.progress(f"{self._home.name}: {name}: {tokens / seconds:.0f} tokens/s")


def _learning(trainer, last):
    trainer.turns.allow(last)
    trainer.until(lambda: trainer.turns.heard("learned", step=last))
    lines = sorted(trainer.turns.heard("learned"), key=lambda line: line["step"])
    return {
        "losses": [lines[0]["loss"], lines[-1]["loss"]],
        "gradNorms": [each["gradNorm"] for each in lines],
    }


def _matrix_rate(ours):
    """FLOP/s of one rank's device on a large product, as the trainer computes it."""
    threads, precision = Folder(ours.home / "run").details("start", "threads", "precision")[0]
    torch.set_num_threads(threads)
    device, side = ("cuda", 8192) if torch.cuda.is_available() else ("cpu", 2048)
    if device == "cpu" and onednn.is_faster_on_onednn():
        onednn.use_onednn()
    matrix, best = torch.randn(side, side, device=device, dtype=getattr(torch, precision)), math.inf
    for _ in range(4):
        began = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        best = min(best, time.perf_counter() - began)
    return 2 * side**3 / best


def ratio(case, name):
    """Step by step, as both had the same examples at nearly the same time."""
    pairs = zip(case[OURS]["tokensPerSecond"], case[name]["tokensPerSecond"], strict=False)
    return [ours / theirs for ours, theirs in pairs]


def best_peer(case, family):
    names = (name for name in case if name.startswith(family))
    return min(names, key=lambda name: figures.median(ratio(case, name)), default=None)


def peak(found):
    return found["devicePeak"] or found["ranksPeak"] + found["otherProcesses"]


def learning_checks(work, case):
    for name, found in case.items():
        if "losses" in found:
            (first, again), least = found["losses"], min(found["gradNorms"])
            same = math.isclose(first, case[OURS]["losses"][0], rel_tol=FIRST_LOSS_TOLERANCE)
            detail = f"loss {first:.3f} to {again:.3f}, least gradient norm {least:.2g}"
            holds = same and again < first and least > 0
            yield figures.check(f"{work}, {name}, starts at our loss and learns", holds, detail)


def _of_compiled(work, case, on_gpu):
    gains, found = [1 / each for each in ratio(case, COMPILED)], case[COMPILED]
    rate = figures.median(found["matrixRate"])
    share = 100 * figures.median(found["flopsPerSecond"]) / rate
    yield figures.verdict(f"{work}, compiled against eager", figures.median(gains), 1)
    text = f"{work}, compiled, percent of the matrix rate of {rate / 1e9:,.0f} GFLOP/s"
    yield figures.verdict(text, share, 50 if on_gpu else 90)
    for family, target in {"TRL": 1.3 if on_gpu else 2, UNSLOTH: 1}.items():
        if peer := best_peer(case, family):
            leads = [gain * lead for gain, lead in zip(gains, ratio(case, peer), strict=False)]
            yield figures.verdict(f"{work}, compiled against {family}'s best", figures.median(leads), target)


def report(results, on_gpu):
    rows, verdicts = [], []
    for work, case in results.items():
        for name, found in case.items():
            versus = "" if name == OURS else figures.show(ratio(case, name), "x")
            rate, held = figures.show(found["tokensPerSecond"]), f"{peak(found) / 1e9:.2f} GB"
            rows.append([work, name, rate, versus, held])
            if on_gpu:
                verdicts.append(figures.figure(f"{work}, {name}", f"{rate} tokens/s in {held}"))
        if peer := best_peer(case, "TRL"):
            best = figures.median(ratio(case, peer))
            verdicts.append(figures.verdict(f"{work}, against TRL's best", best, 1.2 if on_gpu else 1.4))
        if COMPILED in case:
            verdicts += _of_compiled(work, case, on_gpu)
        if DEFAULTS in case and not on_gpu:
            defaults = figures.median(ratio(case, DEFAULTS))
            memory = peak(case[OURS]) / peak(case[DEFAULTS])
            verdicts.append(figures.verdict(f"{work}, against TRL's defaults", defaults, 3))
            verdicts.append(figures.verdict(f"{work}, memory against its defaults", memory, 1, at_most=True))
        verdicts += learning_checks(work, case)
    return figures.table(
        ["Work", "Trainer", "Tokens per second", "Ours is faster by", "Peak memory"], rows
    ), verdicts
