"""When a new pod may join its predecessor's gang, and when the whole job must be admitted anew."""

from steadytune.recovery import causes, restarts
from steadytune.recovery.plan import Plan
from steadytune.recovery.world import Obstacle, Pod, PodState
from steadytune.status import Gang

# After a warned stop a pod needs a moment to end. Waiting for that keeps the job's quota.
VACATE_SECONDS = 15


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
        just_stopped = status.attempt and plan.age(status.attempt.since) < VACATE_SECONDS
        if just_stopped and all(_is_vacating(plan, pod) for pod in in_the_way):
            return False
    plan.replace(list(status.pods))
    name = plan.job.gang_name(status.pods_named)
    status.gang = Gang(name=name, pod_hash=plan.job.pod_hash, avoid_nodes=restarts.bad_nodes(plan))
    plan.tell("Queued", f"{_request(plan)} as the group {name}.")
    return True


def _is_vacating(plan: Plan, pod: Pod) -> bool:
    return pod.dead or (pod.leaving and not causes.is_lost(plan, pod))


def nodes_to_avoid(plan: Plan) -> list[str]:
    """Kueue matches a replacement to its place by its affinity, among other things."""
    gang, scheduling = plan.status.gang, plan.job.scheduling
    return (
        gang.avoid_nodes if gang and scheduling and scheduling.gang == "kueue" else restarts.bad_nodes(plan)
    )


def admission(plan: Plan) -> Obstacle | None:
    waiting = [pod for pod in plan.members if pod.state is PodState.PENDING and not pod.node]
    if not (plan.status.gang and waiting):
        return None
    return Obstacle(f"{_request(plan)}. {waiting[0].message}".strip(), fatal=False)


def _request(plan: Plan) -> str:
    scheduling = plan.job.scheduling
    assert scheduling
    queue = f" from the queue {scheduling.queue}" if scheduling.queue else ""
    return f"Waiting for {scheduling.gang} to admit the job{queue}"


def write_off_lost_pods(plan: Plan) -> None:
    """A pod on a dead node never ends, and its gang would keep the quota that the next one waits for."""
    current = plan.status.gang and plan.status.gang.name
    plan.decision.write_off = [
        pod.name
        for pod in plan.outsiders
        if pod.holds_quota
        and pod.gang != current
        and pod.state is PodState.LEAVING
        and causes.is_lost(plan, pod)
    ]
