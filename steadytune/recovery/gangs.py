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


def form(plan: Plan) -> bool:
    """Makes sure of a gang that the missing pods can join. Returns False if they have to wait."""
    status, gang = plan.status, plan.status.gang
    if plan.job.scheduling is None:
        status.gang = None
        return True
    if gang and gang.pod_hash == plan.job.pod_hash:
        in_the_way = [pod for pod in plan.outsiders if pod.holds_quota and pod.gang == gang.name]
        if not (in_the_way and plan.missing):
            return True
        if not any(_is_stuck(plan, pod) for pod in in_the_way):
            return False
    if plan.live_attempt:
        return False
    plan.replace(plan.names)
    name = plan.job.gang_name(status.pods_named)
    status.gang = Gang(name=name, pod_hash=plan.job.pod_hash, avoid_nodes=restarts.bad_nodes(plan))
    plan.tell(QUEUED, f"{_request(plan)} as the group {name}.")
    return True


def _is_stuck(plan: Plan, pod: Pod) -> bool:
    """A silent one will be written off instead."""
    attempt = plan.status.attempt
    waited = min(plan.age(pod.deleted_at), plan.age(attempt.since) if attempt else math.inf)
    needs_its_place = not plan.pods.keys() >= set(plan.status.pods)
    return needs_its_place and not pod.silent_since and waited >= VACATE_SECONDS


def admission(plan: Plan) -> Obstacle | None:
    waiting = [pod for pod in plan.members if pod.state is PodState.PENDING and not pod.node]
    scheduling, spec = plan.job.scheduling, plan.job.spec
    if kueue := scheduling and scheduling.gang == "kueue":  # What it has let go waits only for a node.
        waiting = [pod for pod in waiting if pod.waits_for == GATED]
    if not (plan.status.gang and waiting):
        return None
    message = f"{_request(plan)}. {waiting[0].message.removesuffix('.')}".strip().removesuffix(".") + "."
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
