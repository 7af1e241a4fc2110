import os
import random

import pytest
import torch
from safetensors.torch import load_file

from steadytune.spec.jobfile import parse_spec
from steadytune.status.checkpoints import SaveTimings
from steadytune.store import files
from steadytune_trainer.checkpoint.header import TYPE_NAMES
from steadytune_trainer.checkpoint.restoring.load import SliceReader
from steadytune_trainer.checkpoint.restoring.sources import ShardFile
from steadytune_trainer.checkpoint.saving import snapshot
from steadytune_trainer.checkpoint.saving.policy import Failures, ReplicaPolicy, SavePolicy, SnapshotPolicy
from steadytune_trainer.checkpoint.saving.snapshot import NotFinite, ShardLayout, Snapshot
from steadytune_trainer.runtime.history import History
from steadytune_trainer.tiers.shard_file import write_shard

NEEDS_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
def state(request, monkeypatch):
    """Tensors that straddle chunks."""
    monkeypatch.setattr(snapshot, "CHUNK_BYTES", 8192)
    shapes = {"a": (3, 1000), "scalar": (), "b": (5001,)}
    return {name: torch.randn(shape, device=request.param) for name, shape in shapes.items()}


@pytest.mark.parametrize("whole", [True, False])
def test_a_reused_snapshot_is_written_as_a_safetensors_file(state, tmp_path, whole):
    layout, slot = ShardLayout(state, owned=state), os.memfd_create("slot")
    os.ftruncate(slot, layout.file_bytes)
    buffer = Snapshot(layout, state["a"].device, f"/proc/self/fd/{slot}" if whole else None)
    os.close(slot)
    assert buffer.why_unpinned is None
    for name in ("first", "second"):
        state["b"].add_(1)
        expected = {key: tensor.cpu().clone() for key, tensor in state.items()}
        if whole:
            buffer.take()
            state["a"].add_(1)  # Training goes on.
        shard = write_shard(tmp_path / name, buffer.blocks(), lambda _: None)

        torch.testing.assert_close(load_file(tmp_path / name), expected, rtol=0, atol=0)
        assert (shard.bytes, shard.xxh3) == (
            (tmp_path / name).stat().st_size,
            files.hash_file(tmp_path / name),
        )


@pytest.mark.parametrize("whole", [True, False])
def test_a_state_of_every_type_comes_back_bit_for_bit(state, tmp_path, whole, monkeypatch):
    monkeypatch.setattr(snapshot, "PINNED_BYTES", 4096)
    device, generator = state["a"].device, torch.Generator().manual_seed(0)
    values = torch.randint(0, 2, (3, 1001), generator=generator)
    mixed = {str(dtype): values.to(dtype).to(device) for dtype in reversed(TYPE_NAMES)} | state
    layout, slot = ShardLayout(mixed, owned=mixed), os.memfd_create("slot")
    os.ftruncate(slot, layout.file_bytes)
    buffer = Snapshot(layout, device, f"/proc/self/fd/{slot}" if whole else None)
    os.close(slot)
    if whole:
        buffer.take()
    write_shard(tmp_path / "shard", buffer.blocks(), lambda _: None)
    buffer.release()

    loaded = {name: torch.zeros_like(each) for name, each in mixed.items()}
    SliceReader([ShardFile(tmp_path / "shard")]).fill({name: (t, [0] * t.ndim) for name, t in loaded.items()})
    for name, tensor in mixed.items():
        assert torch.equal(
            loaded[name].reshape(-1).view(torch.uint8), tensor.reshape(-1).view(torch.uint8)
        ), name


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("value", [float("nan"), float("inf"), float("-inf")])
def test_a_value_that_is_not_finite_is_named(state, value, dtype):
    state["b"] = state["b"].to(dtype)
    state["b"][4000] = value

    with pytest.raises(NotFinite, match=r"^b is not finite"):
        list(Snapshot(ShardLayout(state, owned=state), state["a"].device, slot=None).blocks())


def test_large_values_are_saved_although_their_sum_is_not_finite(state):
    state["b"].fill_(3e38)
    layout = ShardLayout(state, owned=state)

    blocks = Snapshot(layout, state["a"].device, slot=None).blocks()

    assert sum(map(len, blocks)) == layout.file_bytes


def policy(cost=None, failures=None, **checkpoint):
    spec = parse_spec({"model": {"name": "m"}, "data": {"train": "d"}, "checkpoint": checkpoint})
    return SavePolicy(spec, cost, now=0, failures=failures)


@pytest.mark.parametrize(
    ("checkpoint", "blocked", "commit", "interval"),
    [({}, 0.001, 0.1, 10), ({}, 0.5, 1, 50), ({}, 0.01, 60, 600), ({"every": "2m"}, 9, 99, 120)],
)
def test_the_interval(checkpoint, blocked, commit, interval):
    timer = policy(**checkpoint)
    timer.saved(1000, SaveTimings(blocked_seconds=blocked, commit_seconds=commit))

    assert [timer.is_time(1000 + interval + offset) for offset in (-0.1, 0.1)] == [False, True]


@pytest.mark.parametrize(
    ("commit", "seconds_per_failure", "saved_at", "interval"),
    [
        pytest.param(0.75, 60, 0, 3, id="Young's formula"),
        pytest.param(0.001, 60, 0, 1, id="never more than once a second"),
        pytest.param(200, 600, 0, 400, id="never writing for more than half of the time"),
        pytest.param(200, 36000, 0, 1200, id="a large job that fails twice a day"),
        pytest.param(0.75, 60, 86400, 10, id="calm again a day later"),
    ],
)
def test_failures_shorten_the_automatic_interval(commit, seconds_per_failure, saved_at, interval):
    timer = policy(failures=Failures(2, 2 * seconds_per_failure))
    timer.saved(saved_at, SaveTimings(commit_seconds=commit))

    assert [timer.is_time(saved_at + interval + offset) for offset in (-0.1, 0.1)] == [False, True]


def test_only_the_last_failures_of_a_run_that_has_trained_count():
    def log(*types):
        return History.of({"type": each, "time": 10 * number} for number, each in enumerate(types))

    assert Failures.of(log("failure", "start", "stop", "start"), 100) is None
    assert Failures.of(log("failure", "start", "failure", "start"), 100) == Failures(1, 90)
    assert Failures.of(log("start", *["failure"] * 8), 100) == Failures(5, 70)


def test_a_failure_that_memory_made_good_does_not_shorten_the_interval():
    lines = [("start", None), ("failure", None), ("start", "volume"), ("failure", None), ("start", "peer")]
    history = History.of(
        {"type": type_, "time": 10 * n, "details": {"source": source}}
        for n, (type_, source) in enumerate(lines)
    )

    assert Failures.of(history, 100) == Failures(1, 100)


def test_restarts_from_memory_do_not_put_a_save_off():
    spec = parse_spec({"model": {"name": "m"}, "data": {"train": "d"}})
    timer = SavePolicy(spec, SaveTimings(commit_seconds=60), now=0, seconds_since_save=590)

    assert [timer.is_time(now) for now in (9, 11)] == [False, True]


def pace(shares_cores=False, **memory):
    spec = parse_spec({"model": {"name": "m"}, "data": {"train": "d"}, "checkpoint": {"memory": memory}})
    return SnapshotPolicy(spec, first_step=0, shares_cores=shares_cores)


@pytest.mark.parametrize(("shares_cores", "interval"), [(False, 2), (True, 50)])
def test_snapshots_cost_a_hundredth_of_the_time(shares_cores, interval):
    timer = pace(shares_cores)
    assert timer.is_time(0)
    timer.began(1, 1000)
    timer.taken(blocked_seconds=0.02, cpu_seconds=0.3)
    timer.sent(cpu_seconds=0.2)

    assert [timer.is_time(1000 + interval + offset) for offset in (-0.1, 0.1)] == [False, True]


def test_a_snapshot_that_was_put_off_stays_due():
    timer = pace(everySteps=3)
    assert [timer.is_due(step) for step in (2, 3, 4)] == [False, True, True]
    timer.began(4, 0)

    assert [timer.is_due(step) for step in (5, 6)] == [False, True]
    assert not timer.is_time(1e9)


def test_a_save_on_request_needs_checkpoints_to_be_on():
    assert policy(everySteps=4).is_time(0, asked=True)
    assert not policy(enabled=False).is_time(0, asked=True)


def test_what_is_saved_first_and_after_a_failure():
    assert policy().is_time(0), "to measure a save"
    assert not policy(SaveTimings()).is_time(0)
    assert not policy(enabled=False).is_time(1e9)
    by_steps = policy(everySteps=4, keepEverySteps=6)
    assert [step for step in range(1, 13) if by_steps.is_due(step)] == [4, 6, 8, 12]
    assert not by_steps.is_time(1e9)
    by_steps.failed(100)
    assert by_steps.is_time(106)


@pytest.mark.parametrize(("slowdown", "least", "most"), [(0, 0.7, 1), (0.05, 0.1, 0.25), (0.5, 0.01, 0.03)])
def test_replicas_are_paced_by_the_step_time_that_they_cost(slowdown, least, most):
    """A send lasts three steps, which differ in their work."""
    pacing, rng, now, left, beside, lost = ReplicaPolicy(), random.Random(0), 0.0, 0, 0, 0.0
    for _ in range(steps := 20_000):
        work = rng.uniform(0.5, 1.5)
        pacing.step(seconds := work * (1 + slowdown * bool(left)), work, sending=bool(left))
        now, lost, beside = now + seconds, lost + seconds - work, beside + bool(left)
        if left and not (left := left - 1):
            pacing.ended()
        if not left and pacing.is_time(now):
            pacing.began(now)
            left = 3

    assert lost / now < 0.011
    assert least < beside / steps <= most
