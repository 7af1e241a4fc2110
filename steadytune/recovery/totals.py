"""Adds what one decision learnt to `status.totals`. A decision that is not stored thus counts nothing."""

from enum import StrEnum

from steadytune.recovery import deadline
from steadytune.recovery.plan import Plan
from steadytune.status.job import Attempt, AttemptState, FailureKind, JobStatus, Phase


class StopReason(StrEnum):
    """Why an attempt ended without a failure."""

    EVICTED = "Evicted"
    SUSPENDED = "Suspended"
    EDITED = "Edited"
    RESIZED = "Resized"


RESTART_CAUSES = (*FailureKind, *StopReason)
SAVING = "Saving"
LOSS_CAUSES = (*RESTART_CAUSES, SAVING)


def count_saves(plan: Plan) -> None:
    totals, leader = plan.status.totals, plan.leader_report
    totals.saves.until = totals.saves.until or plan.now
    if leader and leader.saves.count > totals.saves.count:  # A new leader has none until it is launched.
        totals.saves = leader.saves.model_copy(deep=True)


def count_setbacks(plan: Plan, before: JobStatus) -> None:
    status, totals = plan.status, plan.status.totals
    if plan.decision.recovery_seconds is not None:
        totals.recovery.add(plan.decision.recovery_seconds)
    if (failure := status.last_failure) and failure != before.last_failure:
        totals.failures[failure.kind] = totals.failures.get(failure.kind, 0) + 1

    workers = (len(status.pods) or plan.job.spec.nodes) * plan.job.spec.workers_per_node

    def lose(cause: str | None, seconds: float) -> None:
        if cause and seconds > 0:
            lost = totals.lost_worker_seconds
            lost[cause] = lost.get(cause, 0) + seconds * workers

    lose(SAVING, status.time.blocked_seconds - before.time.blocked_seconds)
    lose(totals.cause, status.time.redone_seconds - before.time.redone_seconds)
    was, live = before.attempt, plan.live_attempt
    if was and was.state is not AttemptState.ENDED and not (live and live.number == was.number):
        totals.cause = _why_ended(plan, was)
    lose(totals.cause, status.time.recovering_seconds - before.time.recovering_seconds)
    if totals.cause and status.restarts > before.restarts:
        totals.restarts[totals.cause] = totals.restarts.get(totals.cause, 0) + 1


def _why_ended(plan: Plan, attempt: Attempt) -> str:
    failure = plan.status.last_failure
    if failure and failure.attempt == attempt.number:
        return failure.kind
    if plan.job.spec.suspend:
        return StopReason.SUSPENDED
    # Only an edit can follow a success or a deadline.
    over = plan.status.phase is Phase.SUCCEEDED or deadline.has_passed(plan)
    if over or plan.job.attempt_hash != attempt.spec_hash:
        return StopReason.EDITED
    return StopReason.RESIZED if attempt.resizing else StopReason.EVICTED
