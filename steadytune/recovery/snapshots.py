"""How far the snapshots in the agents' memory reach."""

from collections.abc import Iterable

from steadytune.recovery.plan import Plan
from steadytune.recovery.world import Pod
from steadytune.status.job import AttemptState, JobStatus
from steadytune.status.snapshots import Holding, Kept, SnapshotStatus, covered


def observe(plan: Plan) -> None:
    """While ranks train, the reports are of different moments, so the leader's word counts as well."""
    status, attempt = plan.status, plan.live_attempt
    before, holdings = status.latest_snapshot, holdings_of(plan.members)
    told = plan.progress if attempt and attempt.state is not AttemptState.HALTING else None
    own = _newest(holdings, 1, told.snapshot if told else None)
    if own is None:
        # Silence alone loses nothing: the driver may just have started.
        if all(pod.answer or pod.dead or pod.address is None for pod in plan.members):
            status.latest_snapshot = None
        return
    replica = _newest(holdings, 2, told.replica if told else None)
    status.latest_snapshot = SnapshotStatus(
        step=own.snapshot.step,
        attempt=own.snapshot.attempt,
        time=own.time,
        seconds=own.seconds or (before and before.seconds),
        replicated_step=replica and replica.snapshot.step,
        replicated_time=replica and replica.time,
        replicated_seconds=replica and (replica.seconds or (before and before.replicated_seconds)),
    )
    _count_progress(status, own.snapshot.step)


def _newest(holdings: list[Holding], copies: int, told: Kept | None) -> Kept | None:
    whole = covered(holdings, copies)
    if not whole or (told and told.snapshot.order >= whole[0].order):
        return told
    time = min(each.time for each in holdings if each.snapshot == whole[0])
    return Kept(snapshot=whole[0], time=time, seconds=told.seconds if told else None)


def _count_progress(status: JobStatus, step: int) -> None:
    if step > status.highest_kept_step:
        status.highest_kept_step, failure = step, status.last_failure
        # To come closer to an error that will repeat is no progress.
        if not (failure and failure.repeatable and step < (failure.step or 0)):
            status.failures_in_a_row = 0


def holdings_of(pods: Iterable[Pod]) -> list[Holding]:
    return [holding for pod in pods if pod.answer for holding in pod.answer.holdings]
