"""What the real job's benchmark charges to a save."""

import pytest

from benchmarks.recovery.job import cost_of_saves


def test_a_save_costs_what_its_steps_took_beyond_the_usual_time_for_their_tokens():
    steps = [(0, 1, 100), (1, 3, 200), (3, 4.25, 100), (4.25, 6.5, 200), (6.5, 7.5, 100), (7.5, 9.5, 100)]

    rates, lost = cost_of_saves(steps, [(3, 5), (7.5, 7.6)])

    assert rates == [100, 100, 100]
    assert lost == pytest.approx(
        [0.5, 0.1]
    )  # The second was over too soon to be the cause of a whole second.


def test_with_no_step_to_compare_with_a_save_costs_all_of_its_time():
    assert cost_of_saves([(0, 1, 100), (1, 2, 100)], [(0, 1.5)]) == ([100, 100], [1.5])
