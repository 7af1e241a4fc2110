"""Whatever happens on the way, the result is that of a plain, undisturbed loop."""

import random
import shutil
import signal
import time

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, get_scheduler

from tests import tiny
from tests.runs import parse_lines, steadytune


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


def plain_losses(run):
    """The loop that one writes with transformers alone, one example at a time."""
    training, job = run.spec["training"], run.home / "job.yaml"
    examples = parse_lines(steadytune("preview", job, "--json", "--limit", 100, check=True).stdout)
    model = AutoModelForCausalLM.from_pretrained(run.spec["model"]["name"], dtype=torch.float32).train()
    if "lora" in run.spec:
        torch.manual_seed(42)
        model = get_peft_model(
            model, LoraConfig(r=3, lora_alpha=6, target_modules="all-linear", fan_in_fan_out=True)
        )
    weights = [each for each in model.parameters() if each.requires_grad]
    groups = [
        {"params": [each for each in weights if each.ndim > 1], "weight_decay": training["weightDecay"]},
        {"params": [each for each in weights if each.ndim == 1], "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=training["learningRate"])
    size = training["batchSize"]
    steps = [examples[start : start + size] for start in range(0, len(examples), size)] * training["epochs"]
    scheduler = get_scheduler(training["schedule"], optimizer, training["warmupSteps"], len(steps))
    for batch in steps:
        count, total = sum(sum(each["trained"]) for each in batch), 0
        for example in batch:
            tokens = torch.tensor([example["tokens"]])
            labels = tokens.masked_fill(~torch.tensor([example["trained"]]), -100)
            loss = model(input_ids=tokens, labels=labels).loss * sum(example["trained"]) / count
            loss.backward()
            total += loss.item()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        yield total, scheduler.get_last_lr()[0], count
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()


NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}


@pytest.mark.parametrize(
    ("nodes", "processes", "recipe", "architecture", "settings", "rows"),
    [
        (1, 1, "full", "gemma2", {"dtype": "bfloat16", "head_dim": 8, "sliding_window": 8}, "packed"),
        (2, 1, "full", "bloom", {}, "padded"),
        (3, 1, "full", "llama", {"tie_word_embeddings": False}, "packed"),
        (1, 2, "lora", "gpt2", NO_DROPOUT, "packed"),
    ],
)
def test_losses_match_a_plain_loop(new_run, tmp_path, nodes, processes, recipe, architecture, settings, rows):
    # With 7 examples a step, each epoch ends in a step of one example: fewer than there are ranks.
    run = new_run(
        recipe,
        model={"name": str(tiny.build_model(tmp_path / "model", architecture, **settings))},
        data={"shuffle": False, "eval": None},
        training={"batchSize": 7, "weightDecay": 0.1, "schedule": "linear" if nodes == 2 else "cosine"},
        nodes=nodes,
        processesPerNode=processes,
        checkpoint=None,
        **({"lora": {"dropout": 0.0}} if recipe == "lora" else {}),
    )
    run.start().finish()

    losses, rates, counts = zip(*plain_losses(run), strict=True)
    assert run.details("start", "rows") == [rows]
    assert [line["loss"] for line in run.metrics()] == pytest.approx(losses, abs=1e-4)
    assert [line["learningRate"] for line in run.metrics()] == pytest.approx(rates)
    assert [line["tokens"] for line in run.metrics()] == list(counts)
    assert run.details("commit", "step")[0] == 1, "the automatic interval begins by measuring a save"
    assert losses[-2] < losses[2] - 0.05

    exported = AutoTokenizer.from_pretrained(run.path / "model")
    assert exported.chat_template == tiny.CHAT_TEMPLATE


def test_a_moved_run_resumes_on_other_ranks_with_the_same_steps(new_run, tmp_path):
    # Rank 2 of 3 holds nothing of a rank-2 adapter, so some slices are empty.
    changes = {
        "model": {"name": str(tiny.build_model(tmp_path / "model"))},
        "lora": {"rank": 2, "dropout": 0.0},
    }
    whole = new_run(nodes=1, **changes).start().finish()

    run = new_run(nodes=3, **changes)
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


def test_bf16_keeps_updates_that_bf16_weights_would_lose(new_run, tmp_path):
    model = tiny.build_model(tmp_path / "model", dtype="bfloat16")
    training = {"precision": "bf16", "learningRate": 2e-5, "epochs": 1}
    run = new_run("full", nodes=1, model={"name": str(model)}, training=training).start().finish()

    name = "model.layers.0.mlp.up_proj.weight"
    before, after = (load_file(folder / "model.safetensors")[name] for folder in (model, run.path / "model"))
    assert (before.float() != after).float().mean() > 0.99


def test_bf16_lora_with_recomputation_is_close_to_fp32_and_resumes_exactly(new_run, undisturbed):
    training = {"precision": "bf16", "activationCheckpointing": True, "epochs": 1}
    whole = new_run(training=training).start().finish()
    run = new_run(training=training)
    run.faults.add("kill", rank=1, step=6, phase="backward")
    run.start().finish()

    run.assert_same_result(whole)
    assert run.details("start", "precision") == ["bfloat16"] * 2
    exact = undisturbed().metrics()[0]["loss"]
    assert exact != run.metrics()[0]["loss"] == pytest.approx(exact, rel=0.01)
