import pytest
import torch
from safetensors.torch import load_file

from steadytune.jobfile import parse_spec
from steadytune.status import SaveTimings
from steadytune.store import files
from steadytune_trainer.checkpoint import snapshot
from steadytune_trainer.checkpoint.policy import Failures, SavePolicy
from steadytune_trainer.checkpoint.save import GivenUp, StateLease
from steadytune_trainer.checkpoint.shard import write_shard
from steadytune_trainer.checkpoint.snapshot import NotFinite, ShardLayout, Snapshot
from steadytune_trainer.runtime import memory
from steadytune_trainer.runtime.history import History

NEEDS_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
def state(request, monkeypatch):
    """Tensors that straddle chunks."""
    monkeypatch.setattr(snapshot, "CHUNK_BYTES", 8192)
    shapes = {"a": (3, 1000), "scalar": (), "b": (5001,)}
    return {name: torch.randn(shape, device=request.param) for name, shape in shapes.items()}


@pytest.mark.parametrize("whole", [True, False])
def test_a_reused_snapshot_is_written_as_a_safetensors_file(state, tmp_path, whole):
    buffer = Snapshot(ShardLayout(state, owned=state), state["a"].device, whole)
    for name in ("first", "second"):
        state["b"].add_(1)
        expected = {key: tensor.cpu().clone() for key, tensor in state.items()}
        buffer.take(StateLease())
        if whole:
            state["a"].add_(1)  # Training goes on.
        shard = write_shard(tmp_path / name, buffer.blocks(StateLease()), lambda _: None)

        torch.testing.assert_close(load_file(tmp_path / name), expected, rtol=0, atol=0)
        assert (shard.bytes, shard.xxh3) == (
            (tmp_path / name).stat().st_size,
            files.hash_file(tmp_path / name),
        )


@pytest.mark.parametrize("whole", [True, False])
def test_no_state_is_read_once_the_lease_has_ended(state, whole):
    buffer, lease = Snapshot(ShardLayout(state, owned=state), state["a"].device, whole), StateLease()
    blocks = buffer.blocks(lease)
    next(blocks), next(blocks)
    lease.end()

    with pytest.raises(GivenUp):
        buffer.take(lease) if whole else next(blocks)


@pytest.mark.parametrize("value", [float("nan"), float("inf"), float("-inf")])
def test_a_value_that_is_not_finite_is_named(state, value):
    state["b"][4000] = value

    with pytest.raises(NotFinite, match=r"^b is not finite"):
        list(Snapshot(ShardLayout(state, owned=state), state["a"].device, whole=False).blocks(StateLease()))


def test_large_values_are_saved_although_their_sum_is_not_finite(state):
    state["b"].fill_(3e38)
    layout = ShardLayout(state, owned=state)

    blocks = Snapshot(layout, state["a"].device, whole=False).blocks(StateLease())

    assert sum(length for _, length in blocks) == layout.file_bytes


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


@pytest.mark.parametrize(
    "contents",
    [
        {
            "memory.max": "1000\n",
            "memory.stat": "anon 300\nfile 500\nshmem 50\n",
            "memory.events": "oom_kill 2\n",
        },
        {
            "memory/memory.limit_in_bytes": "1000\n",
            "memory/memory.stat": "total_rss 300\ntotal_cache 500\ntotal_shmem 50\n",
            "memory/memory.oom_control": "under_oom 0\noom_kill 2\n",
        },
    ],
)
def test_page_cache_does_not_count_against_a_snapshot(tmp_path, contents):
    (tmp_path / "memory").mkdir()
    for name, text in contents.items():
        (tmp_path / name).write_text(text)

    assert (memory.available_bytes(tmp_path), memory.oom_kills(tmp_path)) == (650, 2)
