"""Finds the first cause among the many errors that one fault sets off."""

from datetime import timedelta

from steadytune.protocol import Collective, WorkerPhase, WorkerReport
from steadytune.recovery.plan import Plan
from steadytune.recovery.world import Pod, PodState
from steadytune.status.job import ADVICE_FOR_SCRIPTS, Attempt, AttemptState, Failure, FailureKind
from steadytune.units import seconds, show_seconds

# What the other pods see when one leaves after a warned stop.
FOLLOWS_A_STOP = (FailureKind.NODE_LOST, FailureKind.NETWORK, FailureKind.STOP_TIMEOUT)
# A new agent on a busy node needs a while to start, however low nodeLostTimeout is set.
FIRST_ANSWER_SECONDS = 60
# After the driver's own outage, its lines to the agents come back up to so far apart.
RECONNECT_SECONDS = 10
# Reports of mere progress are up to so old.
REPORT_SECONDS = 2
# A crash may follow from a bad GPU, a hang from a lost node, and a lost peer from anything.
_DISTANCE = {
    FailureKind.HARDWARE: -1,
    FailureKind.HANG: 1,
    FailureKind.STOP_TIMEOUT: 2,
    FailureKind.NETWORK: 3,
}


def first(plan: Plan, attempt: Attempt) -> Failure | None:
    """The best account so far of why the attempt cannot go on."""
    found = [attempt.cause] if attempt.cause else []
    for pod in plan.members:  # A kubelet's account of a pod is better than our guess.
        if pod.state is PodState.EXITED and pod.exit_kind is not FailureKind.NODE_LOST:
            found = [each for each in found if (each.kind, each.pod) != (FailureKind.NODE_LOST, pod.name)]
    for pod in plan.members:
        report = pod.report_on(attempt.number)
        if report and report.failure:
            found.append(report.failure.model_copy(update={"pod": pod.name, "node": pod.node}))
        if is_lost(plan, pod) and not _has_ended(plan, pod, attempt):
            found.append(loss_of(plan, pod))
    if hang := _hang(plan, attempt):
        # A frozen rank shows its line only while it is halted, so a later account is the better one.
        found = [each for each in found if each.kind is not FailureKind.HANG] + [hang]
    timeout = plan.job.spec.recovery.stop_timeout
    if timeout and attempt.state is AttemptState.STOPPING and plan.waited(attempt.since) > seconds(timeout):
        message = f"The stop did not finish within {timeout}. Raise spec.recovery.stopTimeout, or remove it."
        found.append(Failure(kind=FailureKind.STOP_TIMEOUT, message=message, time=plan.now))
    cause = min(found, key=lambda each: (distance(each), each.time), default=None)
    return cause and cause.model_copy(update={"attempt": attempt.number, "message": _worded(plan, cause)})


def _has_ended(plan: Plan, pod: Pod, attempt: Attempt) -> bool:
    """A script's ranks end one by one, and the others may still have much to do."""
    report = pod.report_on(attempt.number)
    return bool(plan.job.script and report and report.outcome)


def _worded(plan: Plan, cause: Failure) -> str:
    message = cause.message
    for advice, instead in ADVICE_FOR_SCRIPTS.items() if plan.job.script else ():
        message = message.replace(advice, instead)
    return message


def distance(failure: Failure) -> int:
    """Of several failures, the one with the lowest is likeliest to have caused the others."""
    return _DISTANCE.get(failure.kind, 0)


def is_lost(plan: Plan, pod: Pod) -> bool:
    """Positive evidence counts at once. Mere silence may be the driver's own network, so it must last, and
    the pod, its node or its peers must agree."""
    if pod.dead:
        return True
    if pod.silent_since is None:
        return False
    if pod.report and (pod.disrupted or ((pod.refused or pod.leaving) and _others_answer(plan))):
        return True
    if not is_overdue(plan, pod):
        return False
    if not pod.ready or pod.state is PodState.LEAVING:
        return True
    if any(peer.back_since and plan.age(peer.back_since) < RECONNECT_SECONDS for peer in plan.members):
        return False
    peers = [peer.answer for peer in plan.members if peer.answer]
    timeout = seconds(plan.job.spec.recovery.node_lost_timeout)
    idle = max(timeout / 2, timeout - REPORT_SECONDS)
    return bool(plan.live_attempt and peers) and all(
        not peer.running or all(worker.idle_seconds >= idle for worker in peer.workers) for peer in peers
    )


def is_overdue(plan: Plan, pod: Pod) -> bool:
    """Whether it has been silent for `nodeLostTimeout`."""
    timeout = seconds(plan.job.spec.recovery.node_lost_timeout)
    was_heard = pod.report or (plan.live_attempt and pod.name in plan.status.pods)
    starting = pod.state is PodState.RUNNING and not was_heard
    return plan.waited(pod.silent_since) >= (max(timeout, FIRST_ANSWER_SECONDS) if starting else timeout)


def _others_answer(plan: Plan) -> bool:
    return any(pod.answer for pod in plan.pods.values())


def loss_of(plan: Plan, pod: Pod) -> Failure:
    if pod.state is PodState.GONE:
        message = "The pod was deleted before it could save."
    elif pod.state is PodState.EXITED:
        message = pod.message
    elif pod.leaving:
        message = "The pod or its node was ended before it could save."
    elif pod.refused:
        message = "The agent has ended, and its node refuses connections to it."
    else:
        witness = "its peers have stalled" if pod.ready else "its pod or node is not ready"
        message = f"The agent has not answered for {show_seconds(plan.age(pod.silent_since))}, and {witness}."
    attempt = plan.live_attempt
    report = pod.report_on(attempt.number) if attempt else None
    worker = report.workers[0] if report and report.workers else None
    return Failure(
        kind=pod.exit_kind,
        message=message,
        time=pod.silent_since or plan.now,
        rank=worker and worker.rank,
        pod=pod.name,
        node=pod.node,
        phase=worker and worker.phase,
        step=worker and worker.step,
    )


def _hang(plan: Plan, attempt: Attempt) -> Failure | None:
    workers: list[tuple[WorkerReport, Pod]] = []
    for pod in plan.members:
        report = pod.report_on(attempt.number)
        if _has_ended(plan, pod, attempt):
            continue
        if not (report and pod.answer and report.stalled):
            return None
        workers += [(worker, pod) for worker in report.workers]
    if all(_may_be_quiet(worker) for worker, _ in workers):
        return None
    missed = _missed_collectives([worker for worker, _ in workers])

    def innocence(each: WorkerReport) -> tuple[int, ...]:
        """Stacks come late: on a GPU, a rank that waits for its peers stands at some later line."""
        absent, inside = each.rank in missed, any(collective.pending for collective in each.collectives)
        return inside or not absent, not each.frozen, not absent, inside, each.waiting, each.step, each.ticks

    worker, pod = min(workers, key=lambda pair: innocence(pair[0]))
    evidence = ""
    if collective := missed.get(worker.rank):
        evidence = (
            f"It did not enter the {collective.operation} that others wait in (collective "
            f"{collective.number} of group {collective.group}). "
        )
    timeout = plan.job.spec.recovery.hang_timeout
    known = attempt.cause if attempt.cause and attempt.cause.kind is FailureKind.HANG else None
    return Failure(
        kind=FailureKind.HANG,
        message=(
            f"No rank advanced for {timeout}. Rank {worker.rank} {'is frozen' if worker.frozen else 'lags'}"
            f"{f' at {worker.line}' if worker.line else ''}. {evidence}"
            f"The stacks of all ranks are in attempts/{attempt.number:04} in the run folder."
        ),
        time=known.time if known else plan.now - timedelta(seconds=seconds(timeout)),
        rank=worker.rank,
        pod=pod.name,
        node=pod.node,
        phase=worker.phase,
        step=worker.step or (None if worker.phase == WorkerPhase.RUNNING else 0),
    )


def _may_be_quiet(worker: WorkerReport) -> bool:
    """A script that reports no steps and waits for no other rank owes us no sign of progress."""
    return worker.phase == WorkerPhase.RUNNING and not any(each.pending for each in worker.collectives)


def _missed_collectives(workers: list[WorkerReport]) -> dict[int, Collective]:
    """By rank, a collective that a peer is waiting in and that this rank has not entered."""
    pending = (each for worker in workers for each in worker.collectives if each.pending)
    newest = {each.group: each for each in sorted(pending, key=lambda each: each.number)}
    return {
        worker.rank: awaited
        for worker in workers
        for own in worker.collectives
        if (awaited := newest.get(own.group)) and own.number < awaited.number
    }
