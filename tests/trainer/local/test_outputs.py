"""What a finished run leaves, as other tools and people read it."""

import json
import logging
import os
import re
import shutil
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from steadytune_trainer.model.kernels import nf4
from tests import tiny
from tests.forked import Forked
from tests.pages import Page
from tests.runs import Folder, parse_lines, steadytune

pytestmark = pytest.mark.long


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize(("recipe", "prefix"), [("full", ""), ("lora", "base_model.model.")])
def test_stock_torch_reads_a_checkpoint(undisturbed, recipe, prefix):
    run = undisturbed(recipe)
    reader = dcp.HuggingFaceStorageReader(str(run.checkpoints()[-1]))
    state = {
        name: torch.empty(each.size) for name, each in reader.read_metadata().state_dict_metadata.items()
    }
    dcp.load(state, storage_reader=reader)

    (file,) = run.path.glob("model/*.safetensors")
    exported = {name.removeprefix(prefix): tensor for name, tensor in load_file(file).items()}
    moments = {f"optimizer.{name}.{part}" for name in exported for part in ("step", "exp_avg", "exp_avg_sq")}
    assert state.keys() == exported.keys() | moments
    assert "lm_head.weight" not in state, "a tied head is stored once"
    for name, tensor in exported.items():
        assert torch.equal(state[name], tensor)
        assert state[f"optimizer.{name}.step"] == 18
        assert state[f"optimizer.{name}.exp_avg_sq"].max() > 0


def held_out_loss(model, tokenizer, path):
    total = count = 0
    for row in parse_lines(path.read_text()):
        prompt = f"<|start|>user\n{row['prompt']}<|end|>\n<|start|>assistant\n"
        asked, answer = tokenizer.encode(prompt), tokenizer.encode(row["completion"] + "<|end|>")
        loss = model(torch.tensor([asked + answer]), labels=torch.tensor([[-100] * len(asked) + answer])).loss
        total, count = total + loss.item() * len(answer), count + len(answer)
    return total / count


@pytest.mark.parametrize(
    ("recipe", "loader"), [("full", AutoModelForCausalLM), ("lora", AutoPeftModelForCausalLM)]
)
def test_stock_libraries_load_the_export_in_silence(undisturbed, base_spec, caplog, recipe, loader):
    run = undisturbed(recipe)
    nf4.kernels()  # Or PEFT imports bitsandbytes itself, which warns on some CPUs, whatever it loads.
    transformers.logging.enable_propagation()
    with warnings.catch_warnings(), caplog.at_level(logging.WARNING):
        warnings.simplefilter("error")
        model, tokenizer = (each.from_pretrained(run.path / "model") for each in (loader, AutoTokenizer))

    assert caplog.messages == []
    assert model.get_output_embeddings().weight is model.get_input_embeddings().weight
    loss = held_out_loss(model.eval(), tokenizer, run.path.parent.parent / "data" / "7.jsonl")
    assert loss == pytest.approx(run.metrics()[-1]["evalLoss"], abs=1e-5)


def test_the_run_folder(undisturbed):
    run = undisturbed()

    assert [line["step"] for line in run.metrics() if "evalLoss" in line] == [6, 12, 18]
    assert run.details("commit", "step") == [4, 8, 12, 16, 18]
    assert [each.name for each in run.checkpoints()] == [f"step-{n:08}-attempt-0001" for n in (12, 16, 18)]
    assert [worker["rank"] for worker in run.details("start", "workers")[0]] == [0, 1]
    assert json.loads((run.path / "run.json").read_text())["fingerprints"].keys() == {
        "model",
        "data",
        "recipe",
    }
    for path in filter(lambda each: each.is_file(), run.path.rglob("*")):
        assert str(run.path).encode() not in path.read_bytes(), path
        assert path.suffix in (
            "",
            ".json",
            ".jsonl",
            ".safetensors",
            ".arrow",
            ".jinja",
            ".steadytune",
            ".alive",
        )
        assert path.stat().st_mode == (run.path / "run.json").stat().st_mode, path


def test_the_summary_goes_to_stdout_and_its_times_add_up(undisturbed):
    run = undisturbed()
    result, times, place = (run.path.parent / "stdout").read_text().splitlines()

    last = run.metrics()[-1]
    losses = f"last loss {last['loss']:.4f}, evaluation loss {last['evalLoss']:.4f}"
    assert result == f"Succeeded at step 18: {losses}, 0 restarts."
    assert place == f"Adapter: {run.path / 'model'}"
    scale = {"ms": 0.001, "s": 1, "min": 60}
    total, *parts = (
        float(number) * scale[unit] for number, unit in re.findall(r"([\d.]+) (ms|s|min)\b", times)
    )
    assert sum(parts) == pytest.approx(total, rel=0.05, abs=0.35)
    assert re.findall(r"[(,] ?([a-z ]+) \d", times) == [
        *("training", "blocked by saves", "evaluating", "exporting", "starting")
    ]


def test_checkpoints_lists_and_verifies(undisturbed, tmp_path):
    run = Folder(shutil.copytree(undisturbed().path, tmp_path / "copy"))
    listed = json.loads(steadytune("checkpoints", run.path, "--verify", "--json", check=True).stdout)
    assert [(each["step"], each["path"], each["state"]) for each in listed] == [
        (step, str(path), "verified") for step, path in zip((12, 16, 18), run.checkpoints(), strict=True)
    ]

    tiny.flip_bit(next(run.checkpoints()[1].glob("*00001-of*")))
    assert steadytune("checkpoints", run.path).returncode == 0
    result = steadytune("checkpoints", run.path, "--verify")
    assert result.returncode == 1
    assert [line.split()[-2] for line in result.stdout.splitlines()] == [
        "STATE",
        "verified",
        "damaged",
        "verified",
    ]
    assert result.stderr == "Step 16 is damaged: shard-00001-of-00002.safetensors does not match its hash.\n"


def test_the_report_of_a_moved_run_needs_no_torch(undisturbed, tmp_path):
    run = Folder(shutil.copytree(undisturbed().path, tmp_path / "copy"))
    tiny.flip_bit(run.checkpoints()[0] / "manifest.json")

    result = steadytune("report", run.path, check=True, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})

    assert result.stdout == f"{run.path / 'report.html'}\n"
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert imported & {"pydantic", "torch", "numpy", "rich"} == {"pydantic"}
    page, last = Page((run.path / "report.html").read_text()), run.metrics()[-1]
    assert page.figures()["Loss"] == f"{last['loss']:.4f}"
    assert page.flaws == []
    assert [row[3].split(":")[0] for row in page.rows("Saves")] == ["Cannot be read", "Complete", "Complete"]
    assert "everySteps: 4" in page.text("Settings")


def test_preview_marks_what_is_trained(base_spec, tmp_path):
    (tmp_path / "rows.jsonl").write_text(json.dumps({"q": "[red]cat\x1b[2J", "a": "dog"}))
    data = {"train": "rows.jsonl", "columns": {"prompt": "q", "completion": "a"}}
    job = tiny.write_job(tmp_path / "job.yaml", base_spec | {"data": data})

    shown = steadytune("preview", job, check=True).stdout

    assert "<|start|>user\n[red]cat\\x1b[2J<|end|>\n<|start|>assistant\n«dog<|end|>»\n" in shown


def test_without_checkpoints_a_restart_begins_again_and_the_export_is_still_made(new_run, tmp_path):
    run = new_run(checkpoint={"enabled": False}, nodes=1, environment={"OMP_NUM_THREADS": "1"})
    run.faults.add("kill", rank=0, step=7)
    run.start().finish()

    assert run.details("start", "step") == [0, 0]
    assert [path.parent.name for path in run.path.rglob("*.safetensors")] == ["model"]
    run.assert_same_result(Forked(tmp_path / "whole", run.spec).run(checkpoint={"enabled": True}))
    assert "redone steps" in run.stdout

    page = Page.of(run.path)
    assert page.state == "Succeeded"
    assert [row[5:] for row in page.rows("Timeline")] == [
        [f"1 to {len(Folder(run.path / 'attempts/0001').metrics())}", "0", "Crash"],
        ["1 to 18", "0", "Finished"],
    ]
    assert "rank 0, pod node-0" in page.text("Failures")
    assert "killed by signal 9" in page.text("Failures")
    assert {"training", "redone steps", "recovering", "exporting"} <= page.split().keys()


def test_timed_saves_without_an_export(new_run):
    checkpoint = {"everySteps": None, "every": "1ms", "keepLast": 1, "keepEverySteps": 5}
    run = new_run(nodes=1, checkpoint=checkpoint, export={"enabled": False}).start().finish()

    assert run.details("commit", "step")[0] == 1
    assert [int(each.name.split("-")[1]) for each in run.checkpoints()] == [5, 10, 15, 18]
    assert not (run.path / "model").exists()
