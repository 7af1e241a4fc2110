"""The operator's probe, and the limits that keep one job from the others' time."""

import asyncio
from types import SimpleNamespace

from steadytune.pacing import Allowance
from steadytune_operator.health import PASS_SECONDS, WATCH_SECONDS, Liveness

KEY = "team", "job"


def lane(watched_version):
    return SimpleNamespace(passed_at=0, view=SimpleNamespace(watched_version=watched_version))


def test_a_watch_that_has_stopped_fails_the_probe_and_one_that_lags_does_not():
    lanes = {KEY: lane(5)}
    health, patience = Liveness(lanes), WATCH_SECONDS + 1

    assert health.judge({KEY: 6}, 0) is None
    lanes[KEY] = lane(6)
    assert health.judge({KEY: 7}, patience) is None
    assert health.judge({KEY: 8}, 2 * patience) is None
    assert "The watch has not told of a change to team/job" in health.judge({KEY: 9}, 3 * patience)


def test_a_job_that_was_never_taken_up_fails_the_probe_unless_it_is_gone():
    health = Liveness({})

    assert health.judge({KEY: 1}, 0) is None
    assert "team/job" in health.judge({KEY: 1}, WATCH_SECONDS + 1)
    assert health.judge({}, WATCH_SECONDS + 2) is None


def test_a_pass_that_hangs_fails_the_probe():
    health = Liveness({KEY: lane(1)})

    assert health.judge({KEY: 1}, PASS_SECONDS) is None
    assert "team/job has not been reconciled" in health.judge({KEY: 1}, PASS_SECONDS + 1)


def test_an_allowance_lets_a_burst_through_and_then_holds_the_rate():
    async def must_wait(allowance):
        waiting = asyncio.create_task(allowance.wait())
        await asyncio.sleep(0)
        return waiting.cancel()

    allowance = Allowance(per_second=0.001, burst=3)
    allowance.spend(3)
    assert not asyncio.run(must_wait(allowance))
    allowance.spend(1)
    assert asyncio.run(must_wait(allowance))
