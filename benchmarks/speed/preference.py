"""DPO: pairs per second beside TRL's DPOTrainer.

The pairs are made from `--data`, whose rows have a question and an answer, as GSM8K's do.
TRL has batch size 1 and no recomputation. `--search` adds its larger batches and its defaults.
"""

import json
import random
import re

from benchmarks.harness import contenders, figures
from benchmarks.speed import throughput
from benchmarks.speed.throughput import OURS, Race
from benchmarks.speed.throughput_peers import dpo_settings

BATCH = 4
AGREEMENT = 1e-4


def write_pairs(work, count):
    """The rejected answer is the chosen one with some of its numbers changed, so both look alike."""
    if not work.data:
        raise SystemExit(
            "This measure needs --data, with a question and an answer in each line, as in GSM8K."
        )
    rng, lines = random.Random(0), []
    for line in work.data.read_text().splitlines()[:count]:
        row = json.loads(line)
        wrong = re.sub(r"\d+", lambda n: str(int(n[0]) + rng.choice((0, 0, 1, 2, 7))), row["answer"])
        lines.append(
            json.dumps({"prompt": row["question"], "chosen": row["answer"], "rejected": wrong}) + "\n"
        )
    (path := work.home / "pairs.jsonl").write_text("".join(lines))
    return str(path)


class DpoRace(Race):
    def ours(self, search, compiled):
        count = self._batch * (self._warm + self._work.rounds)
        spec = self._spec(write_pairs(self._work, count), count) | {"preference": {}}
        return {OURS: self._our_starter("ours", spec)}

    def peers(self, search, unsloth):
        return {
            name: self._peer_starter(name, each, "trl_dpo")
            for name, each in dpo_settings(self._batch, search or self._work.on_gpu).items()
        }


def measure(work, search=False):
    results, failures = {}, []
    for method, rate in (("LoRA", 1e-5), ("Full", 1e-6)):
        race = DpoRace(work, method, 1, failures, BATCH, rate)
        starters = race.ours(False, False) | race.peers(search, None)
        *_, results[method] = race.run(starters, one_by_one=work.on_gpu)
    if failures:
        raise contenders.GaveOut("\n".join(map(str, failures)))
    return results


def report(results, on_gpu):
    rows, findings = [], []
    for method, case in results.items():
        for name, found in case.items():
            versus = "" if name == OURS else figures.show(throughput.ratio(case, name), "x")
            rate, held = figures.show(found["examplesPerSecond"]), f"{throughput.peak(found) / 1e9:.2f} GB"
            rows.append([method, name, rate, versus, held])
        peer = throughput.best_peer(case, "TRL")
        lead, memory = (
            figures.median(throughput.ratio(case, peer)),
            throughput.peak(case[OURS]) / throughput.peak(case[peer]),
        )
        findings.append(figures.verdict(f"{method}, against TRL's best", lead, 1.5))
        findings.append(figures.verdict(f"{method}, memory against that setting's", memory, 1, at_most=True))
        findings += throughput.learning_checks(method, case)
        if method == "Full" and not on_gpu:  # Two adapters start from different random numbers.
            gap = max(
                abs(ours - theirs)
                for ours, theirs in zip(case[OURS]["losses"], case[peer]["losses"], strict=True)
            )
            norm = abs(case[OURS]["gradNorms"][0] / case[peer]["gradNorms"][0] - 1)
            detail = f"losses within {gap:.1e}, the first gradient's norm within {norm:.1e}"
            findings.append(figures.check("Ours agrees with TRL", max(gap, norm) < AGREEMENT, detail))
    heads = ["Work", "Trainer", "Pairs per second", "Ours is faster by", "Peak memory"]
    return figures.table(heads, rows), findings
