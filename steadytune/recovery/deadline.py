"""`spec.activeDeadlineSeconds`. Its clock runs only while the job holds nodes, so a queue costs nothing."""

from steadytune.recovery.plan import Plan
from steadytune.status.job import Phase

REASON = "DeadlineExceeded"


def keep_time(plan: Plan) -> None:
    status = plan.status
    if plan.live_attempt or any(pod.node and not pod.dead for pod in plan.members):
        status.active_since = status.active_since or plan.now
    else:
        status.active_seconds, status.active_since = _seconds_held(plan), None


def has_passed(plan: Plan) -> bool:
    limit = plan.job.spec.active_deadline_seconds
    return limit is not None and _seconds_held(plan) >= limit


def end_job(plan: Plan) -> None:
    limit = plan.job.spec.active_deadline_seconds
    message = (
        f"Stopped at step {plan.status.step} by the deadline of {limit} s. "
        "Raise or remove spec.activeDeadlineSeconds, and the job goes on."
    )
    plan.end(Phase.FAILED, message, REASON)


def _seconds_held(plan: Plan) -> float:
    return plan.status.active_seconds + plan.age(plan.status.active_since)
