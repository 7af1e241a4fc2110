"""A rank is slow only if it takes long for the work that it has."""

import random

import numpy as np
import pytest

from steadytune_trainer.data.batches import split
from steadytune_trainer.train.watching.flops import Flops
from steadytune_trainer.train.watching.stragglers import WINDOW_STEPS, StepEffort, find_slow_rank

FLOPS = Flops(per_token=1e-4, per_trained_token=0, per_pair=1e-7)


def history(rng, ranks, rows, slowness):
    """Rows of very uneven length, shared out as in training. A pass also has a fixed cost."""
    steps = []
    for _ in range(WINDOW_STEPS):
        lengths = np.array([int(20 + rng.lognormvariate(5, 1.5)) for _ in range(rows)])
        shares = split(np.arange(rows), lengths, ranks, 10**6, "packed")
        work = [FLOPS.of_lengths(lengths[share[0]].astype(float), 0) for share in shares]
        seconds = [(0.002 + each) * rng.uniform(0.9, 1.1) * slowness.get(n, 1) for n, each in enumerate(work)]
        steps.append(StepEffort(seconds, work, 3 * max(seconds)))
    return steps


@pytest.mark.parametrize("seed", range(30))
def test_the_rank_with_the_longest_example_is_not_slow(seed):
    rng = random.Random(seed)
    ranks = rng.choice([2, 3, 8])

    assert find_slow_rank(history(rng, ranks, rng.choice([1, ranks, 2 * ranks]), {})) is None


@pytest.mark.parametrize("seed", range(30))
def test_a_slow_rank_is_found_among_uneven_rows(seed):
    rng = random.Random(seed)
    ranks = rng.choice([2, 3, 8])
    slow = rng.randrange(ranks)

    assert find_slow_rank(history(rng, ranks, 32 * ranks, {slow: 4}))[0] == slow
