"""Deadlines, gangs and saves on request, in the policy's simulated world."""

import json
from dataclasses import replace
from datetime import timedelta

import pytest

from steadytune.protocol import Launch
from steadytune.recovery import Job, PodState
from steadytune.spec.cluster import Scheduling
from steadytune.spec.jobfile import parse_spec
from steadytune.status.job import Phase, SaveRequest, Strike
from tests.compatibility.formats import HERE
from tests.core.recovery.simulation import World
from tests.spec_cases import MINIMAL


def test_a_deadline_loses_no_step_and_stands_still_during_a_pause():
    world = World(activeDeadlineSeconds=10)
    world.run_to_step(2)
    world.edit(suspend=True)
    world.run_until(lambda: world.status.phase is Phase.SUSPENDED)
    world.now += timedelta(days=1)
    world.edit(suspend=False)
    world.run_until(lambda: world.ended)

    status = world.status
    assert (status.restarts, status.condition("Failed").reason) == (1, "DeadlineExceeded")
    assert status.latest_checkpoint.step == world.steps_taken[-1] < 12
    assert status.last_failure is None, "orders carry it, and an older agent knows no such kind"

    world.edit(ttlSecondsAfterFinished=60)
    assert world.decide().notices == [], "the time to live revives nothing"
    world.edit(activeDeadlineSeconds=100)
    world.run_until(lambda: world.status.phase is Phase.SUCCEEDED)
    assert world.steps_taken == list(range(1, 13))


def test_no_timer_runs_before_admission():
    world = World(activeDeadlineSeconds=1)
    world.job = replace(world.job, scheduling=Scheduling(gang="kueue", queue="q"))
    world.drive()
    for pod in world.pods.values():
        pod.node = None
    world.drive()
    world.now += timedelta(days=1)

    decision = world.decide()
    assert (decision.status.phase, decision.create, decision.delete) == (Phase.PENDING, [], [])


def test_a_replacement_under_kueue_avoids_bad_nodes_too():
    world = World()
    world.job = replace(world.job, scheduling=Scheduling(gang="kueue", queue="q"))
    world.drive()
    world.status.strikes = [Strike(node="node-7", weight=3, time=world.now)]
    world.member(1).state = PodState.GONE

    decision = world.decide()
    assert (len(decision.create), decision.avoid_nodes) == (1, ["node-7"])


def test_editing_the_deadline_or_the_time_to_live_stops_nothing():
    world = World()
    world.run_to_step(2)
    world.edit(activeDeadlineSeconds=1000, ttlSecondsAfterFinished=0)
    world.run_until(lambda: world.ended)

    assert world.status.restarts == 0


def test_an_older_agent_is_not_sent_the_fields_that_it_would_refuse():
    newer = {"scheduling": {"gang": "volcano"}, "activeDeadlineSeconds": 1, "ttlSecondsAfterFinished": 0}
    launch = Launch(spec=parse_spec(MINIMAL | newer), leader_address="a", store_port=1)

    assert json.loads(launch.model_dump_json())["spec"] == MINIMAL


def test_a_pod_that_ignores_the_end_of_its_job_is_deleted():
    world = World()
    world.run_until(lambda: world.ended)
    pod = next(iter(world.pods.values()))
    pod.state = PodState.RUNNING

    assert world.decide().delete == []
    world.now += timedelta(seconds=301)
    assert world.decide().delete == [pod.name]


def test_a_save_is_asked_of_the_leader_until_it_is_taken_and_answered_once():
    world = World()
    world.run_to_step(1)
    world.job, leader = replace(world.job, save="now"), world.member(0)
    assert {name: order.save for name, order in world.decide().orders.items()} == {leader.name: "now"}

    leader.report.save_request = SaveRequest(value="now")
    assert (world.decide().orders, world.decide().status.save_request) == ({}, None)

    leader.report.save_request = SaveRequest(value="now", step=2)
    world.drive()
    leader.report.save_request = None  # As after a restart.
    assert (world.status.save_request.step, world.decide().orders, world.decide().notices) == (2, {}, [])


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"checkpoint": {"enabled": False}}, "spec.checkpoint.enabled is false"),
        ({"suspend": True}, "it is Suspended"),
    ],
)
def test_a_save_that_cannot_be_made_is_refused_once(changes, words):
    world = World(**changes)
    world.run_until(lambda: world.status.phase in (Phase.RUNNING, Phase.SUSPENDED))
    world.job = replace(world.job, save="now")

    (notice,) = world.decide().notices
    assert (notice.reason, notice.warning, words in notice.message) == ("NotSaved", True, True)
    world.drive()
    assert (world.status.save_request, world.decide().notices) == (SaveRequest(value="now"), [])


def test_the_time_left_follows_the_attempts_pace():
    world = World(training={"maxSteps": 7504})
    world.run_to_step(4)

    assert world.status.time_left == "2h05m"


def test_a_stored_job_keeps_its_hashes_so_an_upgrade_neither_restarts_nor_revives_it():
    """The last release has written this spec with all its defaults, and has given it these hashes."""
    stored = json.loads((HERE / "release-2/dpo/run.json").read_text())["spec"]
    job = Job("uid", "bot", parse_spec(stored))

    hashes = [job.pod_hash, job.attempt_hash, job.ending_hash(False), job.ending_hash(True)]
    assert hashes == ["626674d4dff79801", "826999bb4c3cc624", "ad22ae6ea9fcf089", "0a99e43474ef63ad"]
