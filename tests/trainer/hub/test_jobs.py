"""What jobs and commands make of a hub model."""

import json
import shutil
from functools import partial

import pytest
from huggingface_hub import constants

from steadytune.errors import BadInput
from steadytune.store.folder import RunFolder
from steadytune.store.record import read_record
from steadytune_trainer import cli
from tests import tiny
from tests.forked import Forked
from tests.standins import Hub


def use_cache(path):
    constants.HF_HUB_CACHE, constants.HF_HUB_OFFLINE = str(path), True


@pytest.fixture
def cached(base_spec, tmp_path):
    folder = tmp_path / "cache/models--team--model/snapshots" / Hub.COMMIT
    shutil.copytree(base_spec["model"]["name"], folder)
    config = json.loads((folder / "config.json").read_text()) | {"auto_map": {"AutoModel": "modeling.Model"}}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture
def train(base_spec, cached, tmp_path):
    spec = base_spec | {"model": {"name": Hub.NAME, "revision": Hub.COMMIT}, "nodes": 1}
    return partial(Forked(tmp_path / "run", spec).run, prepare=partial(use_cache, tmp_path / "cache"))


def test_a_run_resumes_after_the_cache_has_gained_files_but_not_with_new_code(cached, train):
    train(training={"epochs": 1})
    (cached / "vocab.json").write_text("{}")
    (cached / "modeling.py").touch()

    run = train(training={"epochs": 2})

    assert run.details("start", "step") == [0, 6]
    assert "vocab.json" not in read_record(RunFolder(run.path)).model.files
    with pytest.raises(BadInput, match=r"differs in modeling\.py"):
        train(training={"epochs": 3}, model={"trustRemoteCode": True})


def test_the_commands_show_the_wait_and_then_the_fix(hub, train, tmp_path, monkeypatch, capsys):
    run = train(training={"epochs": 1})
    job = tiny.write_job(tmp_path / "job.yaml", run.spec)
    hub.down = True
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
    settings = {"ENDPOINT": hub.url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_OFFLINE": False}
    for name, value in (settings | {"HF_HUB_CACHE": str(tmp_path / "empty")}).items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setenv("STEADYTUNE_HUB_RETRY_SECONDS", "1")
    monkeypatch.setenv("HF_TOKEN", Hub.TOKEN)

    for command in (["validate", job], ["preview", job], ["export", run.path, "--output", tmp_path / "out"]):
        assert cli.main(list(map(str, command))) == cli.FAILED
        wait, *_, error = capsys.readouterr().err.splitlines()
        assert wait == "Fetching team/model: 127.0.0.1 answered 503 Service Unavailable. Trying again in 1s."
        assert error.startswith("error: ")
        assert "Try again later" in error
