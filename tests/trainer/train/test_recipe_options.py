"""The options that ported recipes use, each beside transformers and PEFT."""

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer, get_wsd_schedule

from steadytune.errors import BadInput
from steadytune.spec.jobfile import parse_spec
from steadytune_trainer.train.optimizer import learning_rate
from tests import plain, tiny
from tests.pages import Page
from tests.trainer.data.reading import write_rows
from tests.trainer.train.test_layouts import LAYOUTS, RECIPES, column

TOOL = ["<tool>", "</tool>"]


@pytest.mark.parametrize(
    ("lora", "architecture", "recipe", "ranks"),
    [
        ({"rslora": True}, "llama", "lora", "one"),
        ({"dora": True}, "qwen2", "lora", "sharded+tensor"),
        ({"dora": True}, "gpt2", "lora", "tensor"),
        ({"dora": True, "rslora": True}, "llama", "nf4", "resident"),
    ],
    ids=str,
)
def test_variants_of_lora_match_peft(new_job, model_of, lora, architecture, recipe, ranks):
    model, training = {"name": model_of(architecture, biased=True)}, {"epsilon": 1e-4}
    run = new_job(LAYOUTS[ranks], RECIPES[recipe], lora=lora, model=model, training=training).run()

    _, expected = plain.train(run)
    plain.assert_same_losses(run.metrics(), expected)
    assert column(run.metrics(), "gradNorm") == pytest.approx(column(expected, "gradNorm"), rel=1e-3)
    for folder in ("model", "merged"):
        loss = plain.mean_loss(plain.load_export(run, folder), plain.examples(run, "eval"))
        assert loss == pytest.approx(run.metrics()[-1]["evalLoss"], abs=1e-4)


def test_dora_resumes_exactly_with_dropout_in_16_bits(new_job):
    settings = {"lora": {"rank": 2, "dora": True, "dropout": 0.1}, "training": {"precision": "bf16"}}
    run = new_job(settings).run({("backward", 4): "kill"}).run()

    run.assert_same_result(new_job(settings).run())
    without = new_job(settings, lora={"dora": False}, training={"epochs": 1}).run()
    assert run.metrics()[0]["loss"] == pytest.approx(without.metrics()[0]["loss"], rel=1e-3)


def test_dora_is_refused_for_embeddings(new_job):
    with pytest.raises(
        BadInput, match=r"dora: it works only on linear layers, and model.embed_tokens is none"
    ):
        new_job(lora={"dora": True, "targets": ["embed_tokens", "q_proj"]}).run()


@pytest.mark.parametrize(("decay", "steps"), [({}, 4), ({"decaySteps": 7}, 7), ({"decayRatio": 0.5}, 20)])
def test_warmup_stable_decay_is_transformers(decay, steps):
    training = {"schedule": "wsd", "warmupSteps": 3, "learningRate": 1, "minLearningRate": 0.1} | decay
    spec = parse_spec({"model": {"name": "m"}, "data": {"train": "t"}, "training": training})
    (theirs,) = get_wsd_schedule(torch.optim.SGD([torch.zeros(1)]), 3, steps, 40, min_lr_ratio=0.1).lr_lambdas

    assert [learning_rate(spec, n + 1, 40) for n in range(3, 40)] == pytest.approx(
        list(map(theirs, range(3, 40)))
    )


def test_fractional_epochs_and_evaluations_at_the_start_and_within_an_epoch(new_job):
    settings = {"training": {"epochs": 1.4, "batchSize": 1}, "evaluation": {"atStart": True, "perEpoch": 4}}
    run = new_job(settings).run({("backward", 1): "kill"}).run({("backward", 6): "kill"}).run()

    assert [line["step"] for line in run.metrics() if "evalLoss" in line] == [0, 2, 3, 5, 6, 8, 9]
    before = plain.mean_loss(plain.untrained(run), plain.examples(run, "eval"))
    assert run.curve()[0] == {"step": 0, "evalLoss": pytest.approx(before, abs=1e-4), "evalTokenAccuracy": 0}
    run.assert_same_result(new_job(settings).run())
    assert Page.of(run.path).state == "Succeeded"


@pytest.fixture
def with_tools(tmp_path):
    rows = [{"prompt": word, "completion": f"<tool>{word}</tool>"} for word in tiny.WORDS[:4]]
    data = {"train": str(write_rows(tmp_path / "tools.jsonl", rows)), "eval": None}
    return {"data": data, "model": {"addTokens": TOOL}}


@pytest.mark.parametrize(
    ("recipe", "ranks", "settings"),
    [
        ("full", "sharded", {}),
        ("lora", "one", {"tie_word_embeddings": False}),
        ("nf4", "tensor", {"vocab_size": 400}),
    ],
    ids=["full", "untied LoRA", "QLoRA with spare rows"],
)
def test_the_export_writes_the_new_tokens(new_job, model_of, with_tools, recipe, ranks, settings):
    training, base = {"epochs": 25, "learningRate": 0.01}, model_of(**settings)
    saving = {"checkpoint": {"everySteps": 10}, "model": {"name": base}}
    run = new_job(LAYOUTS[ranks], RECIPES[recipe], with_tools, saving, training=training)
    run.run({("forward", 12): "stop"}).run()

    folder = run.path / ("model" if recipe == "full" else "merged")
    tokenizer, models = AutoTokenizer.from_pretrained(folder), [plain.load(folder)]
    models += [AutoPeftModelForCausalLM.from_pretrained(run.path / "model")] if recipe == "lora" else []
    asked = tokenizer.apply_chat_template([{"role": "user", "content": "red"}], add_generation_prompt=True)
    for model in models:
        written = model.generate(torch.tensor([asked["input_ids"]]), max_new_tokens=6, do_sample=False)
        new = written[0, len(asked["input_ids"]) :].tolist()
        assert tokenizer.decode(new, skip_special_tokens=True) == "<tool>red</tool>"
        assert new[0] == len(AutoTokenizer.from_pretrained(base))


def test_a_new_token_starts_as_the_mean_of_its_pieces(new_job, model_of, with_tools):
    base = model_of(tie_word_embeddings=False)
    run = new_job(with_tools, model={"name": base}, training={"epochs": 1, "warmupSteps": 1}).run()

    old, before, after = AutoTokenizer.from_pretrained(base), plain.load(base), plain.load_export(run)
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        was, now = before.get_parameter(name)[: len(old)], after.get_parameter(name)
        means = [was[old.encode(text)].mean(0, keepdim=True) for text in TOOL]
        torch.testing.assert_close(now, torch.cat([was, *means]))
