"""What the operator serves about a job, as `decide` steers it through the simulated world."""

import re
from contextlib import contextmanager
from datetime import timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from prometheus_client import REGISTRY, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from steadytune.events import Event
from steadytune.protocol import AgentConfig, Report
from steadytune.status.checkpoints import CheckpointStatus, SaveTimings
from steadytune.status.job import FailureKind, JobStatus, Phase
from steadytune.status.totals import Durations, SaveTotals
from steadytune_operator import metrics
from steadytune_trainer.agent.volume import Volume
from tests.core.recovery.simulation import World
from tests.manual import REPOSITORY

KEY = ("team", "job")


@contextmanager
def shown(status, spec=None):
    metrics.show(KEY, JobStatus.model_validate(status.plain()), spec)
    try:
        yield
    finally:
        metrics.forget(KEY)


def scrape():
    """The job's samples, by name or by name and the value of their one other label."""
    found = {}
    for family in text_string_to_metric_families(generate_latest().decode()):
        for name, labels, value, *_ in family.samples:
            if (labels.pop("namespace", None), labels.pop("finetunejob", None)) == KEY:
                name = name.removeprefix("steadytune_")
                found[(name, *labels.values()) if labels else name] = value
    return found


def served(world):
    with shown(world.status, world.job.spec):
        return scrape()


def nonzero(samples, name):
    return {key[1]: value for key, value in samples.items() if key[0] == name and value}


def test_restarts_and_lost_time_go_to_their_causes():
    world = World(training={"maxSteps": 30})
    world.run_to_step(5)
    assert served(world)["steps_at_risk"] == 2
    world.fail(world.member(1), FailureKind.OUT_OF_MEMORY)
    world.run_to_step(8)
    world.evict(world.member(0))
    world.run_to_step(13)
    world.edit(suspend=True)
    world.run_until(lambda: world.status.phase is Phase.SUSPENDED)
    world.edit(suspend=False)
    world.run_to_step(18)
    world.edit(nodes=1)
    world.run_until(lambda: world.ended)

    seen = served(world)
    causes = {"OutOfMemory": 1, "Evicted": 1, "Suspended": 1, "Edited": 1}
    assert (nonzero(seen, "restart_causes_total"), seen["restarts"]) == (causes, 4)
    assert nonzero(seen, "failures_total") == {"OutOfMemory": 1}
    assert nonzero(seen, "phase") == {"Succeeded": 1}
    assert (seen["recovery_seconds_count"], seen["steps_at_risk"], seen["step"]) == (1, 0, 30)
    lost = nonzero(seen, "lost_worker_seconds_total")
    assert {"OutOfMemory", "Evicted"} <= lost.keys() <= causes.keys()
    edited = lost.pop("Edited", 0)  # By then the job had one worker, and before it two.
    assert sum(lost.values()) / 2 + edited == pytest.approx(seen["time_seconds", "recovering"])


def test_each_tier_shows_its_step_and_each_restore_its_source():
    world = World(in_memory=True, training={"maxSteps": 30})
    world.run_to_step(5)
    world.edit(suspend=True)
    world.run_until(lambda: world.status.phase is Phase.SUSPENDED)
    assert nonzero(served(world), "tier_step") == {"volume": 7}
    world.edit(suspend=False)
    world.run_to_step(9)
    world.fail(world.member(1))
    world.run_to_step(12)

    seen = served(world)
    assert nonzero(seen, "tier_step") == {"memory": 12, "peer": 12, "volume": 7}
    assert nonzero(seen, "tier_age_seconds").keys() == {"memory", "peer", "volume"}
    assert nonzero(seen, "restores_total") == {"volume": 1, "memory": 1}
    assert (seen["restores_total", "peer"], seen["steps_at_risk"]) == (0, 5)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(["pass", "unstored", "away", "restart", "crash"]), max_size=30))
def test_whatever_becomes_of_the_operator_each_save_counts_once_and_no_counter_falls(script):
    world = World(recovery={"maxRestarts": 50})
    world.run_to_step(1)
    before = served(world)
    for move in script:
        world.tick()
        if move == "restart":
            world.restart_driver()
        if move == "crash" and world.status.pods:
            world.fail(world.member(1))
        if move != "away":
            world.drive(stores=move != "unstored")
        now = served(world)
        for key, value in before.items():
            if re.search("_(total|count|sum|bucket)$", key if isinstance(key, str) else key[0]):
                assert now[key] >= value, key
        before = now
    world.run_until(lambda: world.ended)

    seen = served(world)
    assert seen["checkpoint_commit_seconds_count"] == len(world.checkpoints) == 4
    assert sum(nonzero(seen, "restart_causes_total").values()) == world.status.restarts


def test_a_new_leader_counts_what_only_the_log_knows(tmp_path):
    world = World()
    start = world.now

    def leader():
        config = {"token_hash": "", "index": 0, "workers": 1, "root": str(tmp_path)}
        return Volume(AgentConfig(job_uid="uid", run_folder=str(tmp_path / "run"), **config))

    first, heard = leader(), SaveTotals(until=start)
    first.inspect(try_writing=True)
    first.begin(1, world.job.spec, heard)
    for step in range(-2, 201):  # Those up to 0 are an earlier job's, and the driver hears of 10.
        time = start + timedelta(seconds=step)
        timings = SaveTimings(write_seconds=0.5)
        commit = CheckpointStatus(step=step + 5, attempt=1, path="", time=time, bytes=3, timings=timings)
        first.log(Event(time=time.timestamp(), type="commit", message="", details=commit.plain()))
        if step % 100 == 0:
            first.log(Event(time=time.timestamp() - 0.5, type="saveFailed", message=""))
        if 1 <= step <= 10:
            heard.add_commit(commit)
    first.sync_events()

    saves = leader().begin(2, world.job.spec, heard)
    assert (saves.write, saves.bytes, saves.failed) == (Durations(seconds=100, buckets={"0.5": 200}), 600, 2)
    assert leader().begin(3, world.job.spec, saves) == saves


def test_the_leaders_totals_stand_until_a_new_leader_has_more():
    world = World()
    world.run_to_step(1)
    many = Durations(seconds=50, buckets={"0.5": 100, "+Inf": 1})
    for reported in (SaveTotals(commit=many, failed=2), SaveTotals()):
        world.member(0).report.saves = reported
        world.drive()
        seen = served(world)
        assert (seen["checkpoint_commit_seconds_count"], seen["checkpoint_failures_total"]) == (101, 2)
    assert [seen["checkpoint_commit_seconds_bucket", le] for le in ("0.25", "0.5", "900.0")] == [0, 100, 100]


def test_a_report_cannot_add_buckets():
    buckets = {str(number): 1 for number in range(10_000)} | {"1.0": 2}
    report = Report.model_validate({"storePort": 1, "saves": {"write": {"buckets": buckets}}})
    assert report.saves.write.buckets == {"1.0": 2}


def test_a_forgotten_job_has_no_series():
    with shown(JobStatus()):
        assert scrape()["failures_total", "Crash"] == 0
    assert scrape() == {}


def test_the_manual_names_every_metric():
    manual = (REPOSITORY / "docs/monitoring.md").read_text()
    suffixes = {"counter": "_total", "info": "_info"}
    names = {family.name + suffixes.get(family.type, "") for family in REGISTRY.collect()}
    ours = {name.removeprefix("steadytune_") for name in names if name.startswith("steadytune_")}
    assert {name for name in ours if not re.search(rf"`{name}[`{{]", manual)} == set()
