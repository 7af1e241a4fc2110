"""Publishing to a stand-in for the hub, and to places that are none."""

import base64
import json
from functools import partial

import pytest
from huggingface_hub import constants

from steadytune.errors import BadInput
from tests.standins import StandIn, status

TOKEN = "hf_writer"


class WritableHub(StandIn):
    def __init__(self):
        super().__init__()
        self.files, self.private, self.commits = {"README.md": b"mine", "old.safetensors": b""}, None, 0

    def answer(self, request):
        if request.headers.get("Authorization") != f"Bearer {TOKEN}":
            return request.reply({}, 403)
        if request.route == "/api/repos/create":
            asked = json.loads(request.body)
            self.private = asked.get("private") or asked.get("visibility") == "private"
            return request.reply({"url": f"{self.url}/team/bot"})
        if "/tree/" in request.route:
            return request.reply(
                [{"type": "file", "path": name, "size": 0, "oid": "0"} for name in self.files]
            )
        if "/preupload/" in request.route:
            asked = json.loads(request.body)["files"]
            return request.reply(
                {"files": [n | {"uploadMode": "regular", "shouldIgnore": False} for n in asked]}
            )
        if "/commit/" in request.route:
            self.commits += 1
            for line in map(json.loads, request.body.splitlines()):
                if line["key"] == "file":
                    self.files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                elif line["key"] == "deletedFile":
                    del self.files[line["value"]["path"]]
            return request.reply({"commitUrl": f"{self.url}/team/bot/commit/1", "commitOid": "1"})
        return request.reply({})


def use(url, token):
    import os

    os.environ |= {"HF_TOKEN": token, "NO_PROXY": "127.0.0.1"}
    constants.ENDPOINT, constants.HF_HUB_OFFLINE = url, False


def test_a_job_publishes_in_one_commit_that_is_retried(new_job):
    with WritableHub() as hub:
        hub.fail("POST */commit/*", [status(503, Retry_After=0)])
        run = new_job(lora={}, export={"merge": True, "publish": "hf://team/bot"})

        with pytest.raises(BadInput, match=r"refuses to write to team/bot \(status 403\)"):
            run.run(prepare=partial(use, hub.url, "hf_reader"))
        assert run.metrics() == []
        run.run(prepare=partial(use, hub.url, TOKEN))

    merged = {path.name: path.read_bytes() for path in (run.path / "merged").iterdir()}
    assert (hub.files, hub.commits, hub.private) == (merged | {"README.md": b"mine"}, 1, True)


@pytest.mark.parametrize("address", ["gs://bucket/model", "s3://key:hunter2@bucket/model", "hf://name"])
def test_any_other_address_is_refused_and_makes_no_folder(new_job, command, tmp_path, monkeypatch, address):
    run = new_job().run()
    monkeypatch.chdir(tmp_path)

    result = command("export", run.path, "--output", address)

    assert (result.status, result.err.startswith("error: --output: write s3://")) == (2, True)
    assert "hunter2" not in result.err
    assert list(tmp_path.iterdir()) == [run.path]
