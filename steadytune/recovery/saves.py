"""A save on request. It is asked of the leader until the status holds an answer, so none is lost."""

from steadytune.protocol import Action, Order
from steadytune.recovery.plan import Plan
from steadytune.spec import SAVE_ANNOTATION
from steadytune.status.job import AttemptState, Phase, SaveRequest


def answer_request(plan: Plan) -> None:
    value, status, attempt = plan.job.save, plan.status, plan.live_attempt
    if not value or (status.save_request and status.save_request.value == value):
        return
    leader = plan.members[0] if status.pods else None
    report = leader and leader.report
    taken = report.save_request if report and report.save_request else SaveRequest(value="")
    training = attempt and attempt.trained and attempt.state is AttemptState.ACTIVE
    if taken.value == value and taken.step is not None:
        status.save_request = taken
        plan.tell("Saved", f"Saved step {taken.step}, as {SAVE_ANNOTATION} asked.")
    elif not plan.job.spec.checkpoint.enabled:
        _refuse(plan, "spec.checkpoint.enabled is false. Enable it, then ask again")
    elif plan.ended or status.phase is Phase.SUSPENDED:
        _refuse(plan, f"the job is not training; it is {status.phase}")
    elif leader and leader.answer and attempt and training and taken.value != value:
        order = Order(job_uid=plan.job.uid, attempt=attempt.number, action=Action.RUN, save=value)
        plan.decision.orders.setdefault(leader.name, order)


def _refuse(plan: Plan, why: str) -> None:
    plan.status.save_request = SaveRequest(value=plan.job.save)
    plan.tell("NotSaved", f"{SAVE_ANNOTATION} asks for a save, but {why}.", warning=True)
