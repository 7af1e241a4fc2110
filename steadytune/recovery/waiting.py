"""What keeps the job from training at its full size, and how the status says so."""

from steadytune.protocol import PROTOCOL
from steadytune.recovery import gangs, restarts
from steadytune.recovery.plan import Plan
from steadytune.recovery.world import Obstacle, Pod, PodState
from steadytune.spec import RETRY_ANNOTATION
from steadytune.status.job import Phase, Shortage


def for_members(plan: Plan) -> Obstacle | None:
    """Of several reasons, it prefers one that will not pass by itself."""
    found = [each for pod in plan.members if (each := _why_not_ready(plan, pod))]
    return min(found, key=lambda each: (not each.fatal, each.reason is None), default=None)


def summarize(plan: Plan) -> None:
    status, obstacle = plan.status, plan.obstacle
    if obstacle and obstacle.reason:
        _show(plan, Shortage.WAITING, obstacle, warn=obstacle.reason != gangs.QUEUED)
        condition = status.condition(Shortage.WAITING)
        assert condition
        too_few = f" With {status.too_few_nodes} nodes, it lacks memory." * bool(status.too_few_nodes)
        since = f"Waiting since {condition.last_transition_time:%F %T} UTC."
        status.message = f"{obstacle.message}{too_few} {since}"
        status.time_left = None
    else:
        _show(plan, Shortage.WAITING, None)

    size, wanted = len(status.pods), plan.job.spec.nodes
    if not 0 < size < wanted:
        _show(plan, Shortage.FEWER_NODES, None)
    elif status.phase is Phase.RUNNING:
        absent = (plan.pods.get(name) or Pod(name, PodState.GONE) for name in status.spares)
        why = next((each for pod in absent if (each := _why_not_ready(plan, pod)) and each.reason), None)
        message = f"Training on {size} of {wanted} nodes. {why.message if why else ''}".strip()
        _show(plan, Shortage.FEWER_NODES, Obstacle(message, False, Shortage.FEWER_NODES))


def _show(plan: Plan, shortage: Shortage, obstacle: Obstacle | None, warn: bool = True) -> None:
    status, old = plan.status, plan.status.condition(shortage)
    if obstacle and obstacle.reason:
        if warn and not (old and old.reason == obstacle.reason):
            plan.tell(shortage, obstacle.message, warning=True)
        status.set_condition(shortage, True, obstacle.reason, obstacle.message, plan.now)
    elif status.is_true(shortage):
        status.set_condition(shortage, False, "Resolved", "", plan.now)


def _why_not_ready(plan: Plan, pod: Pod) -> Obstacle | None:
    if pod.name not in plan.pods and (why := restarts.pause_for_new_pods(plan) or plan.job.refusal):
        return why
    if pod.state is not PodState.RUNNING:
        message = f"Waiting for pod {pod.name}{pod.message and ': '}{pod.message.removesuffix('.')}."
        if pod.barred_nodes and not pod.node:
            message += (
                f" It keeps off {', '.join(pod.barred_nodes)} after a fault there. "
                f"If that is mended, change the annotation {RETRY_ANNOTATION}."
            )
        return Obstacle(message, fatal=False, reason=pod.waits_for)
    if pod.answer is None:
        return Obstacle(f"Waiting for the agent in pod {pod.name} to answer.", fatal=False)
    if pod.answer.protocol != PROTOCOL:
        return Obstacle(
            f"The trainer in pod {pod.name} speaks protocol {pod.answer.protocol}, and this operator "
            f"{PROTOCOL}. Set spec.image to a trainer of the operator's release.",
            fatal=False,
            reason="OtherProtocol",
        )
    folder = pod.answer.folder
    if folder is None:
        return Obstacle(f"Waiting for pod {pod.name} to read the run folder.", fatal=False)
    return Obstacle(folder.obstacle, folder.fatal, "RunFolder") if folder.obstacle else None
