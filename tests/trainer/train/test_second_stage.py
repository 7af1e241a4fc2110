"""A job that starts from a run or an adapter reads its data as that one did."""

import json
import re
import warnings

import pytest
import torch
import yaml
from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer

from steadytune.errors import BadInput
from tests import plain, tiny
from tests.trainer.data.reading import write_rows

TEMPLATE = "{{ mood }} " + tiny.CHAT_TEMPLATE
FIRST = {"chatTemplate": "first.jinja", "chatTemplateArgs": {"mood": "fox"}, "addTokens": ["<a>", "<b>"]}
BRIEF = {"training": {"epochs": 1}, "evaluation": {"atStart": True}}


@pytest.fixture
def data(tmp_path):
    (tmp_path / "first.jinja").write_text(TEMPLATE)
    rows = str(
        write_rows(tmp_path / "rows.jsonl", [{"prompt": w, "completion": f"<a>{w}<b>"} for w in tiny.WORDS])
    )
    return {"data": {"train": rows, "eval": rows}}


def assert_goes_on(second, first):
    assert second.metrics()[0]["evalLoss"] == pytest.approx(first.metrics()[-1]["evalLoss"], abs=1e-5)


@pytest.mark.parametrize(
    ("kind", "lora", "settings"),
    [
        ("run", None, {}),
        ("run", {}, {"vocab_size": 400}),
        ("adapter", {}, {"vocab_size": 400}),
        ("adapter", {}, {"tie_word_embeddings": False}),
        ("adapter", {"extraModules": ["embed_tokens"]}, {}),
    ],
    ids=str,
)
def test_it_keeps_the_tokens_the_template_and_its_variables(new_job, model_of, data, kind, lora, settings):
    shared = data | {"model": {"name": model_of(**settings)}, "lora": lora}
    first = new_job(BRIEF, shared, model=FIRST).run()
    start = {kind: str(first.path / "model" if kind == "adapter" else first.path)}

    second = new_job(BRIEF, shared, startFrom=start).run({("forward", 2): "stop"}).run()

    assert plain.examples(second) == plain.examples(first)
    assert_goes_on(second, first)
    exported = AutoTokenizer.from_pretrained(second.path / "model")
    assert (exported.chat_template, exported.tokenize("<a><b>")) == (TEMPLATE, ["<a>", "<b>"])


def test_the_job_may_name_another_template_and_preview_agrees(new_job, data, tmp_path, command):
    first = new_job(BRIEF, data, model=FIRST, lora={}).run()
    (tmp_path / "other.jinja").write_text(f"dog {tiny.CHAT_TEMPLATE}")

    def preview(**model):
        spec = new_job(data, lora={}, model=model, startFrom={"run": str(first.path)}).spec
        return command("preview", tiny.write_job(tmp_path / "job.yaml", spec), "--limit", 1)

    assert "\nfox <|start|>" in preview().out
    assert "\ncat <|start|>" in preview(chatTemplateArgs={"mood": "cat"}).out
    assert "\ndog <|start|>" in preview(chatTemplate="other.jinja").out
    assert "has no variable mod. Did you mean mood?" in preview(chatTemplateArgs={"mod": 1}).err
    assert "that run added other tokens" in preview(addTokens=["<c>"]).err


def saved_by_peft(base, folder, tokens=(), size=None, **options):
    model, tokenizer = plain.load(base), AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens(list(tokens), special_tokens=True)
    with warnings.catch_warnings(action="ignore"):
        if size:
            model.resize_token_embeddings(size)
        model = get_peft_model(
            model, LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": ["q_proj"]} | options)
        )
        for weight in (each for each in model.parameters() if each.requires_grad):
            weight.data += 0.05 * torch.randn_like(weight)
        model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model


KNOWN = len(tiny.build_tokenizer())
ADAPTERS = {
    "spare rows": ({"vocab_size": 400}, {}),
    "grown and frozen": ({}, {"size": KNOWN + 2}),
    "grown and trained": ({}, {"size": KNOWN + 2, "modules_to_save": ["embed_tokens", "lm_head"]}),
    "trainable tokens": ({}, {"size": KNOWN + 2, "trainable_token_indices": [KNOWN + 1, 5]}),
}


@pytest.mark.parametrize("kind", ADAPTERS)
def test_it_starts_from_an_adapter_that_peft_saved_with_new_tokens(new_job, model_of, data, tmp_path, kind):
    settings, options = ADAPTERS[kind]
    base = model_of(tie_word_embeddings=False, **settings)
    theirs = saved_by_peft(base, tmp_path / "adapter", ["<a>", "<b>"], **options)
    lora = {"rank": 4, "targets": ["q_proj"]}

    run = new_job(BRIEF, data, model={"name": base}, lora=lora, startFrom={"adapter": "adapter"}).run()

    assert KNOWN in plain.examples(run)[0].tokens
    assert run.metrics()[0]["evalLoss"] == pytest.approx(
        plain.mean_loss(theirs, plain.examples(run, "eval")), abs=1e-4
    )


def test_an_adapter_with_another_vocabulary_is_refused(new_job, model_of, tmp_path):
    saved_by_peft(model_of(), tmp_path / "adapter")
    tiny.build_tokenizer().train_new_from_iterator(["other words"], 300).save_pretrained(tmp_path / "adapter")

    with pytest.raises(BadInput, match="its tokenizer gives other ids"):
        new_job(lora={"rank": 4, "targets": ["q_proj"]}, startFrom={"adapter": "adapter"}).run()


@pytest.mark.parametrize(
    ("architecture", "lora"),
    [
        ("mixtral", {}),
        ("mixtral", {"dropout": 0.1}),
        ("mixtral", {"targets": ["q_proj", "gate_up_proj"]}),
        ("gpt2", {"targets": ["c_attn", "wte"], "extraModules": ["ln_f"]}),
        ("llama", {"dora": True, "rslora": True, "targets": ["0.mlp.up_proj"]}),
    ],
    ids=str,
)
def test_any_adapter_that_we_export_is_one_to_start_from(
    new_job, model_of, command, tmp_path, architecture, lora
):
    shared = BRIEF | {"model": {"name": model_of(architecture)}}
    first = new_job(shared, lora=lora).run()
    start = {"startFrom": {"adapter": str(first.path / "model")}}

    assert_goes_on(new_job(shared, start, lora=lora).run(), first)
    assert_offer_is_accepted(command, tmp_path, new_job(shared, start, lora={"rank": 3}).spec)


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("mixtral", {"target_modules": "all-linear"}),
        ("llama", {"layers_to_transform": [1]}),
        ("llama", {"target_modules": ["embed_tokens", "v_proj"], "modules_to_save": ["norm"]}),
        ("llama", {"lora_alpha": 2.5, "target_modules": r".*0\.mlp\..*_proj"}),
    ],
    ids=str,
)
def test_the_line_that_is_offered_for_an_adapter_is_accepted(
    new_job, model_of, command, tmp_path, architecture, options
):
    saved_by_peft(base := model_of(architecture), tmp_path / "adapter", **options)

    assert_offer_is_accepted(
        command, tmp_path, new_job(model={"name": base}, lora={}, startFrom={"adapter": "adapter"}).spec
    )


def assert_offer_is_accepted(command, folder, spec):
    refusal = command("validate", tiny.write_job(folder / "job.yaml", spec)).err
    (line,) = re.findall("`(lora: .*)`", refusal)
    done = command("validate", tiny.write_job(folder / "job.yaml", spec | yaml.safe_load(line)), "--json")
    assert done.status == 0, done.err
    assert json.loads(done.out)["trainableParameters"]
