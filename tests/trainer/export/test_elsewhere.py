"""An export loads wherever its base model did, to the same logits and tokens, and it stops."""

import json
import os
import shutil
import subprocess
import sys
import warnings

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from tests import plain, tiny
from tests.manual import REPOSITORY
from tests.trainer.data import stock

pytestmark = pytest.mark.long

OLDER = REPOSITORY / "build/transformers4"
CHAT = [{"role": "user", "content": "red <tool> cat"}, {"role": "assistant", "content": "dog"}]
TEMPLATE = tiny.CHAT_TEMPLATE.replace("{{ message.role }}", "{{ message.role }}:")
SAVE = """
import sys, torch, transformers as t
base, *folders = sys.argv[1:]
tokenizer = t.PreTrainedTokenizerFast(tokenizer_file=f"{base}/tokenizer.json", eos_token="<|end|>")
tokenizer.chat_template = open(f"{base}/chat_template.jinja").read()
sizes = dict(hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=4)
sizes |= dict(num_key_value_heads=2, vocab_size=len(tokenizer), initializer_range=0.3, eos_token_id=1)
scaling = dict(rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0)
scaling["original_max_position_embeddings"] = 16
configs = [
    t.LlamaConfig(**sizes, rope_theta=500.0, rope_scaling=scaling, tie_word_embeddings=True),
    t.Gemma3TextConfig(**sizes, head_dim=8, rope_local_base_freq=50.0, sliding_window=4),
]
for config, folder in zip(configs, folders, strict=True):
    t.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder, save_jinja_files=config.model_type == "llama")
"""
LOAD = """
import json, sys, torch, transformers as t
assert t.__version__.startswith("4.57"), t.__version__
chat, *folders = sys.argv[1:]
for folder in folders:
    tokens = t.AutoTokenizer.from_pretrained(folder).apply_chat_template(json.loads(chat))
    logits = t.AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([tokens])).logits
    print(json.dumps([tokens, logits.tolist()]))
"""


def in_transformers_4(script, *arguments):
    environment = os.environ | {"PYTHONPATH": str(OLDER), "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-c", script, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


@pytest.mark.skipif(not OLDER.exists(), reason="`make test` installs transformers 4")
def test_transformers_4_reads_what_was_trained(new_job, model_of, tmp_path):
    in_transformers_4(SAVE, model_of(), llama := tmp_path / "llama", gemma := tmp_path / "gemma")
    (tmp_path / "chat.jinja").write_text(TEMPLATE)
    changed = {"chatTemplate": "chat.jinja", "addTokens": ["<tool>"]}
    runs = {
        new_job(model={"name": str(llama)}).run(): "model",
        new_job(model={"name": str(gemma)} | changed).run(): "model",
        new_job(model={"name": str(llama)} | changed, lora={}, export={"merge": True}).run(): "merged",
    }
    folders = [run.path / name for run, name in runs.items()]

    found = in_transformers_4(LOAD, json.dumps(CHAT), *folders)

    for run, folder, (tokens, logits) in zip(runs, folders, found, strict=True):
        tokenizer, model = AutoTokenizer.from_pretrained(folder), plain.load(folder)
        assert tokens == tokenizer.apply_chat_template(CHAT)["input_ids"]
        torch.testing.assert_close(
            torch.tensor(logits), model(torch.tensor([tokens])).logits, atol=1e-4, rtol=0
        )
        loss = plain.mean_loss(model, plain.examples(run, "eval"))
        assert loss == pytest.approx(run.metrics()[-1]["evalLoss"], abs=1e-4)
        is_changed = "addTokens" in run.spec["model"]
        assert (len(tokenizer.tokenize("<tool>")) == 1, tokenizer.chat_template == TEMPLATE) == (
            is_changed,
        ) * 2
    for path in llama.iterdir():
        assert path.suffix == ".safetensors" or path.read_bytes() == (folders[0] / path.name).read_bytes()


@pytest.fixture
def stops_elsewhere(model_of, tmp_path):
    """A base model whose EOS is not the token that its chat template ends a turn with."""
    base = shutil.copytree(model_of(eos_token_id=0), tmp_path / "base")
    AutoTokenizer.from_pretrained(base, eos_token="<|start|>").save_pretrained(base)
    (tmp_path / "rows.jsonl").write_text('{"prompt": "red", "completion": "cat"}\n' * 5)
    training = {"epochs": 25, "learningRate": 0.01}
    return {"model": {"name": str(base)}, "data": {"train": "rows.jsonl", "eval": None}, "training": training}


@pytest.mark.parametrize("has_generation_config", [True, False])
def test_generation_stops_where_the_responses_ended(
    new_job, stops_elsewhere, tmp_path, has_generation_config
):
    if not has_generation_config:
        (tmp_path / "base/generation_config.json").unlink()
    export = new_job(stops_elsewhere, checkpoint={"everySteps": 25}).run().path / "model"

    tokenizer, model = AutoTokenizer.from_pretrained(export), AutoModelForCausalLM.from_pretrained(export)
    chat = [{"role": "user", "content": "red"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    written = model.generate(**prompt, max_new_tokens=12)[0, prompt["input_ids"].shape[1] :]
    assert tokenizer.decode(written) == "cat<|end|>"
    assert model.generation_config.eos_token_id == [0, 1]


def test_an_adapter_says_which_token_to_stop_at(new_job, stops_elsewhere):
    run = new_job(stops_elsewhere, lora={}, training={"epochs": 1}).run()

    assert (
        "end with <|end|> (token 1), at which the base model does not stop"
        in run.events("warning")[-1]["message"]
    )


TEXT = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT |= {"num_key_value_heads": 2, "head_dim": 16, "vocab_size": 330, "eos_token_id": 1}
VISION = {"hidden_size": 16, "intermediate_size": 16}
MULTIMODAL = {
    "gemma3": ({}, {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32, "patch_size": 2}),
    "qwen3_5": (
        {"layer_types": ["linear_attention", "full_attention"]}
        | dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 8)
        | dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
        {"depth": 1, "num_heads": 2, "out_hidden_size": 32, "num_position_embeddings": 16},
    ),
}


@pytest.mark.parametrize("architecture", MULTIMODAL)
def test_a_multimodal_model_is_exported_whole(new_job, tmp_path, architecture):
    text, vision = MULTIMODAL[architecture]
    config = AutoConfig.for_model(architecture, text_config=TEXT | text, vision_config=VISION | vision)
    AutoModelForImageTextToText.from_config(config).save_pretrained(base := tmp_path / "base")
    tiny.build_tokenizer().save_pretrained(base)
    (base / "preprocessor_config.json").write_text('{"size": 32}')
    (base / "chat_template.json").write_text('{"chat_template": "of the processor"}')
    (tmp_path / "chat.jinja").write_text(TEMPLATE)
    model = {"name": str(base), "chatTemplate": "chat.jinja"}
    lora = {"targets": ["q_proj", "up_proj"], "extraModules": ["input_layernorm"]}
    run = new_job(model=model, lora=lora, export={"merge": True}).run()

    merged, adapter = run.path / "merged", run.path / "model"
    assert load_file(merged / "model.safetensors").keys() == load_file(base / "model.safetensors").keys()
    for folder in (merged, adapter):
        assert (folder / "preprocessor_config.json").read_text() == '{"size": 32}'
        assert json.loads((folder / "chat_template.json").read_text()) == {"chat_template": TEMPLATE}
    for kind in (AutoModelForImageTextToText, AutoModelForCausalLM):
        with warnings.catch_warnings(action="ignore"):  # Of the names for the other kind.
            adapted = PeftModel.from_pretrained(kind.from_pretrained(base), adapter)
        for each in (adapted, kind.from_pretrained(merged)):
            loss = plain.mean_loss(each, plain.examples(run, "eval"))
            assert loss == pytest.approx(run.metrics()[-1]["evalLoss"], abs=1e-4)

    again = new_job(model=model, lora=lora, startFrom={"adapter": str(adapter)}, evaluation={"atStart": True})
    assert again.run().metrics()[0]["evalLoss"] == pytest.approx(run.metrics()[-1]["evalLoss"], abs=1e-5)


@pytest.mark.skipif(not stock.NAMES, reason="`make test` installs TRL's templates")
@pytest.mark.parametrize("stops", [["</s>"], ["<|return|>", "<|call|>"]], ids=["base", "tuned"])
def test_a_model_that_closes_its_reasoning_goes_on_to_answer(new_job, model_of, tmp_path, stops):
    tokenizer = stock.tokenizer_of("gptoss")
    ids = tokenizer.convert_tokens_to_ids(stops)
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 1024}
    tokenizer.save_pretrained(base := shutil.copytree(model_of(eos_token_id=ids, **sizes), tmp_path / "base"))
    asked, answer = CHAT[0] | {"content": "red"}, CHAT[1] | {"thinking": "fox"}
    (tmp_path / "rows.jsonl").write_text(json.dumps({"messages": [asked, answer] * 2}))
    data, training = {"train": "rows.jsonl", "eval": None}, {"epochs": 80, "learningRate": 0.01}
    run = new_job(
        model={"name": str(base)}, data=data, training=training, checkpoint={"everySteps": 80}
    ).run()

    model, first = AutoModelForCausalLM.from_pretrained(run.path / "model"), plain.examples(run)[0]
    prompt = torch.tensor([first.tokens[: first.trained.index(True)]])
    written = tokenizer.decode(model.generate(prompt, max_new_tokens=80)[0, prompt.shape[1] :])
    assert written.startswith("<|channel|>analysis<|message|>fox<|end|>")
    assert written.endswith("<|channel|>final<|message|>dog<|return|>")
    assert set(tokenizer.convert_ids_to_tokens(model.generation_config.eos_token_id)) == {
        *stops,
        "<|return|>",
    }
