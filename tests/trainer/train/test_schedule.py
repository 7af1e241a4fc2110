"""Early stopping, the best steps, and the arithmetic of layouts and warm-ups."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from steadytune.spec.jobfile import parse_spec
from steadytune.spec.training import Training
from steadytune.store.manifest import Score
from steadytune.units import quantity_bytes
from steadytune_trainer.data.batches import Batches
from steadytune_trainer.runtime.grid import Grid
from steadytune_trainer.train.schedule import Schedule

QUICK = settings(derandomize=True, max_examples=200, deadline=None)


@QUICK
@given(st.lists(st.integers(0, 5), min_size=1, max_size=12), st.integers(1, 4), st.integers(1, 3))
def test_a_run_ends_and_saves_where_a_counter_would(losses, patience, keep_best):
    spec = parse_spec(
        {
            "model": {"name": "m"},
            "data": {"train": "t", "eval": "e"},
            "training": {"maxSteps": 99},
            "evaluation": {"everySteps": 1, "earlyStopPatience": patience},
            "checkpoint": {"keepBest": keep_best},
        }
    )
    schedule, waited = Schedule(spec, Batches(1, spec)), 0
    for step, loss in enumerate(losses, 1):
        assert schedule.awaits_evaluation(step)
        assert not schedule.is_over(step)
        schedule.scores.append(Score(step=step, loss=loss))
        as_good = sum(earlier <= loss for earlier in losses[: step - 1])
        waited = waited + 1 if as_good else 0

        assert schedule.must_keep(step) == (as_good < keep_best)
        assert schedule.is_over(step) == (waited >= patience)


@QUICK
@given(st.lists(st.integers(1, 1000), min_size=1), st.integers(1, 8))
def test_copies_share_the_writing_of_a_checkpoint_evenly(sizes, replicas):
    owners = Grid(replicas=replicas).owners(sizes)
    loads = [
        sum(size for size, owner in zip(sizes, owners, strict=True) if owner == n) for n in range(replicas)
    ]

    assert sum(loads) == sum(sizes)
    assert max(loads) - min(loads) <= max(sizes)


@pytest.mark.parametrize(
    ("ratio", "steps", "warmup"), [(0.07, 100, 7), (0.03, 10, 1), (0.0, 10, 0), (1.0, 9, 9)]
)
def test_a_warm_up_ratio_is_rounded_up(ratio, steps, warmup):
    assert Training(warmupRatio=ratio).warmup(steps) == warmup


@pytest.mark.parametrize(
    ("quantity", "size"),
    [("64Gi", 64 << 30), ("1.5G", 15 * 10**8), ("500k", 500_000), (4096, 4096), (1e9, 10**9), ("lots", None)],
)
def test_memory_quantities(quantity, size):
    assert quantity_bytes(quantity) == size
