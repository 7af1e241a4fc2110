"""A model that `from_pretrained` can fetch, we can fetch."""

import json
import re
import shutil

import pytest

from tests import tiny
from tests.standins import Hub, status
from tests.trainer.hub.pods import NEEDED, WEIGHTS, content, folder_of

pytestmark = pytest.mark.long

INDEX = "model.safetensors.index.json"
SHARDS = {"model-00001-of-00002.safetensors": b"one", "model-00002-of-00002.safetensors": b"two"}
SHARDED = {
    "config.json": b'{"auto_map": {"AutoModel": "modeling.Model"}}',
    "tokenizer.json": b"{}",
    "merges.txt": b"a b",
    INDEX: json.dumps({"weight_map": dict(zip("ab", SHARDS, strict=True))}).encode(),
    **SHARDS,
}
CODE = {"modeling.py": b"from .layers import Block", "layers.py": b"pass"}
UNREAD = {"model.fp16.safetensors": b"half", "tokenizer_notes.json": b"{}", "vocab.json": b"{}"}
STOCK = f"""
from transformers import AutoModelForCausalLM, AutoTokenizer
AutoModelForCausalLM.from_pretrained("{Hub.NAME}"), AutoTokenizer.from_pretrained("{Hub.NAME}")
print("loaded")
"""


def kinds(requests):
    return {(method, re.sub("/(resolve|revision|tree)/.*", r"/\1", route)) for method, route in requests}


def test_beside_from_pretrained(hub, pods, tmp_path):
    model = tiny.build_model(tmp_path / "tiny")
    files = {path.name: path.read_bytes() for path in model.iterdir()}
    hub.files = files | {"vocab.json": b"{}", "README.md": b""}
    folder_of(pods.python(STOCK))
    stock = kinds(hub.requests)
    hub.requests.clear()

    # What it cached works with no hub, and a run that began so does not ask again.
    hub.down = True
    assert content(pods.fetch(HF_HUB_OFFLINE="1")).items() >= files.items()
    assert content(pods.fetch(Hub.COMMIT, recorded=files)).items() >= files.items()
    assert hub.requests == []

    hub.down = False
    shutil.rmtree(pods.cache)
    assert content(pods.fetch()) == files | {"vocab.json": b"{}"}
    resolve, info = f"/{Hub.NAME}/resolve", f"/api/models/{Hub.NAME}/revision"
    assert kinds(hub.requests) == {("HEAD", resolve), ("GET", resolve), ("GET", info)}
    assert kinds(hub.requests) - {("GET", info)} <= stock
    assert hub.downloads() == sorted([*files, "vocab.json"])


@pytest.mark.parametrize("serves", ["files and info", "files", "files of the branch"])
def test_shards_and_code_from_a_mirror(hub, pods, serves):
    hub.files = SHARDED | CODE | {"README.md": b"", "consolidated.safetensors": b"again"}
    if serves != "files and info":
        hub.routes.remove("info")
    if serves == "files of the branch":
        hub.revisions.remove(Hub.COMMIT)

    pods.fetch(weights=False)
    folder = pods.fetch(model={"trustRemoteCode": True})

    assert (folder.name, content(folder, code=True)) == (Hub.COMMIT, SHARDED | CODE)
    assert hub.downloads() == sorted(SHARDED | CODE)
    assert not any("/tree" in route for _, route in hub.requests)
    hub.requests.clear()
    assert pods.fetch(Hub.COMMIT, model={"trustRemoteCode": True}) == folder
    assert hub.requests == []


def test_a_mirror_may_lack_what_from_pretrained_does_not_read(hub, pods):
    hub.files, hub.withheld = SHARDED | UNREAD, {*UNREAD, max(SHARDS)}
    assert f"(it lacks {max(SHARDS)}). Set HF_ENDPOINT" in pods.refusal()

    hub.withheld = set(UNREAD)
    assert content(pods.fetch()) == SHARDED


def test_an_api_that_keeps_failing_is_done_without(hub, pods):
    hub.fail("GET /api/*", [status(500)] * 100)

    assert content(pods.fetch(STEADYTUNE_HUB_RETRY_SECONDS="1")) == NEEDED


def test_the_files_of_a_fingerprint_are_fetched_again_even_if_nothing_lists_them(hub, pods):
    hub.files |= UNREAD
    assert content(pods.fetch()) == NEEDED | UNREAD

    shutil.rmtree(pods.cache)
    hub.routes.remove("info")
    assert content(pods.fetch(Hub.COMMIT, recorded=NEEDED | UNREAD)) == NEEDED | UNREAD


def test_a_branch_that_moves_never_mixes_two_commits(hub, pods):
    hub.revisions.remove(Hub.COMMIT)
    hub.fail(f"HEAD */{WEIGHTS}", [status(200, X_Repo_Commit="a" * 40, ETag='"new"')])

    assert f"it has {WEIGHTS} of another commit" in pods.refusal()
