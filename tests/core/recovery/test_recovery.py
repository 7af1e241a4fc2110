"""The recovery table, row by row, and thousands of random histories."""

import json
import random
from dataclasses import replace
from datetime import timedelta

import pytest

from steadytune.protocol import Launch, Progress, Report
from steadytune.recovery import Obstacle, PodState
from steadytune.spec.jobfile import parse_spec
from steadytune.status.job import FailureKind, Phase
from tests.core.recovery.simulation import World

EVERY_STEP_ONCE = list(range(1, 13))


def running(**changes):
    world = World(**changes)
    world.run_to_step(4)
    return world


def restarted(world):
    restarts = world.status.restarts
    world.run_until(lambda: world.status.restarts > restarts or world.ended)
    return world.status


def finished(world):
    world.run_until(lambda: world.ended)
    return world.status


def test_an_undisturbed_job():
    world = running()
    status = finished(world)
    world.run_until(lambda: all(pod.state is PodState.EXITED for pod in world.pods.values()))

    assert (status.phase, status.step, status.restarts) == (Phase.SUCCEEDED, 12, 0)
    assert [each.step for each in world.commits_seen] == [3, 6, 9, 12]
    assert [each.type for each in status.conditions if each.status == "True"] == ["Succeeded"]
    assert status.time.training_seconds == 12
    assert status.time.total == (status.completion_time - status.start_time).total_seconds()


def test_a_crash_restarts_in_place_and_counts_until_the_next_commit():
    world = running()
    pods = list(world.status.pods)
    world.fail(world.member(1))
    status = restarted(world)

    assert (status.pods, status.failures_in_a_row) == (pods, 1)
    assert (status.last_failure.kind, status.last_failure.pod, status.last_failure.node) == (
        "Crash",
        pods[1],
        "node-1",
    )
    world.run_to_step(6)
    assert world.status.failures_in_a_row == 0


def test_a_peers_error_never_hides_a_cause_that_is_reported_later():
    world = running()
    world.fail(world.member(0), FailureKind.NETWORK)
    world.drive()
    world.now += (world.now - world.status.start_time) / 100
    world.fail(world.member(1), FailureKind.OUT_OF_MEMORY)

    assert restarted(world).last_failure.kind is FailureKind.OUT_OF_MEMORY


def test_a_hang_names_the_rank_that_does_not_wait():
    world = running(nodes=3)
    world.member(1).hung = True
    status = restarted(world)

    assert (status.last_failure.kind, status.last_failure.rank, status.failures_in_a_row) == ("Hang", 1, 1)


def test_a_pod_whose_workers_cannot_be_killed_is_replaced():
    world = running()
    pods = list(world.status.pods)
    world.member(1).hung = world.member(1).unkillable = True

    assert [old == new for old, new in zip(pods, restarted(world).pods, strict=True)] == [True, False]


@pytest.mark.parametrize("fault", ["vanishes", "is cut off"])
def test_only_the_lost_pod_is_replaced_and_it_does_not_count(fault):
    world = running(recovery={"maxRestarts": 0})
    lost, survivor = world.member(0), world.member(1)
    if fault == "vanishes":
        lost.state = PodState.GONE
    else:
        lost.cut_off = True
    status = restarted(world)

    assert lost.name not in status.pods
    assert status.pods[1] == survivor.name
    assert world.member(0).node == ("node-0" if fault == "vanishes" else "spare")
    assert (status.last_failure.kind, status.last_failure.pod) == ("NodeLost", lost.name)
    assert finished(world).phase is Phase.SUCCEEDED


@pytest.mark.parametrize("unheard", [[1], [0], [0, 1]])
def test_silence_alone_restarts_nothing(unheard):
    world = running(training={"maxSteps": 100})
    for index in unheard:
        world.member(index).unheard = True
    world.run_until(lambda: len(world.steps_taken) == 90)
    for index in unheard:
        world.member(index).unheard = False

    assert finished(world).restarts == 0
    assert world.commits_seen == world.checkpoints


def test_a_peer_that_is_only_just_heard_again_is_no_witness():
    world = running(recovery={"nodeLostTimeout": "2s", "hangTimeout": "1h"})
    leader, peer = world.member(0), world.member(1)

    leader.unheard = peer.unheard = leader.hung = True
    world.wait(20)
    peer.unheard = False
    world.wait(8)
    assert (world.status.attempt.state, world.status.last_failure) == ("Active", None)

    assert restarted(world).last_failure.kind is FailureKind.NODE_LOST


@pytest.mark.parametrize(
    ("disturb", "kept"),
    [
        (lambda world: world.evict(world.member(1)), [True, False]),
        (lambda world: world.edit(nodes=3), [True, True]),
        (lambda world: world.edit(checkpoint={"keepLast": 9}), [True, True]),
        (lambda world: world.edit(image="other"), [False, False]),
        (lambda world: world.edit(resources={"limits": {"memory": "1Gi"}}), [False, False]),
    ],
)
def test_a_warned_stop_loses_no_step_and_replaces_only_what_it_must(disturb, kept):
    world = running(recovery={"maxRestarts": 0})
    pods = list(world.status.pods)
    disturb(world)

    after = restarted(world).pods
    assert [name in after for name in pods] == kept
    assert finished(world).last_failure is None
    assert world.steps_taken == EVERY_STEP_ONCE


def test_an_edit_that_only_the_policy_reads_stops_nothing():
    world = running()
    world.edit(recovery={"maxRestarts": 9, "nodeLostTimeout": "1m"})

    assert finished(world).restarts == 0


def test_suspend_frees_the_pods_and_its_time_is_a_pause():
    world = running()
    world.edit(suspend=True)
    world.run_until(lambda: not any(pod.alive for pod in world.pods.values()))
    assert (world.status.phase, world.status.latest_checkpoint.step) == (
        Phase.SUSPENDED,
        world.steps_taken[-1],
    )
    until = world.now.timestamp() + 100
    world.run_until(lambda: world.now.timestamp() >= until)
    world.edit(suspend=False)

    assert 100 <= finished(world).time.paused_seconds <= 104
    assert world.steps_taken == EVERY_STEP_ONCE


def test_a_stop_that_takes_too_long_is_cut_short():
    world = running(recovery={"stopTimeout": "500ms"})
    world.member(0).hung = True
    world.edit(suspend=True)
    world.run_until(lambda: world.status.phase is Phase.SUSPENDED)

    assert world.status.last_failure.kind is FailureKind.STOP_TIMEOUT


def test_max_restarts_and_revival():
    world = running(recovery={"maxRestarts": 2})
    for _ in range(3):
        world.fail(world.member(0))
        restarted(world)
    assert (world.status.phase, world.status.restarts) == (Phase.FAILED, 2)
    assert "spec.recovery.maxRestarts" in world.status.message

    world.job = replace(world.job, retry="1")
    world.drive()
    assert finished(world).phase is Phase.SUCCEEDED


@pytest.mark.parametrize(("repeatable", "phase"), [(True, Phase.FAILED), (False, Phase.SUCCEEDED)])
def test_the_same_error_twice_ends_the_job_unless_hardware_may_be_at_fault(repeatable, phase):
    world = World()
    for _ in range(2):
        world.run_to_step(4)
        world.fail(world.member(0), repeatable=repeatable)
        restarted(world)

    assert finished(world).phase is phase


@pytest.mark.parametrize(("kind", "node"), [("Crash", "spare"), ("Network", "spare"), ("Hub", "node-1")])
def test_a_node_that_keeps_failing_is_left(kind, node):
    world = World()
    for step in (1, 4, 7):
        assert not world.pods or world.member(1).node == "node-1"
        world.run_to_step(step)
        world.fail(world.member(1), FailureKind(kind))
        restarted(world)

    assert [world.member(index).node for index in (0, 1)] == ["node-0", node]


def test_a_bad_gpu_moves_its_pod_at_once_and_does_not_count():
    world = running(recovery={"maxRestarts": 0})
    survivor = world.member(0)
    world.fail(survivor)  # What the fault set off may be reported first.
    world.now += timedelta(seconds=0.1)
    world.fail(world.member(1), FailureKind.HARDWARE)
    status = restarted(world)

    assert (status.last_failure.kind, status.last_failure.node) == ("Hardware", "node-1")
    assert (world.member(0), world.member(1).node) == (survivor, "spare")
    assert finished(world).phase is Phase.SUCCEEDED


@pytest.mark.parametrize(("nodes", "failures"), [("back on the same", 1 + 4), ("always new", 8 + 4)])
def test_bad_gpus_end_a_job_when_moving_does_not_help(nodes, failures):
    world = World(nodes=1)
    for number in range(failures):
        assert not world.ended
        world.run_until(lambda: world.pods and world.member(0) and world.member(0).report.running)
        world.member(0).node = str(number * (nodes == "always new"))
        world.fail(world.member(0), FailureKind.HARDWARE)
        restarted(world)

    assert (world.status.phase, world.status.last_failure.kind) == (Phase.FAILED, "Hardware")


def test_under_kueue_a_bad_gpu_moves_one_pod_within_its_group():
    world = World(scheduling={"gang": "kueue", "queue": "q"})
    world.job = replace(world.job, scheduling=world.job.spec.scheduling)
    world.run_to_step(4)
    group = world.status.gang.name
    world.fail(world.member(1), FailureKind.HARDWARE)

    assert restarted(world).gang.name == group
    assert [world.member(index).node for index in (0, 1)] == ["node-0", "spare"]


def test_a_new_length_revives_a_job_that_succeeded_and_a_new_size_does_not():
    world = World()
    finished(world)
    world.edit(nodes=1, suspend=True)
    world.drive()
    assert world.status.phase is Phase.SUCCEEDED

    world.edit(training={"maxSteps": 15}, suspend=False)
    world.drive()
    assert finished(world).step == 15
    assert world.steps_taken == list(range(1, 16))


def test_pods_that_die_before_any_attempt_do_not_loop_for_ever():
    world = World(nodes=1)
    while not world.ended:
        world.drive()
        for pod in world.pods.values():
            pod.state, pod.exit_kind = PodState.EXITED, FailureKind.CRASH

    assert len(world.pods) == 4


@pytest.mark.parametrize(("fatal", "phase"), [(True, Phase.FAILED), (False, Phase.PENDING)])
def test_an_obstacle_makes_no_pods(fatal, phase):
    world = World()
    world.job = replace(world.job, obstacle=Obstacle("no claim", fatal))
    world.drive()

    assert (world.status.phase, world.status.message, world.pods) == (phase, "no claim", {})


def disturb(world, rng):
    pod = rng.choice([*world.pods.values()][-4:] or [None])
    kinds = 14 if world.job.spec.min_nodes else 11
    match rng.randrange(kinds) if pod and pod.alive else rng.randrange(7, kinds):
        case 0:
            world.fail(pod, FailureKind(rng.choice(["Crash", "OutOfMemory", "Network", "Hardware", "Hub"])))
        case 1:
            pod.hung = True
        case 2:
            pod.state = PodState.GONE
        case 3:
            pod.state, pod.exit_kind = (
                PodState.EXITED,
                rng.choice([FailureKind.OUT_OF_MEMORY, FailureKind.NODE_LOST]),
            )
        case 4:
            pod.cut_off = not pod.cut_off
        case 5:
            pod.unheard = not pod.unheard
        case 6:
            world.evict(pod)
        case 7:
            world.edit(suspend=not world.job.spec.suspend)
        case 8:
            world.edit(nodes=rng.randint(world.job.spec.min_nodes or 1, 3))
        case 9:
            world.edit(image=str(rng.random()))
        case 10:
            world.restart_driver()
        case 11:
            world.edit(spareNodes=rng.randint(0, 2))
        case 12:
            world.edit(minNodes=rng.randint(1, world.job.spec.nodes))
        case 13:
            world.room = rng.randint(0, 4)


@pytest.mark.parametrize("batch", range(4))
def test_random_histories(batch):
    """The world itself asserts that no two attempts are live and that no start is uncommitted."""
    for seed in range(500 * batch, 500 * (batch + 1)):
        rng = random.Random(seed)
        world = World(in_memory=seed % 2, nodes=rng.randint(1, 3), training={"maxSteps": 7})
        if seed % 4 > 1:
            world.edit(minNodes=1, spareNodes=rng.randint(0, 1), recovery={"shrinkAfter": "1s"})
            world.room = rng.randint(1, 4)
        for _ in range(rng.randint(5, 30)):
            world.tick()
            if rng.random() < 0.3:
                disturb(world, rng)
            world.drive(stores=rng.random() < 0.9, acts=rng.random() < 0.9, loses=lambda: rng.random() < 0.2)  # noqa: B023
        world.edit(suspend=False)
        world.room = max(world.room, world.job.spec.least_nodes)
        for pod in world.pods.values():
            pod.unheard = False  # Cut-off nodes never come back.
        world.drive()
        world.run_until(lambda: world.ended or world.status.too_few_nodes)  # noqa: B023
        world.room = max(world.room, world.job.spec.nodes)
        status = finished(world)

        if status.phase is Phase.SUCCEEDED:
            assert world.checkpoints[-1].step == status.latest_checkpoint.step == 7, seed
        else:
            assert status.failures_in_a_row == 4, seed
        assert status.restarts == (status.attempt.number - 1 if status.attempt else 0), seed
        assert len({each.order for each in world.commits_seen}) == len(world.commits_seen), seed
        wall = (status.completion_time - status.start_time).total_seconds()
        assert status.time.total == pytest.approx(wall, abs=1), seed


@pytest.mark.parametrize(
    ("activity", "said"),
    [("Training.", "Training. Saving step 3: 40%."), ("Saving step 3.", "Saving step 3: 40%.")],
)
def test_a_report_says_how_far_a_save_is(activity, said):
    progress = Progress(first_step=0, step=3, total_steps=9, saving_step=3, saved_fraction=0.4)

    assert Report(store_port=1, running=True, activity=activity, progress=progress).describe() == said


def test_an_order_names_only_what_the_job_set_so_that_an_older_image_can_read_it():
    written = {"model": {"name": "m"}, "lora": {}, "data": {"train": "t"}, "training": {"seed": 1}}
    launch = Launch(spec=parse_spec(written | {"nodes": 1}), leader_address="a", store_port=1)

    assert json.loads(launch.model_dump_json())["spec"] == written
    assert Launch.model_validate_json(launch.model_dump_json()) == launch


def test_an_order_tells_a_setting_that_was_spelt_out_from_one_that_the_job_may_choose():
    training = {"microBatchTokens": 4096, "activationCheckpointing": False}
    spec = parse_spec({"model": {"name": "m"}, "data": {"train": "t"}, "training": training}).on(1)

    assert Launch(spec=spec, leader_address="a", store_port=1).plain()["spec"]["training"] == training
