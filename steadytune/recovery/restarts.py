"""After a failure: whether to try again, how soon, and where not to."""

from collections import Counter

from steadytune.recovery.plan import Plan
from steadytune.recovery.world import Obstacle, Pod
from steadytune.spec import RETRY_ANNOTATION
from steadytune.status import Failure, FailureKind, Phase, Strike

UNCOUNTED = (FailureKind.NODE_LOST, FailureKind.STOP_TIMEOUT)
# So many failures on one node within so long are unlikely to be chance.
STRIKES = 3
STRIKE_SECONDS = 3600
MAX_PAUSE_SECONDS = 30
# When more nodes than this seem to have bad GPUs, the job or the whole cluster is the likelier cause.
MAX_BAD_NODES = 8
_MAY_BE_THE_NODE = (FailureKind.CRASH, FailureKind.HANG, FailureKind.NETWORK, FailureKind.HARDWARE)


def count(plan: Plan, failure: Failure) -> None:
    """Records the failure, and ends the job if another try is pointless or over the limit."""
    status, limit = plan.status, plan.job.spec.recovery.max_restarts
    previous, status.last_failure = status.last_failure, failure
    if failure.kind is FailureKind.BAD_INPUT:
        plan.end(Phase.FAILED, failure.message, failure.kind)
        return
    if failure.kind not in UNCOUNTED and not _is_new_bad_node(plan, failure):
        status.failures_in_a_row += 1
    if status.failures_in_a_row > 1 and previous and _is_repeat(previous, failure):
        plan.end(Phase.FAILED, f"{failure.describe()} It happened twice at the same step.", failure.kind)
    elif status.failures_in_a_row > limit:
        plan.end(
            Phase.FAILED,
            f"{failure.describe()} Gave up after {limit} restarts with no new checkpoint or snapshot "
            f"(spec.recovery.maxRestarts). Fix the cause, then run the job again or set {RETRY_ANNOTATION}.",
            failure.kind,
        )
    else:
        plan.tell(failure.kind, failure.describe(), warning=True)
        _strike(plan, failure)


def _is_new_bad_node(plan: Plan, failure: Failure) -> bool:
    """A hardware fault is free as long as moving helps, which it does not if the pod has come back."""
    if failure.kind is not FailureKind.HARDWARE or failure.node is None:
        return False
    known = bad_nodes(plan)
    return failure.node not in known and len(known) < MAX_BAD_NODES


def _is_repeat(previous: Failure, failure: Failure) -> bool:
    # Two reports of one out-of-memory error differ in their figures.
    same_words = previous.message == failure.message or failure.kind is FailureKind.OUT_OF_MEMORY
    same_place = (previous.kind, previous.step) == (failure.kind, failure.step)
    return previous.repeatable and failure.repeatable and same_place and same_words


def _strike(plan: Plan, failure: Failure) -> None:
    if failure.repeatable or not failure.node or failure.kind not in _MAY_BE_THE_NODE:
        return
    hardware = failure.kind is FailureKind.HARDWARE
    _add_strike(plan, failure.node, STRIKES if hardware else 1)
    if failure.node in bad_nodes(plan) and failure.pod in plan.status.pods:
        why = "has a GPU fault" if hardware else "keeps failing"
        plan.tell("AvoidingNode", f"Node {failure.node} {why}, so its pod moves.", warning=True)
        plan.replace([failure.pod])
    if hardware and plan.job.scheduling and plan.job.scheduling.gang == "kueue":
        plan.status.gang = None  # Its pods must all be alike, so only a new group can keep off the node.


def abandon(plan: Plan, pods: list[Pod]) -> None:
    """Replaces the pods. The scheduler may not know yet that a silent one's node is dead, so we tell it."""
    for pod in pods:
        if pod.node and pod.silent_since:
            _add_strike(plan, pod.node, STRIKES)
    plan.replace([pod.name for pod in pods])


def _add_strike(plan: Plan, node: str, weight: int) -> None:
    plan.status.strikes = [*plan.status.strikes[-31:], Strike(node=node, weight=weight, time=plan.now)]


def bad_nodes(plan: Plan) -> list[str]:
    recent: Counter[str] = Counter()
    for strike in plan.status.strikes:
        recent[strike.node] += strike.weight if plan.age(strike.time) < STRIKE_SECONDS else 0
    return sorted(node for node, strikes in recent.items() if strikes >= STRIKES)


def pause(plan: Plan) -> Obstacle | None:
    """The first two restarts are immediate. Later ones slow down, so that a short outage passes."""
    status = plan.status
    if status.failures_in_a_row < 3 or status.attempt is None:
        return None
    wait = min(2 ** min(status.failures_in_a_row - 2, 8), MAX_PAUSE_SECONDS)
    if plan.age(status.attempt.since) >= wait:
        return None
    return Obstacle(f"Waiting {wait} s after {status.failures_in_a_row} failures in a row.", fatal=False)
