"""A user's mistake gets one message with the field and the fix, exit status 2, and no restart."""

import os

import pytest
import torch

from tests.forked import Forked
from tests.pages import Page
from tests.runs import steadytune


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"training": {"learningrate": 1}},
            "spec.training.learningrate: unknown field. Did you mean learningRate?",
        ),
        ({"nodes": 0}, "spec.nodes: must be greater than or equal to 1, not 0."),
        ({"data": {"train": "nothing.jsonl"}}, "spec.data.train: {home}/nothing.jsonl does not exist."),
        ({"model": {"name": "./nothing"}}, "spec.model.name: {home}/nothing is not a folder."),
        ({"model": {"name": "faults"}}, "spec.model.name: faults has no config.json."),
        (
            {"model": {"chatTemplate": "chat.jinja"}},
            "spec.model.chatTemplate: {home}/chat.jinja is not a file.",
        ),
        ({"suspend": True}, "spec.suspend is true"),
    ],
)
def test_what_can_be_seen_at_once_creates_nothing(new_run, changes, message):
    run = new_run(**changes).start().finish(2)

    (line,) = run.stderr.splitlines()
    assert line.startswith(f"error: {message.format(home=run.home)}")
    assert not run.path.exists()


def test_a_target_that_matches_nothing_can_be_mended_in_the_same_folder(new_run):
    run = new_run(nodes=1, lora={"targets": ["q_proj", "v_prog"]}).start().finish(2)

    assert run.stderr.splitlines()[-1].startswith(
        "error: spec.lora.targets: v_prog matches no layer of the model. Did you mean v_proj"
    )
    assert run.stderr.count("v_prog") == 1
    assert len(list(run.path.glob("attempts/*"))) == 1
    page = Page.of(run.path)
    assert page.state == "Failed"
    assert "v_prog matches no layer" in page.text("Failures")

    Forked(run.path, run.spec).run(lora={"targets": ["q_proj", "v_proj"]}, training={"epochs": 1})
    assert len(list(run.path.glob("tokens/train-*"))) == 1


def test_a_hub_model_that_cannot_be_had(new_run, tmp_path):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "cache")}
    run = new_run(nodes=1, model={"name": "models/tiny"}, environment=offline).start().finish(2)

    assert f"spec.model.name: there is no folder {run.home}/models/tiny, and the hub" in run.stderr


def test_a_folder_with_somebody_elses_model_is_refused(new_run):
    run = new_run()
    (run.path / "model").mkdir(parents=True)
    run.start().finish(2)

    assert "would overwrite its model" in run.stderr
    assert [path.name for path in run.path.iterdir()] == ["model"]


def test_an_unwritable_folder(new_run, tmp_path):
    parent = tmp_path / "parent"
    parent.touch() if os.geteuid() == 0 else parent.mkdir(0o555)  # Modes do not stop root.
    run = new_run(output=parent / "run").start().finish(2)

    assert run.stderr.startswith(f"error: --output: user {os.getuid()} cannot write to {run.path}")


@pytest.mark.parametrize("command", ["checkpoints", "report"])
def test_a_folder_that_is_no_run(tmp_path, command):
    result = steadytune(command, tmp_path)

    assert (result.returncode, result.stdout) == (2, "")
    assert "is not a run folder" in result.stderr


@pytest.mark.skipif(torch.backends.cuda.is_built(), reason="needs a torch without CUDA")
def test_a_job_that_asks_for_gpus_does_not_train_on_the_cpu(new_run):
    run = new_run(nodes=1, resources={"limits": {"nvidia.com/gpu": 1}})
    del run.environment["CUDA_VISIBLE_DEVICES"]
    run.start().finish(2)

    assert "asks for GPUs, but this torch is built for CPUs only" in run.stderr
    assert run.events("start") == []
