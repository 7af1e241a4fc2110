"""When a new pod may join its predecessor's gang, and when the whole job must be admitted anew."""

import math

from steadytune.recovery import causes, restarts
from steadytune.recovery.plan import Plan
from steadytune.recovery.world import Obstacle, Pod, PodState
from steadytune.status.job import Gang

# After a warned stop a pod needs a moment to end. Waiting for that keeps the job's quota.
VACATE_SECONDS = 15
QUEUED = "Queued"
GATED = "SchedulingGated"


def renew(plan: Plan) -> None:
    """Between attempts, it begins a new gang if the missing pods will never get into the present one."""
    status = plan.status
    if plan.job.scheduling is None:
        status.gang = None
        return
    is_blocked = any(_is_stuck(plan, pod) for pod in _in_the_way(plan))
    if not plan.live_attempt and (is_blocked or _is_outdated(plan)):
        plan.replace(plan.names)
        name = plan.job.gang_name(status.pods_named)
        status.gang = Gang(name=name, pod_hash=plan.job.pod_hash, avoid_nodes=restarts.bad_nodes(plan))
        plan.tell(QUEUED, f"{_request(plan)} as the group {name}.")


def has_room(plan: Plan) -> bool:
    """Whether the missing pods can be made now."""
    return plan.job.scheduling is None or not (_is_outdated(plan) or _in_the_way(plan))


def _is_outdated(plan: Plan) -> bool:
    return plan.status.gang is None or plan.status.gang.pod_hash != plan.job.pod_hash


def _in_the_way(plan: Plan) -> list[Pod]:
    """The pods that still hold the quota which the missing ones need."""
    gang = plan.status.gang
    if not (gang and plan.missing):
        return []
    return [pod for pod in plan.outsiders if pod.holds_quota and pod.gang == gang.name]


def _is_stuck(plan: Plan, pod: Pod) -> bool:
    """A silent one will be written off instead."""
    attempt = plan.status.attempt
    waited = min(plan.age(pod.deleted_at), plan.age(attempt.since) if attempt else math.inf)
    needs_its_place = any(name not in plan.pods for name in plan.status.pods)
    return needs_its_place and not pod.silent_since and waited >= VACATE_SECONDS


def admission(plan: Plan) -> Obstacle | None:
    waiting = [pod for pod in plan.members if pod.state is PodState.PENDING and not pod.node]
    scheduling, spec = plan.job.scheduling, plan.job.spec
    if kueue := scheduling and scheduling.gang == "kueue":  # What it has let go waits only for a node.
        waiting = [pod for pod in waiting if pod.waits_for == GATED]
    if not (plan.status.gang and waiting):
        return None
    message = f"{_request(plan)}."
    if why := waiting[0].message.strip().removesuffix("."):
        message += f" {why}."
    if kueue and spec.is_elastic:
        message += (
            f" Kueue admits all {spec.most_pods} pods or none, whatever spec.minNodes is, "
            "and spec.spareNodes needs quota too."
        )
    return Obstacle(message, fatal=False, reason=QUEUED)


def _request(plan: Plan) -> str:
    scheduling = plan.job.scheduling
    assert scheduling
    queue = f" from the queue {scheduling.queue}" if scheduling.queue else ""
    return f"Waiting for {scheduling.gang} to admit the job{queue}"


def write_off_lost_pods(plan: Plan) -> None:
    """A pod on a dead node never ends, and would keep the quota that its replacement waits for."""
    plan.decision.write_off = [
        pod.name for pod in plan.outsiders if pod.state is PodState.LEAVING and causes.is_overdue(plan, pod)
    ]
