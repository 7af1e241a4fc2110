"""What is in the agents' memory: how far it reaches, and when it must go to the volume."""

from collections.abc import Iterable

from steadytune.protocol import Action, Order
from steadytune.recovery.plan import Plan
from steadytune.recovery.world import Pod
from steadytune.snapshots import Flush, Holding, Kept, SnapshotId, SnapshotStatus, covered
from steadytune.status import AttemptState, JobStatus

# A job that has waited this long for its next attempt may wait for hours, with some shards in one place only.
WAITING_SECONDS = 30


def observe(plan: Plan) -> None:
    """While ranks train, the reports are of different moments, so the leader's word counts as well."""
    status, attempt = plan.status, plan.live_attempt
    before, holdings = status.latest_snapshot, _holdings(plan.members)
    leader = attempt and status.pods and plan.members[0].report_on(attempt.number)
    told = leader.progress if leader and attempt and attempt.state is not AttemptState.HALTING else None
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
    for snapshot in covered(holdings, copies)[:1]:
        if told is None or snapshot.order > told.snapshot.order:
            time = min(each.time for each in holdings if each.snapshot == snapshot)
            return Kept(snapshot=snapshot, time=time, seconds=told.seconds if told else None)
    return told


def _count_progress(status: JobStatus, step: int) -> None:
    if step > status.highest_kept_step:
        status.highest_kept_step, failure = step, status.last_failure
        # To come closer to an error that will repeat is no progress.
        if not (failure and failure.repeatable and step < (failure.step or 0)):
            status.failures_in_a_row = 0


def must_flush(before: Plan, after: Plan) -> SnapshotId | None:
    """The snapshot that `after` would lose by letting pods go."""
    snapshot = _unsaved(before)
    staying = [pod for pod in after.members if not pod.leaving]
    return None if snapshot in covered(_holdings(staying)) else snapshot


def flush(plan: Plan, snapshot: SnapshotId) -> None:
    """A pod that leaves sees to its own shards, with or without a driver."""
    if leaving := next((pod for pod in plan.members if pod.leaving and _holds(pod, snapshot)), None):
        plan.status.message = f"Waiting for pod {leaving.name} to hand over step {snapshot.step}."
        return
    done = max((each.fraction for each in _flushes(plan, snapshot)), default=0)
    plan.status.message = f"Writing step {snapshot.step} from memory to the volume: {done:.0%}."
    _order_flush(plan, snapshot)


def flush_while_waiting(plan: Plan) -> None:
    attempt = plan.status.attempt
    waiting = attempt and not plan.live_attempt and plan.age(attempt.since) >= WAITING_SECONDS
    if waiting and (snapshot := _unsaved(plan)):
        _order_flush(plan, snapshot)


def _order_flush(plan: Plan, snapshot: SnapshotId) -> None:
    assert plan.status.attempt
    holder = next((pod for pod in plan.members if _holds(pod, snapshot) and not pod.leaving), None)
    if holder and not _flushes(plan, snapshot):
        order = Order(job_uid=plan.job.uid, attempt=plan.status.attempt.number, action=Action.HALT)
        plan.decision.orders.setdefault(holder.name, order.model_copy(update={"flush": snapshot}))


def _unsaved(plan: Plan) -> SnapshotId | None:
    """The newest snapshot, if it is past the newest checkpoint and no write of it has come to an end."""
    saved = plan.status.latest_checkpoint
    for snapshot in covered(_holdings(plan.members))[:1]:
        tried = any(each.over for each in _flushes(plan, snapshot))
        if not tried and (saved is None or snapshot.order > saved.order):
            return snapshot
    return None


def _holdings(pods: Iterable[Pod]) -> list[Holding]:
    return [holding for pod in pods if pod.answer for holding in pod.answer.holdings]


def _holds(pod: Pod, snapshot: SnapshotId) -> bool:
    return any(each.snapshot == snapshot for each in _holdings([pod]))


def _flushes(plan: Plan, snapshot: SnapshotId) -> list[Flush]:
    flushes = (pod.answer.flush for pod in plan.members if pod.answer)
    return [each for each in flushes if each and each.snapshot == snapshot]
