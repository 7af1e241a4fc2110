"""The model cache, filled by real processes from a stand-in hub."""

import json
import os

import pytest

from steadytune.spec import Model
from steadytune.store import files
from steadytune_trainer.model.base import source
from tests import faultfs
from tests.runs import wait_for
from tests.standins import Hub
from tests.trainer.hub.pods import FETCH, NEEDED, OTHERS, WEIGHTS, content, folder_of, until_said


@pytest.fixture
def mount(tmp_path, pods):
    """It has no symbolic links."""
    if not faultfs.available():
        pytest.skip("needs FUSE")
    with faultfs.mounted(tmp_path / "fuse") as mount:
        pods.cache = mount.path / "cache"
        yield mount


def copies_of_weights(folder):
    stored = [path for path in folder.rglob("*") if path.is_file() and not path.is_symlink()]
    return sum(path.stat().st_size for path in stored) / len(NEEDED[WEIGHTS])


def test_jobs_that_start_together_download_once_and_a_restart_needs_no_hub(hub, pods):
    hub.flowing.clear()
    first = pods.start()
    until_said(first, "Downloading team/model: 10.5 MB of 12.0 MB.")
    second = pods.start()
    until_said(second, "Waiting for another download of team/model:")
    hub.flowing.set()

    folder = folder_of(first)
    assert folder_of(second) == folder
    assert (folder.name, content(folder)) == (Hub.COMMIT, NEEDED)
    asked = len(hub.requests)
    assert pods.fetch(Hub.COMMIT) == folder
    assert len(hub.requests) == asked
    hub.down = True
    assert pods.fetch() == folder
    assert hub.downloads() == sorted(NEEDED)


def test_a_killed_download_never_looks_whole_and_leaves_nothing_behind(hub, pods):
    hub.flowing.clear()
    killed = pods.start()
    until_said(killed, "10.5 MB of 12.0 MB")
    wait_for(lambda: len(list(pods.cache.glob("hub/*/snapshots/*/*.json"))) == 2, "the small files")
    killed.kill()
    hub.flowing.set()

    assert "The cache lacks files of team/model" in pods.refusal(Hub.COMMIT, HF_HUB_OFFLINE="1")
    assert content(pods.fetch()) == NEEDED
    assert hub.downloads() == sorted([*NEEDED, WEIGHTS])
    assert copies_of_weights(pods.cache) == pytest.approx(1, abs=0.01)


def test_a_volume_without_links_rename_or_chmod_stores_the_model_once(hub, pods, mount):
    mount.set(rename=["*", "ENOSYS"], chmod=["*", "EPERM"])

    assert content(pods.fetch()) == NEEDED
    assert "rename" in mount.struck()
    assert hub.downloads() == sorted(NEEDED)
    assert copies_of_weights(mount.backing) == pytest.approx(1, abs=0.01)


def test_a_rank_waits_for_files_that_the_volume_shows_late(hub, pods, mount):
    folder = pods.fetch()
    assert copies_of_weights(mount.backing) == pytest.approx(1, abs=0.01)
    asked = len(hub.requests)
    mount.set(unlisted="*.safetensors")

    late = pods.start(Hub.COMMIT)
    until_said(late, "Waiting for the volume to show the files of team/model.")
    mount.set()

    assert folder_of(late) == folder
    assert len(hub.requests) == asked


def test_a_file_that_was_cut_short_is_fetched_again(hub, pods):
    folder = pods.fetch()
    os.truncate(folder / WEIGHTS, 5)
    (inventory,) = pods.cache.glob("hub/*/.steadytune-*.json")
    inventory.write_text(json.dumps(json.loads(inventory.read_text()) | {"time": 0}))

    assert content(pods.fetch(Hub.COMMIT)) == NEEDED
    assert hub.downloads() == sorted([*NEEDED, WEIGHTS])


def test_a_cache_that_another_tool_filled_works_offline_if_it_is_whole(hub, pods):
    hub.routes.add("tree")
    folder = folder_of(pods.python(f"import huggingface_hub as h; print(h.snapshot_download('{Hub.NAME}'))"))

    assert pods.fetch(HF_HUB_OFFLINE="1") == folder
    asked = len(hub.requests)
    assert pods.fetch(Hub.COMMIT) == folder
    assert len(hub.requests) == asked
    (folder / WEIGHTS).write_bytes(NEEDED[WEIGHTS][:100])
    assert "The cache lacks files" in pods.refusal(HF_HUB_OFFLINE="1")
    (folder / WEIGHTS).write_bytes(NEEDED[WEIGHTS])
    (folder / "tokenizer.json").unlink()
    assert "The cache lacks files" in pods.refusal(HF_HUB_OFFLINE="1")
    assert content(pods.fetch()) == NEEDED


def test_a_inventory_of_the_first_release_spares_the_hub(hub, pods):
    folder = pods.cache / "hub/models--team--model/snapshots" / Hub.COMMIT
    folder.mkdir(parents=True)
    for name, data in NEEDED.items():
        (folder / name).write_bytes(data)
    sizes = {name: len(data) for name, data in (NEEDED | OTHERS).items() if "/" not in name}
    inventory = {"sizes": sizes, "filled": list(NEEDED), "time": 1.5}
    (folder.parents[1] / f".steadytune-{Hub.COMMIT}.json").write_text(json.dumps(inventory))

    assert pods.fetch(Hub.COMMIT) == folder
    assert hub.requests == []
    pods.fetch(Hub.COMMIT, model={"trustRemoteCode": True})
    assert hub.downloads() == ["modeling.py"]


@pytest.mark.parametrize(
    ("access", "token", "words"),
    [
        ("gated", "hf_wrong", "team/model is gated, and the token given has no access"),
        ("private", "", "A private model needs a token"),
        ("gated", "hf_revoked", "the hub refuses access to team/model (status 401)"),
    ],
)
def test_a_refusal_names_the_token_secret_and_not_the_token(hub, pods, access, token, words):
    hub.access = access

    message = pods.refusal(HF_TOKEN=token)

    assert message.startswith("BadModel: spec.model.name:")
    assert words in message
    assert "spec.model.tokenSecret" in message
    assert "hf_" not in message


def test_a_new_run_needs_its_own_access_to_a_cached_gated_model(hub, pods):
    hub.access = "gated"
    folder = pods.fetch(HF_TOKEN=Hub.TOKEN)

    assert "team/model is gated, and no token is given" in pods.refusal()
    assert pods.fetch(Hub.COMMIT) == folder


def test_an_unknown_revision(pods):
    assert "spec.model.revision: team/model has no revision v2." in pods.refusal(model={"revision": "v2"})


def test_weights_and_code_are_downloaded_only_when_asked_for(hub, pods):
    pods.fetch(weights=False)
    assert hub.downloads() == ["config.json", "tokenizer.json"]

    folder = pods.fetch(model={"trustRemoteCode": True})

    assert hub.downloads() == sorted([*NEEDED, "modeling.py"])
    assert content(folder, code=True) == NEEDED | {"modeling.py": b"pass"}
    assert content(folder) == NEEDED


def test_code_that_no_auto_map_names_is_no_part_of_a_model(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "convert.py").touch()

    assert content(tmp_path, code=True) == {"config.json": b"{}"}
    assert source.fetch(Model(name="."), tmp_path, None, weights=False) == (tmp_path, None)


def test_a_cache_on_smb_is_filled(pods, mount):
    mount.set(mandatory_locks=True)

    waiting = [pods.start(HF_HOME=str(mount.path)) for _ in range(2)]

    assert [content(folder_of(each)) for each in waiting] == [NEEDED] * 2


def test_a_lock_that_outlives_its_machine_is_not_waited_for(pods):
    (repository := pods.cache / "hub/models--team--model").mkdir(parents=True)
    impatient = "from steadytune_trainer.hub import cache; cache.ABANDONED_SECONDS = 1"
    with (repository / f".steadytune-{Hub.COMMIT}.lock").open("w") as lock:
        assert files.try_lock(lock.fileno())
        fetching = pods.python(impatient + FETCH, json.dumps([{"name": Hub.NAME}, None, True, []]))

        until_said(fetching, "Waiting for another download")
        assert content(folder_of(fetching)) == NEEDED


def test_a_processors_files_are_fetched_but_are_no_part_of_the_model(hub, pods):
    hub.files["preprocessor_config.json"] = b"{}"

    folder = pods.fetch()

    assert (folder / "preprocessor_config.json").exists()
    assert content(folder) == NEEDED
