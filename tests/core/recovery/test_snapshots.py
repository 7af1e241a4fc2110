"""What the policy does about the steps that are only in the agents' memory."""

from dataclasses import replace
from datetime import timedelta

import pytest

from steadytune.recovery import PodState
from steadytune.recovery.unsaved import WAITING_SECONDS
from steadytune.status.job import FailureKind, Phase
from steadytune.status.snapshots import Holding, SnapshotId, covered
from tests.core.recovery.simulation import World


def world_at(step, **changes):
    world = World(training={"maxSteps": 1000}, in_memory=True, **changes)
    world.run_to_step(step)
    return world


def saved(world):
    return [each.step for each in world.checkpoints]


def test_shards_of_two_histories_never_make_a_whole():
    def holding(attempt, step, *shards):
        snapshot = SnapshotId(attempt=attempt, step=step)
        return Holding(snapshot=snapshot, ranks=2, shards=shards, time="2026-01-01T00:00:00Z")

    held = [
        holding(1, 9, 0),
        holding(2, 9, 1, 1, 5),
        holding(1, 8, 0, 1),
        holding(1, 8, 1),
        holding(2, 3, 0, 1),
    ]

    assert [each.order for each in covered(held)] == [(2, 3), (1, 8)]
    assert covered(held, copies=2) == []


def test_the_status_follows_the_tiers():
    world = world_at(5)
    kept = world.status.latest_snapshot
    assert (kept.step, kept.replicated_step, world.status.nodes) == (5, 5, 2)

    world.fail(world.member(1))
    world.run_to_step(7)
    world.member(0).state = PodState.GONE
    world.run_to_step(9)
    assert world.status.totals.restores == {"memory": 1, "peer": 1}
    assert world.steps_taken == list(range(1, 10))
    assert saved(world) == []


@pytest.mark.parametrize(
    ("change", "phase"),
    [
        ({"suspend": True}, Phase.SUSPENDED),
        ({"activeDeadlineSeconds": 1}, Phase.FAILED),
        ({"image": "other"}, Phase.RUNNING),
    ],
)
def test_pods_stay_until_the_newest_snapshot_is_on_the_volume(change, phase):
    world = world_at(5)
    pods = list(world.status.pods)
    world.edit(**change)
    world.run_until(lambda: "from memory to the volume" in world.status.message)
    world.restart_driver()
    world.run_until(lambda: world.status.pods != pods)

    assert saved(world) == [world.status.latest_checkpoint.step] == [world.steps_taken[-1]]
    world.run_until(lambda: world.status.phase is phase)


def test_a_job_that_gives_up_saves_first_and_counts_the_failure_once():
    world = world_at(5, recovery={"maxRestarts": 0})
    world.fail(world.member(1))
    world.run_until(lambda: world.ended)

    assert (saved(world), world.status.totals.failures) == ([5], {"Crash": 1})
    assert world.status.latest_snapshot is None


def stopped_on_a_full_volume(world, **change):
    world.volume_is_full = True
    world.edit(**change)
    world.run_until(lambda: world.status.is_true("UnsavedSteps"))
    return world.steps_taken[-1]


@pytest.mark.parametrize("change", [{"suspend": True}, {"activeDeadlineSeconds": 1}, {"image": "other"}])
def test_pods_stay_for_as_long_as_the_volume_fails(change):
    world = world_at(5)
    pods = list(world.status.pods)
    world.job = replace(world.job, discard="from an earlier stop")
    world.wait(2)
    step = stopped_on_a_full_volume(world, **change)
    world.restart_driver()
    world.wait(1000)

    assert (world.status.pods, world.status.is_true("Suspended")) == (pods, False)
    assert world.told("UnsavedSteps") == [world.status.message]
    assert f"steps 1 to {step} would be lost" in world.status.message
    assert "steadytune.dev/discard-unsaved" in world.status.message
    world.volume_is_full = False
    world.run_until(lambda: world.status.pods != pods)
    assert (saved(world), world.told("StepsLost"), world.status.is_true("UnsavedSteps")) == (
        [step],
        [],
        False,
    )


def test_the_annotation_gives_the_steps_up_once_and_their_range_is_told():
    world = world_at(5)
    step = stopped_on_a_full_volume(world, suspend=True)
    world.job = replace(world.job, discard="1")
    world.run_until(lambda: world.status.phase is Phase.SUSPENDED)

    assert world.status.message == f"Suspended at step 0. It has lost steps 1 to {step}."
    assert not any(pod.alive and pod.report.action != "exit" for pod in world.pods.values())
    world.edit(suspend=False)
    world.run_to_step(2)
    assert [f"steps 1 to {step}," in each for each in world.told("StepsLost")] == [True, True]
    stopped_on_a_full_volume(world, suspend=True)


def test_a_suspension_waits_to_hear_from_the_pods_that_hold_the_newest_step():
    world = world_at(5, recovery={"nodeLostTimeout": "30s"})
    world.room = 1
    world.member(0).state = PodState.GONE
    world.run_until(lambda: world.status.is_true("Waiting"))
    world.member(1).unheard = True
    world.edit(suspend=True)
    world.wait(5)
    world.member(1).unheard = False
    world.run_until(lambda: world.status.phase is Phase.SUSPENDED)

    assert (saved(world), world.told("StepsLost")) == ([5], [])


def test_a_driver_that_wakes_blames_nobody_for_its_absence():
    world = world_at(5)
    pods = list(world.status.pods)
    world.fail(world.member(1))
    world.drive(acts=False)  # It has stored that the attempt halts, and has told nobody.
    world.now += timedelta(minutes=10)
    world.awake_since = world.now
    world.drive()
    world.run_to_step(8)

    assert (world.status.pods, world.steps_taken) == (pods, list(range(1, 9)))


def test_a_job_that_has_diverged_fails_at_once_and_keeps_its_checkpoints_as_they_are():
    world = world_at(5)
    world.fail(world.member(0), FailureKind.DIVERGED, repeatable=True)
    world.run_until(lambda: world.ended)

    assert world.status.condition("Failed").reason == "Diverged"
    assert (world.status.restarts, saved(world), world.told("StepsLost")) == (0, [], [])


def test_fewer_nodes_need_no_write_while_the_replicas_cover_the_rest():
    world = world_at(5)
    world.edit(nodes=1)
    world.run_to_step(9)

    assert (saved(world), world.steps_taken) == ([], list(range(1, 10)))


def test_a_long_wait_for_a_node_is_used_to_write():
    world = world_at(5)
    world.room = 1
    world.member(0).state = PodState.GONE
    world.run_until(lambda: saved(world))

    assert (world.now - world.status.attempt.since).total_seconds() >= WAITING_SECONDS
    world.drive()
    assert world.status.latest_checkpoint.step == 5


def test_a_new_highest_snapshot_resets_the_count_of_restarts():
    world = world_at(2, recovery={"maxRestarts": 1})
    for step in range(3, 9):
        world.fail(world.member(1))
        world.run_until(lambda step=step: world.status.latest_snapshot.step >= step)

    assert (world.status.restarts, world.status.failures_in_a_row, saved(world)) == (6, 0, [])


def test_coming_closer_to_an_error_that_repeats_is_no_progress():
    world = world_at(2)
    for _ in range(2):
        world.fail(world.member(1), FailureKind.CRASH, repeatable=True)
        world.member(1).report.failure.step = 50
        world.run_until(lambda step=world.status.step: world.ended or world.status.step > step + 1)

    assert "twice at the same step" in world.status.message
