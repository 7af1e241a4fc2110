"""`steadytune export`, and the export at a run's end."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer, GenerationConfig

from steadytune.store import checkpoints
from steadytune.store.folder import RunFolder
from steadytune.store.record import read_record
from steadytune_trainer.export.write import ExportRequest
from tests import plain, tiny
from tests.forked import Forked
from tests.runs import merged

TEMPLATE = tiny.CHAT_TEMPLATE.replace("{{ message.role }}", "{{ message.role }}:")


@pytest.fixture(scope="module")
def project(once, small_spec):
    """A folder with a model, a template and a LoRA run, all named by relative paths."""
    spec = merged(small_spec, {"model": {"name": "base", "chatTemplate": "chat.jinja"}, "lora": {"rank": 2}})

    def build(home):
        shutil.copytree(small_spec["model"]["name"], home / "base")
        GenerationConfig(do_sample=True, temperature=0.25, eos_token_id=1).save_pretrained(home / "base")
        (home / "chat.jinja").write_text(TEMPLATE)
        Forked(home / "run", spec).run(nodes=2)

    return once("project", build)


@pytest.mark.parametrize("merge", [False, True])
def test_any_step_is_exported_with_all_that_serving_needs(project, tmp_path, command, merge):
    moved = shutil.copytree(project, tmp_path / "moved", ignore=shutil.ignore_patterns("chat.jinja"))
    run = Forked(moved / "run", {"model": {"name": moved / "base"}})
    arguments = ["export", run.path, "--output", tmp_path / "out", "--step", 2, *["--merge"] * merge]

    result = command(*arguments)

    assert (result.status, result.err) == (0, "")
    assert result.out.startswith("Merged model of step 2 (" if merge else "Adapter of step 2 (")
    loss = plain.mean_loss(plain.load_export(run, tmp_path / "out"), plain.examples(run, "eval"))
    assert loss == pytest.approx(run.metrics()[1]["evalLoss"], abs=1e-5)
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == TEMPLATE
    assert GenerationConfig.from_pretrained(tmp_path / "out").temperature == 0.25
    assert sorted(path.name for path in tmp_path.iterdir()) == ["moved", "out"]
    assert command(*arguments).out == result.out


def test_the_last_step_is_what_the_run_exported(project, tmp_path, command):
    command("export", project / "run", "--output", tmp_path)

    ours, theirs = (
        {p.name: p.read_bytes() for p in each.iterdir()} for each in (tmp_path, project / "run/model")
    )
    assert ours == theirs


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--step", 3], "has no checkpoint at step 3. Steps with a checkpoint: 2, 4."),
        (["--precision", "bf16"], "an adapter stays in fp32"),
        (["--model", "elsewhere"], "elsewhere is not the base model that this run began with (base)"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(project, tmp_path, command, arguments, message):
    result = command("export", project / "run", "--output", tmp_path / "out", *arguments)

    assert (result.status, list(tmp_path.iterdir())) == (2, [])
    assert message in result.err


def test_other_files_are_not_overwritten_and_other_weights_not_merged(project, tmp_path, command):
    base = shutil.copytree(project / "base", tmp_path / "base")
    assert "is not an empty folder" in command("export", project / "run", "--output", base).err

    tiny.flip_bit(base / "model.safetensors")
    result = command("export", project / "run", "--output", tmp_path / "out", "--merge", "--model", base)
    assert "differs in model.safetensors" in result.err


def test_experts_are_exported_as_the_base_model_stores_them_in_files_of_bounded_size(
    new_job, model_of, tmp_path, monkeypatch
):
    monkeypatch.setattr("steadytune_trainer.export.write.FILE_BYTES", 100_000)
    base = Path(model_of("mixtral"))
    run = new_job(model={"name": str(base)}, training={"precision": "bf16"}).run()
    folder = RunFolder(run.path)
    export = ExportRequest(
        read_record(folder), checkpoints.committed(folder)[-1], merge=False, precision="auto"
    )
    export.write(tmp_path / "split", base, lambda _: None)

    parts = {path.name: load_file(path) for path in (tmp_path / "split").glob("*.safetensors")}
    index = json.loads((tmp_path / "split/model.safetensors.index.json").read_text())
    assert index["weight_map"] == {name: file for file, tensors in parts.items() for name in tensors}
    assert index["weight_map"].keys() == load_file(base / "model.safetensors").keys()
    assert len(parts) > 2
    assert all(sum(each.nbytes for each in part.values()) <= 100_000 for part in parts.values())
    assert {each.dtype for part in parts.values() for each in part.values()} == {torch.bfloat16}
    split, whole = (plain.load(each).state_dict() for each in (tmp_path / "split", run.path / "model"))
    torch.testing.assert_close(split, whole, rtol=0, atol=0)


@pytest.mark.parametrize("saving", [True, False])
def test_a_kill_during_the_export_redoes_only_the_export(new_job, saving):
    whole, run = (new_job(checkpoint={"enabled": saving}) for _ in "ab")
    times = [line["time"] for line in run.run({("exporting", 4): "kill"}).metrics()]
    assert not (run.path / "model").exists()
    run.run({("forward", step): "stop" for step in range(5)}, nodes=2)

    assert [line["time"] for line in run.metrics()] == times
    assert len(run.events("plan")) == 1
    assert not list(run.path.glob("attempts/*/scratch"))
    run.assert_same_result(whole.run())


def test_with_saves_and_the_export_off_no_weight_is_written(new_job):
    run = new_job(checkpoint={"enabled": False}, export={"enabled": False}).run()

    assert len(run.metrics()) == 4
    assert not list(run.path.rglob("*.safetensors"))


@pytest.mark.parametrize("tied", [True, False])
def test_extra_modules_are_trained_beside_the_adapter(new_job, model_of, tied):
    run = new_job(
        model={"name": model_of(tie_word_embeddings=tied)},
        lora={"rank": 2, "extraModules": ["lm_head", "model.norm"]},
        export={"merge": True},
        training={"tensorParallel": 2},
        nodes=2,
    ).run()

    _, expected = plain.train(run)
    plain.assert_same_losses(run.metrics(), expected)
    saved = json.loads((run.checkpoints()[-1] / "manifest.json").read_text())["tensors"]
    assert {name for name in saved if "lora_" not in name and not name.startswith("optimizer.")} == {
        "model.embed_tokens.weight" if tied else "lm_head.weight",
        "model.norm.weight",
    }
    for folder in ("model", "merged"):
        loss = plain.mean_loss(plain.load_export(run, folder), plain.examples(run, "eval"))
        assert loss == pytest.approx(run.metrics()[-1]["evalLoss"], abs=1e-5)


@pytest.mark.parametrize(
    ("architecture", "lora"),
    [
        ("llama", {"targets": ["embed_tokens", "lm_head", "q_proj"]}),
        ("mixtral", {"targets": ["q_proj", "gate_up_proj", "down_proj"]}),
        ("mixtral", {"dropout": 1e-9}),
        ("llama", {"extraModules": ["down_proj"]}),
    ],
)
def test_unusual_targets_survive_the_export_and_the_merge(new_job, model_of, architecture, lora):
    run = new_job(
        model={"name": model_of(architecture)}, lora={"rank": 2} | lora, export={"merge": True}, nodes=2
    )
    run.run()

    for folder in ("model", "merged"):
        model = plain.load_export(run, folder, quietly=False).eval()
        assert plain.mean_loss(model, plain.examples(run, "eval")) == pytest.approx(
            run.metrics()[-1]["evalLoss"], abs=1e-5
        )
