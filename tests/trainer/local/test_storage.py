"""Damaged checkpoints, and volumes that fill up, hang, lag or lack operations."""

import shutil

import pytest

from tests import tiny
from tests.runs import steadytune

pytestmark = pytest.mark.long

SHARD = "shard-00001-of-00002.safetensors"
SHARDS = "*/shard-*"
NO_MEMORY = {"memory": {"enabled": False}}


def truncate(path):
    path.write_bytes(path.read_bytes()[:-100])


def test_a_restart_in_place_reads_no_weights_and_no_checkpoint(new_run, base_spec, mount):
    shutil.copytree(base_spec["model"]["name"], mount.backing / "model")
    run = new_run(nodes=1, lora={}, model={"name": str(mount.path / "model")}, mount=mount)
    gates = [run.faults.add("gate", 0, step) for step in (6, 7)]
    run.start().reach(gates[0])
    run.committed(4)
    mount.set(bytes_per_second=1e9)
    run.worker(0).kill()
    run.reach(gates[1])

    assert run.details("start", "step", "source")[1] == (4, "memory")
    read = {path for _, path, _ in mount.reads()}
    assert "/run/run.json" in read
    assert [path for path in read if path.endswith(".safetensors") or "/checkpoints/" in path] == []


def test_damaged_checkpoints_are_skipped_with_a_warning(new_run, undisturbed):
    damages = {
        2: (lambda path: tiny.flip_bit(path / SHARD), "does not match its hash"),
        3: (lambda path: truncate(path / SHARD), "bytes, not"),
        4: (lambda path: (path / SHARD).unlink(), f"{SHARD} is missing"),
        5: (lambda path: shutil.copy(path / SHARD, path / "copy.safetensors"), "is not in the manifest"),
        6: (lambda path: tiny.flip_bit(path / "manifest.json", -6), "manifest.json"),
        7: (lambda path: truncate(path / "manifest.json"), "manifest.json is cut short"),
        8: (lambda path: (path / "manifest.json").unlink(), "manifest.json is missing"),
    }
    run = new_run(checkpoint={"everySteps": 1, "keepLast": 10} | NO_MEMORY)
    gate = run.faults.add("gate", 0, step=9)
    run.start().reach(gate)
    run.committed(8)
    for path, (damage, _) in zip(run.checkpoints()[1:], damages.values(), strict=True):
        damage(path)
    run.worker(0).kill()
    run.finish()

    assert run.details("start", "step") == [0, 1]
    assert run.details("damaged", "step") == sorted(damages, reverse=True)
    for event in run.events("damaged"):
        assert damages[event["details"]["step"]][1] in event["message"]
        assert event["message"] in run.stderr
    run.assert_same_result(undisturbed())
    assert steadytune("checkpoints", run.path, "--verify").returncode == 0


def test_with_no_intact_checkpoint_the_job_fails_and_keeps_them_all(new_run, undisturbed):
    run = new_run(nodes=1)
    shutil.copytree(undisturbed().path, run.path)
    for path in run.checkpoints():
        tiny.flip_bit(path / SHARD)
    run.start().finish(2)

    assert "none is intact" in run.stderr
    assert len(run.checkpoints()) == 3
    run.assert_same_result(undisturbed())


def test_failing_saves_keep_training_and_heal(mount, new_run, undisturbed):
    run = new_run(mount=mount, checkpoint={"everySteps": 2, "keepLast": 1}, recovery={"hangTimeout": "6s"})
    gates = {step: run.faults.add("gate", 0, step=step, untilStop=False) for step in (3, 5, 7, 11, 17)}
    run.start()

    def at(step, failed_step, **rules):
        run.reach(gates[step])
        if failed_step:
            run.until(
                lambda: failed_step in run.details("saveFailed", "step"), f"the save of {failed_step} failed"
            )
            assert [each.name for each in run.checkpoints()] == ["step-00000002-attempt-0001"]
        mount.set(**rules)
        gates[step].unlink()

    run.committed(2)
    at(3, None, write=["*", "ENOSPC"])
    # The log is on the full disk too, so only the terminal can tell.
    run.until(lambda: "No space left on device" in run.stderr, "the full disk was reported")
    at(5, None, write=[f"*/{SHARD}", "EIO"])
    run.until(lambda: "Input/output error" in str(run.events("saveFailed")), "the I/O error was logged")
    at(7, 6, write=[f"*/{SHARD}", "stuck"])
    at(11, 8)
    run.reach(gates[17])
    run.committed(16)
    at(17, None, write=[SHARDS, "EDQUOT"])
    run.until(lambda: run.details("saveFailed", "step").count(18) >= 2, "the last save was tried again")
    mount.set(write=["*/adapter_model.safetensors", "ENOSPC"])
    run.until(lambda: "The export failed" in run.stderr, "the export was refused")
    assert not (run.path / "model").exists()
    mount.set()
    run.finish()

    assert "The volume has not answered rank 1" in str(run.events("saveFailed"))
    assert run.events("failure") == []
    assert len(list(run.path.glob("checkpoints/*"))) == 1
    run.assert_same_result(undisturbed())


def test_a_restart_on_a_full_disk_waits_for_room(mount, new_run):
    run = new_run(
        mount=mount, nodes=1, training={"epochs": 1}, checkpoint=NO_MEMORY, recovery={"maxRestarts": 2}
    )
    gate = run.faults.add("gate", 0, step=5)
    run.start().reach(gate)
    run.committed(4)
    mount.set(write=["*", "ENOSPC"])
    run.worker(0).kill()
    run.until(lambda: "Waiting for the volume: No space left" in run.stderr, "the job waited")
    mount.set()
    run.finish()

    assert run.details("start", "step") == [0, 4]
    assert run.details("failure", "kind") == ["Crash", "Storage"]


@pytest.mark.parametrize("memory", [{}, NO_MEMORY], ids=["from memory", "without"])
def test_a_stop_behind_a_running_save_loses_no_step(mount, new_run, memory):
    run = new_run(mount=mount, checkpoint=memory)
    mount.set(write=[SHARDS, "stuck"])
    gate = run.faults.add("gate", 0, step=7)
    waiting = run.faults.add("gate", 0, step=7, phase="saving")
    run.start().reach(gate)
    assert run.checkpoints() == [], "training went on while step 4 was being written"
    run.process.terminate()
    run.reach(waiting)
    mount.set()
    run.finish(143)

    assert run.details("commit", "step") == [4, 7]


def test_a_mount_without_rename_chmod_or_direct_io(mount, new_run, undisturbed):
    mount.set(rename=["*", "ENOSYS"], chmod=["*", "EPERM"], no_direct=True)
    run = new_run(mount=mount)
    run.faults.add("kill", rank=1, step=11)
    run.start().finish()

    assert mount.struck() == {"rename", "no_direct"}
    run.assert_same_result(undisturbed())


def test_late_listings_and_busy_files_as_on_nfs(mount, new_run, undisturbed):
    run = new_run(mount=mount, checkpoint={"keepLast": 1} | NO_MEMORY)
    gates = [run.faults.add("gate", 0, step=step) for step in (9, 17)]
    mount.set(unlink=[SHARDS, "EBUSY"])
    run.start().reach(gates[0])
    run.committed(8)
    run.until(lambda: "unlink" in mount.struck(), "pruning met a busy file")

    mount.set(unlisted=f"*/step-00000008-*/{SHARD}")
    run.worker(0).kill()
    run.until(lambda: "unlisted" in mount.struck(), "the workers saw the incomplete listing")
    # Now the checkpoint's folder is not listed either, and only the driver's word says that it exists.
    mount.set(unlisted="*/step-00000008-attempt-0001")
    run.reach(gates[1])
    mount.set()
    gates[1].unlink()
    run.finish()

    assert run.details("start", "step") == [0, 8]
    assert run.events("damaged") == run.events("saveFailed") == []
    assert len(list(run.path.glob("checkpoints/*"))) == 1
    run.assert_same_result(undisturbed())
