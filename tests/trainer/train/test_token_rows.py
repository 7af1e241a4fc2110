"""An adapter trains the rows of the tokens that are new to its model, and no other rows."""

import json
import shutil
import warnings

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from steadytune.errors import BadInput
from steadytune_trainer.model.lora import first_value
from tests import plain, tiny
from tests.trainer.data.reading import write_rows
from tests.trainer.train.test_layouts import LAYOUTS, column

END = 1
UNTIED = {"tie_word_embeddings": False}


def with_unlearnt_end(base, folder):
    """As in a base model, its end token has the same output row as the tokens that were never used."""
    weights = load_file(path := shutil.copytree(base, folder) / "model.safetensors")
    head = weights.get("lm_head.weight", weights["model.embed_tokens.weight"])
    head[END] = head[-1] = head[-2]
    save_file(weights, path, {"format": "pt"})
    return str(folder)


def by_peft(base, tokens):
    model = plain.load(base)
    rows = dict.fromkeys(["embed_tokens", "lm_head"][: 2 - model.config.tie_word_embeddings], tokens)
    config = LoraConfig(r=4, lora_alpha=8, target_modules="all-linear", trainable_token_indices=rows)
    adapted = get_peft_model(model, config)
    for name, weight in model.named_parameters():
        if ".lora_" in name:
            weight.data = first_value(name.replace(".default", ""), weight.shape, 42)
    return adapted


@pytest.mark.parametrize(
    ("architecture", "settings", "ranks"),
    [("llama", UNTIED, "sharded+tensor"), ("llama", {}, "resident"), ("gemma2", {}, "one")],
    ids=str,
)
def test_the_rows_of_an_unlearnt_end_token_train_as_in_peft(
    new_job, model_of, tmp_path, architecture, settings, ranks
):
    base = with_unlearnt_end(model_of(architecture, **settings), tmp_path / "base")
    job = {
        "model": {"name": base},
        "lora": {"rank": 4},
        "export": {"merge": True},
        "training": {"epsilon": 1e-4},
    }
    run = new_job(LAYOUTS[ranks], job).run({("backward", 3): "kill"}).run()

    assert run.details("tokenRows", "tokens") == [[END]]
    _, expected = plain.train(run, model=by_peft(base, [END]))
    plain.assert_same_losses(run.metrics(), expected)
    assert column(run.metrics(), "gradNorm") == pytest.approx(column(expected, "gradNorm"), rel=1e-3)
    for folder in ("model", "merged"):
        loss = plain.mean_loss(plain.load_export(run, folder), plain.examples(run, "eval"))
        assert loss == pytest.approx(run.metrics()[-1]["evalLoss"], abs=1e-4)
    assert "vLLM refuses an adapter with trained rows" in run.events("warning")[-1]["message"]


def test_the_model_then_learns_to_stop(new_job, model_of, tmp_path):
    base = with_unlearnt_end(model_of(**UNTIED), tmp_path / "base")
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "red", "completion": "cat"}] * 5)
    data, training = {"train": str(rows), "eval": None}, {"epochs": 40, "learningRate": 0.01}
    run = new_job(
        model={"name": base}, lora={}, data=data, training=training, checkpoint={"everySteps": 40}
    ).run()

    example = plain.examples(run)[0]
    assert plain.token_log_probs(plain.load_export(run), example)[-1].exp() > 0.9, "a third without its rows"
    assert "spec.export.merge" in run.events("warning")[-1]["message"]


def test_a_learnt_end_token_or_a_trained_head_needs_no_rows(new_job, model_of, tmp_path):
    model, lora = {"name": with_unlearnt_end(model_of(), tmp_path / "base")}, {"extraModules": ["lm_head"]}
    assert not new_job(model=model, lora=lora, training={"epochs": 1}).run().events("tokenRows")
    run = new_job(lora={}, training={"epochs": 1}).run()

    assert all(".lora_" in name for name in load_file(run.path / "model/adapter_model.safetensors"))
    assert not run.events("warning")


@pytest.mark.parametrize("settings", [{}, UNTIED], ids=["tied", "untied"])
def test_added_tokens_train_only_their_own_rows(new_job, model_of, tmp_path, settings):
    base, pairs = (
        model_of(**settings),
        [{"prompt": w, "chosen": "<a>", "rejected": "<b>"} for w in tiny.WORDS],
    )
    data = {"train": str(write_rows(tmp_path / "pairs.jsonl", pairs)), "eval": None}
    model = {"name": base, "addTokens": ["<a>", "<b>"]}
    run = new_job(model=model, lora={}, data=data, preference={}, export={"merge": True}).run()

    known, before, after = (
        len(AutoTokenizer.from_pretrained(base)),
        plain.load(base),
        plain.load_export(run, "merged"),
    )
    with warnings.catch_warnings(action="ignore"):
        adapted = AutoPeftModelForCausalLM.from_pretrained(run.path / "model")
    example = plain.examples(run)[0].sequences[0]
    torch.testing.assert_close(
        plain.logits(adapted, example), plain.logits(after, example), atol=1e-4, rtol=0
    )
    for layer in ("get_input_embeddings", "get_output_embeddings"):
        assert getattr(after, layer)().weight[:known].equal(getattr(before, layer)().weight[:known])
    assert run.metrics()[-1]["loss"] < run.metrics()[0]["loss"]
    assert not json.loads((run.path / "model/adapter_config.json").read_text())["modules_to_save"]


def test_a_layer_with_trained_rows_cannot_be_a_target(new_job):
    with pytest.raises(BadInput, match=r"lora\.targets: the job trains the rows that lm_head has"):
        new_job(model={"addTokens": ["<a>"]}, lora={"targets": ["lm_head"]}).run()
