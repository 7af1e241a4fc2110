"""Tokens per second beside TRL's SFTTrainer. All trainers are alive at once, and take each step in turn."""

from contextlib import ExitStack

from benchmarks import contenders, figures
from benchmarks.work import job, share_examples
from steadytune_trainer.model import products

BATCH = 8
GPU_BATCH, GPU_TOKENS = 32, 500
OURS, STOCK, DEFAULTS = "steadytune", "steadytune, on torch's own matrix products", "TRL, defaults"


def trl_settings(batch, on_gpu, search):
    """By name, SFTConfig's options. `batch` is one rank's."""

    def lean(size, **more):
        sizes = {"per_device_train_batch_size": size, "gradient_accumulation_steps": batch // size}
        return sizes | {"activation_checkpointing": False} | more

    found = {DEFAULTS: lean(min(batch, 8), activation_checkpointing=True)}
    if not on_gpu:
        found["TRL, batch 1, no recomputation"] = lean(1)
    if on_gpu or search:
        for size in sorted({2, min(batch, 8)}):
            found[f"TRL, batch {size}, no recomputation"] = lean(size)
            found[f"TRL, batch {size}, no recomputation or padding"] = lean(size, padding_free=True)
    return found


def measure(work, search=False):
    cases = [("LoRA", True, 1), ("Full", False, 1)] + [("LoRA", True, work.ranks)] * (work.ranks > 1)
    return {
        f"{name}, {ranks} rank{'s' * (ranks > 1)}": _compare(work, lora, ranks, search)
        for name, lora, ranks in (cases[:1] if search else cases)
    }


def _compare(work, lora, ranks, search):
    home, batch = work.home / f"throughput-{lora}-{ranks}", GPU_BATCH * ranks if work.on_gpu else BATCH
    tokens, count = GPU_TOKENS if work.on_gpu else 180, batch * (work.rounds + 2)
    data = str(work.data or work.made_up_rows(work.model, count, tokens, spread=0.35))
    spec = job(work.model, data, batch, ranks, lora, checkpoint={"enabled": False})
    spec["data"]["split"] = f"train[:{count}]"
    results = {OURS: {"tokensPerSecond": []}}

    def race(trainers):
        for each in trainers.values():  # Not timed: the first step allocates.
            each.all_ranks("waiting", 1)
        for each in trainers.values():
            each.take_step(1)
            each.settle()
        for step in range(2, work.rounds + 2):
            for name in figures.in_rotation(trainers, step):
                seconds, line = trainers[name].take_step(step)
                found = results.setdefault(name, {"tokensPerSecond": []})
                found["tokensPerSecond"].append(sum(lengths[(step - 1) * batch : step * batch]) / seconds)
                found["ranksPeak"], found["otherProcesses"] = trainers[name].memory()
                found["devicePeak"] = line["devicePeak"]
                figures.progress(f"{home.name}: {name}: {found['tokensPerSecond'][-1]:.0f} tokens/s")

    with ExitStack() as stack:
        trainers = {OURS: stack.enter_context(contenders.ours(home / "ours", spec))}
        examples, lengths = share_examples(trainers[OURS])
        if products.is_faster_on_onednn() and not (work.on_gpu or search):
            trainers[STOCK] = stack.enter_context(contenders.ours(home / "stock", spec, "stock_products"))
        for name, options in trl_settings(batch // ranks, work.on_gpu, search).items():
            if work.on_gpu or search:  # They would not all fit the memory at once.
                race(trainers)
                trainers.clear()
                stack.close()
            settings = {"model": work.model, "examples": examples, "lora": lora, "options": options}
            peer = contenders.peer(home / name, "trl_sft", settings, ranks)
            trainers[name] = stack.enter_context(peer)
        race(trainers)
    return results


def ratio(case, name):
    """Step by step, as both had the same examples at nearly the same time."""
    pairs = zip(case[OURS]["tokensPerSecond"], case[name]["tokensPerSecond"], strict=True)
    return [ours / theirs for ours, theirs in pairs]


def best_peer(case):
    return min(
        (name for name in case if name not in (OURS, STOCK)),
        key=lambda name: figures.median(ratio(case, name)),
    )


def peak(found):
    return found["devicePeak"] or found["ranksPeak"] + found["otherProcesses"]


def report(results, on_gpu):
    rows, verdicts = [], []
    for work, case in results.items():
        for name, found in case.items():
            versus = "" if name == OURS else figures.show(ratio(case, name), "x")
            rows.append(
                [work, name, figures.show(found["tokensPerSecond"]), versus, f"{peak(found) / 1e9:.2f} GB"]
            )
        best, defaults = (figures.median(ratio(case, name)) for name in (best_peer(case), DEFAULTS))
        verdicts.append(figures.verdict(f"{work}, against TRL's best", best, 1.2 if on_gpu else 1.4))
        if not on_gpu:
            memory = peak(case[OURS]) / peak(case[DEFAULTS])
            verdicts.append(figures.verdict(f"{work}, against TRL's defaults", defaults, 3))
            verdicts.append(figures.verdict(f"{work}, memory against its defaults", memory, 1, at_most=True))
    return figures.table(
        ["Work", "Trainer", "Tokens per second", "Ours is faster by", "Peak memory"], rows
    ), verdicts
