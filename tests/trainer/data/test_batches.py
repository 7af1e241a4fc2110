import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from steadytune.spec.jobfile import parse_spec
from steadytune_trainer.data.batches import Batches, split


def batches(examples, shuffle=True, **training):
    data = {"train": "d", "shuffle": shuffle}
    return Batches(examples, parse_spec({"model": {"name": "m"}, "data": data, "training": training}))


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 60), st.integers(1, 20), st.integers(0, 5), st.randoms())
def test_each_epoch_has_each_example_once_whatever_step_is_asked_for_first(examples, size, seed, rng):
    in_order = batches(examples, batchSize=size, seed=seed, epochs=3)
    steps = [in_order.examples(step).tolist() for step in range(1, in_order.total_steps + 1)]
    per_epoch = len(steps) // 3

    for first in range(0, len(steps), per_epoch):
        epoch = steps[first : first + per_epoch]
        assert sorted(index for step in epoch for index in step) == list(range(examples))
        assert {len(step) for step in epoch[:-1]} <= {size}
    step = rng.randint(1, len(steps))
    assert (
        batches(examples, batchSize=size, seed=seed, maxSteps=999).examples(step).tolist() == steps[step - 1]
    )


def test_the_order_is_part_of_the_format():
    """Stored runs resume by it, so these numbers must never change."""
    shuffled = batches(8, batchSize=8)

    assert [shuffled.examples(step).tolist() for step in (1, 2)] == [
        [3, 1, 6, 4, 2, 0, 7, 5],
        [3, 7, 0, 2, 6, 4, 1, 5],
    ]
    assert batches(8, shuffle=False, batchSize=5).examples(4).tolist() == [5, 6, 7]


@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    st.lists(st.integers(2, 50), min_size=1, max_size=30),
    st.integers(1, 5),
    st.integers(1, 120),
    st.sampled_from(["packed", "padded", "single"]),
    st.booleans(),
)
def test_split(lengths, ranks, budget, rows, even):
    shares = split(np.arange(len(lengths)), np.array(lengths), ranks, budget, rows, even)
    micro_batches = [batch for share in shares for batch in share]

    assert sorted(index for batch in micro_batches for index in batch) == list(range(len(lengths)))
    assert len(shares) == ranks
    assert len({len(share) for share in shares}) == 1
    loads = [sum(lengths[index] for batch in share for index in batch) for share in shares]
    assert max(loads) - min(loads) <= max(lengths)
    for batch in filter(lambda each: len(each) > 1, micro_batches):
        sizes = [lengths[index] for index in batch]
        assert rows != "single"
        assert (sum(sizes) if rows == "packed" else max(sizes) * len(sizes)) <= budget


def test_even_passes_are_as_few_and_leave_no_small_one():
    lengths = np.array([500] * 34)

    def sizes(even):
        (share,) = split(np.arange(len(lengths)), lengths, 1, 8192, "packed", even)
        return [lengths[each].sum() for each in share]

    assert (sizes(even=False), sizes(even=True)) == ([8000, 8000, 1000], [6000, 5500, 5500])
