"""The habits of gcsfuse, SMB and Mountpoint for S3, played by a FUSE mount."""

import os

import pytest

from steadytune.errors import BadInput
from steadytune.store import logs
from steadytune.store.attempts import Claim
from steadytune.store.folder import RunFolder
from steadytune.store.hold import FolderBusy, hold
from steadytune_trainer.export import publish
from tests import plain
from tests.forked import Forked
from tests.runs import wait_for


def test_an_export_is_copied_where_a_folder_cannot_be_renamed(mount, small_spec):
    mount.set(rename=["*/model", "EMFILE"])

    run = Forked(mount.path / "run", small_spec).run().run(training={"epochs": 3})

    assert (run.details("export", "step"), run.events("saveFailed")) == ([4, 6], [])
    assert mount.struck() == {"rename"}
    plain.load_export(run)


def retry_at_once():
    publish.RETRY_SECONDS = 0


def test_an_export_that_the_volume_refuses_ends_the_job(mount, small_spec):
    mount.set(rename=["*/model", "EACCES"])
    run = Forked(mount.path / "run", small_spec)

    with pytest.raises(BadInput, match=r"refuses the export: Permission denied.*The last step is kept"):
        run.run(prepare=retry_at_once)
    assert len(run.events("saveFailed")) == 2
    mount.set()
    assert run.run().details("export", "step") == [4]


@pytest.mark.parametrize("error", ["EPERM", "EINVAL"])
def test_a_volume_that_cannot_append_is_refused_at_once(mount, new_run, error):
    mount.set(append=["*", error])

    run = new_run(mount=mount).start().finish(2)

    assert "cannot append to a file" in run.stderr
    assert not (run.path / "attempts").exists()


def test_under_smb_a_second_job_waits_for_the_first(mount):
    mount.set(mandatory_locks=True)
    first = hold(folder := RunFolder(mount.path), "a", "path")

    with pytest.raises(FolderBusy):
        hold(folder, "b", "path")
    os.close(first)
    os.close(hold(folder, "b", "path"))


def test_a_log_says_once_that_it_cannot_be_written(mount):
    (claim := Claim(RunFolder(mount.path), 1)).take("job")
    log = logs.Log.rebuild(claim, claim.folder.metrics, [], (warnings := []).append)
    mount.set(write=["*", "ENOSPC"])
    log.append({"step": 1})

    for _ in range(3):
        wait_for(mount.struck, "another try")
    mount.set()
    log.sync()
    log.close()

    assert [each.partition(",")[0] for each in warnings] == ["metrics.jsonl cannot be written"]
    assert logs.read_log(claim.folder.metrics, logs.is_metrics).lines == [{"step": 1}]
