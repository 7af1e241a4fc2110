"""Tokens per second of a small random Qwen 3.5 with LoRA, beside TRL, on rows of uneven length.

The method is that of `throughput`. TRL cannot pack a hybrid without the fast kernels, so it either pads or
takes one row at a time.
"""

from dataclasses import replace

from benchmarks.harness import contenders, figures
from benchmarks.speed import throughput
from benchmarks.speed.throughput_peers import hybrid_settings
from tests import tiny

TARGET = 1.5
MEDIAN_TOKENS, SPREAD = 120, 0.7
# One period of Qwen3.5-0.8B's layers, with a sixth of its vocabulary as they are a sixth of its layers.
SIZES = {
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "vocab_size": 248320 // 6,
    "max_position_embeddings": 8192,
    "initializer_range": 0.02,
}


def measure(work, search=False):
    model = str(work.given or tiny.build_model(work.home / "qwen3.5", "qwen3_5_text", "bfloat16", **SIZES))
    batch = throughput.GPU_BATCH if work.on_gpu else throughput.BATCH
    count = batch * (throughput.GPU_WARM_STEPS + work.rounds)
    data = work.data or work.made_up_rows(model, count, MEDIAN_TOKENS, SPREAD)
    failures, results = [], {}
    race = throughput.Race(replace(work, llama=None, given=model, data=data), "LoRA", 1, failures)
    starters = {throughput.OURS: race.ours(search=True, compiled=False)[throughput.OURS]}
    starters |= race.trl(hybrid_settings(batch, work.on_gpu, search))
    for case in race.run(starters, one_by_one=work.on_gpu):
        results["Qwen 3.5, LoRA"] = case
        work.publish(results)
    if failures:
        raise contenders.GaveOut("\n".join(map(str, failures)))
    return results


def report(results, on_gpu):
    verdicts = []
    for work, case in results.items():
        if peer := throughput.best_peer(case, "TRL"):
            lead = figures.median(throughput.ratio(case, peer))
            verdicts.append(figures.verdict(f"{work}, against TRL's best", lead, TARGET))
        verdicts += throughput.learning_checks(work, case)
    return throughput.report(results, on_gpu)[0], verdicts
