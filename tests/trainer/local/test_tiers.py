"""Whole jobs restart from memory while the volume takes no shard at all."""

import psutil
import pytest

pytestmark = pytest.mark.long

EACH_STEP = {"everySteps": 100, "memory": {"everySteps": 1}}


def starts(run):
    return run.details("start", "step", "source")


def hold_writes(run, *ranks):
    return [run.faults.add("gate", rank, phase="write") for rank in ranks]


def test_crashes_and_a_drain_need_no_checkpoint(new_run, undisturbed):
    run = new_run(checkpoint=EACH_STEP | {"everySteps": 3}, recovery={"maxRestarts": 1})
    (write,) = hold_writes(run, 1)
    run.faults.add("kill", rank=1, step=5, phase="backward")
    waiting = run.faults.add("gate", 0, step=6, phase="saving")
    run.start().reach(waiting)
    run.until(lambda: len(run.metrics()) == 6, "the save of step 6 waited for that of step 3")
    (leader, other) = agents = [run.worker(rank).parent() for rank in (0, 1)]
    assert run.details("start", "agents")[1] == [
        {"node": n, "pid": each.pid} for n, each in enumerate(agents)
    ]
    leader.terminate()
    run.until(lambda: len(starts(run)) == 3, "the restart after the drain")

    assert run.checkpoints() == []
    assert not leader.is_running()
    assert run.worker(1).parent() == other
    write.unlink()
    run.finish()
    assert starts(run) in [[(0, None), (step, "memory"), (6, "peer")] for step in (3, 4)]
    assert run.details("commit", "step") == [3, 6, 9, 12, 15, 18]
    assert run.details("failure", "kind") == ["Crash"]
    run.assert_same_result(undisturbed())


def test_a_job_that_fails_first_writes_its_newest_snapshot(new_run):
    run = new_run(checkpoint=EACH_STEP, recovery={"maxRestarts": 0})
    run.faults.add("raise", rank=1, step=8)
    run.start().finish(1)

    assert run.details("commit", "step") in ([6], [7])
    assert len(run.checkpoints()) == 1


def test_when_all_nodes_leave_they_write_to_the_volume_without_a_driver(new_run):
    run = new_run(checkpoint=EACH_STEP)
    gate = run.faults.add("gate", 0, step=5)
    run.start().reach(gate)
    agents, driver = [run.worker(rank).parent() for rank in (0, 1)], psutil.Process(run.process.pid)
    driver.suspend()
    for agent in agents:
        agent.terminate()
    run.until(lambda: all(each.status() == psutil.STATUS_ZOMBIE for each in agents), "the agents left")
    driver.resume()

    assert [each.name for each in run.checkpoints()] == ["step-00000005-attempt-0001"]


def test_with_room_for_one_slot_a_job_says_so_and_restarts_from_the_volume(new_run):
    run = new_run(nodes=1, checkpoint={"memory": {"everySteps": 1}}, training={"epochs": 2})
    run.faults.add("room", rank=0, phase="loading", states=1.5, always=True)
    gate = run.faults.add("gate", 0, step=7)
    run.start().reach(gate)
    run.committed(4)
    run.worker(0).kill()
    run.finish()

    assert starts(run) == [(0, None), (4, "volume")]
    assert "no room for these, each with the limit that it needs: snapshots to restart from" in run.stderr


def test_kills_during_the_copy_the_restore_and_the_send(new_run, undisturbed):
    run = new_run(checkpoint=EACH_STEP, recovery={"maxRestarts": 2})
    run.faults.add("patient", rank=0, always=True)
    run.faults.add("patient", rank=1, always=True)
    run.faults.add("kill-in-copy", rank=1, step=4, phase="optimizing")
    run.faults.add("kill-in-restore", rank=0, step=3, phase="loading")
    run.faults.add("kill", rank=0, step=10, phase="send")
    run.start().finish()

    assert starts(run) == [(0, None), (3, "memory"), (9, "peer")]
    assert run.details("failure", "kind") == ["Crash", "Crash", "NodeLost"]
    assert run.details("commit", "step") == [18]
    run.assert_same_result(undisturbed())
