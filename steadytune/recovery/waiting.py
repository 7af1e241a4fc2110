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
        _show(plan, Shortage.WAITING, obstacle.reason, obstacle.message)
        condition = status.condition(Shortage.WAITING)
        assert condition
        too_few = f" With {status.too_few_nodes} nodes, it lacks memory." if status.too_few_nodes else ""
        since = f"Waiting since {condition.last_transition_time:%F %T} UTC."
        status.message = f"{obstacle.message}{too_few} {since}"
        status.time_left = None
    else:
        plan.resolve(Shortage.WAITING)

    size, wanted = len(status.pods), plan.job.spec.nodes
    if not 0 < size < wanted:
        plan.resolve(Shortage.FEWER_NODES)
    elif status.phase is Phase.RUNNING:
        absent = (plan.pods.get(name) or Pod(name, PodState.GONE) for name in status.spares)
        why = next((each for pod in absent if (each := _why_not_ready(plan, pod)) and each.reason), None)
        message = f"Training on {size} of {wanted} nodes. {why.message if why else ''}".strip()
        _show(plan, Shortage.FEWER_NODES, Shortage.FEWER_NODES, message)


def _show(plan: Plan, shortage: Shortage, reason: str, message: str) -> None:
    old = plan.status.condition(shortage)
    if reason != gangs.QUEUED and not (old and old.reason == reason):
        plan.tell(shortage, message, warning=True)
    plan.status.set_condition(shortage, True, reason, message, plan.now)


def _why_not_ready(plan: Plan, pod: Pod) -> Obstacle | None:
    if pod.name not in plan.pods and (why := restarts.pause_for_new_pods(plan) or plan.job.refusal):
        return why
    if pod.state is not PodState.RUNNING:
        detail = f": {pod.message.removesuffix('.')}" if pod.message else ""
        message = f"Waiting for pod {pod.name}{detail}."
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
