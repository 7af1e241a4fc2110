"""Writes a job's status, and the Events that follow from it."""

import logging
import random
from datetime import UTC, datetime

from steadytune.recovery import Decision, Notice
from steadytune.spec import API_VERSION, KIND
from steadytune.status.job import JobStatus, Shortage, Trouble
from steadytune.text import printable, shorten
from steadytune.units import show_bytes, show_seconds
from steadytune_operator.kube import ApiError, Kube, Object, core, job_path

log = logging.getLogger(__name__)

PROGRESS_SECONDS = 3
# Of all jobs together, so that a restart's writes never queue behind mere progress.
PROGRESS_WRITES_PER_SECOND = 25
_CLOCK = {"time": True, "attempt": {"counted"}, "totals": {"lost_worker_seconds"}}
# The next decision derives these again from the reports, so they can wait, and may be lost.
_PROGRESS = {
    **_CLOCK,
    **dict.fromkeys(("step", "loss", "eval_loss", "tokens_per_second", "time_left", "message"), True),
    **dict.fromkeys(("model_flops_per_second", "model_flops_utilization"), True),
    **dict.fromkeys(("latest_checkpoint", "latest_snapshot", "highest_kept_step", "failures_in_a_row"), True),
    "totals": {"lost_worker_seconds", "saves"},
}
# Each of these has one Event, which tells the latest, or they would bury the others.
_RECURRING = {"Checkpoint", "Saved", *Trouble, *Shortage}


def progress_interval(running_jobs: int) -> float:
    """It varies, or the jobs that an operator finds at its start would write in step for ever."""
    return max(PROGRESS_SECONDS, running_jobs / PROGRESS_WRITES_PER_SECOND * random.uniform(0.5, 1.5))


def needs_writing(old: JobStatus, decision: Decision, progress_is_due: bool) -> bool:
    ignored = _CLOCK if progress_is_due else _PROGRESS
    before, after = (each.model_dump(exclude=ignored) for each in (old, decision.status))  # type: ignore[arg-type]
    return before != after or bool(decision.notices)


async def write_status(kube: Kube, job: Object, status: JobStatus) -> Object:
    """Raises Conflict if the job has changed since it was read, so two operators cannot both act on it."""
    path = job_path(job["metadata"]["namespace"], job["metadata"]["name"])
    return await kube.replace(f"{path}/status", job | {"status": status.plain()})


async def post_events(kube: Kube, job: Object, decision: Decision) -> None:
    """Events are a courtesy: failing to post one changes nothing else."""
    metadata = job["metadata"]
    try:
        if decision.commits:
            checkpoint = decision.commits[-1]
            took = f"{show_bytes(checkpoint.bytes)} in {show_seconds(checkpoint.timings.commit_seconds)}"
            message = f"Saved step {checkpoint.step} ({took}) to {checkpoint.path}."
            await _post(kube, metadata, Notice("Checkpoint", message))
        for notice in decision.notices:
            log.info("%s/%s: %s", metadata["namespace"], metadata["name"], printable(notice.message))
            await _post(kube, metadata, notice)
    except ApiError as error:
        log.warning("%s/%s: an Event was not posted: %s", metadata["namespace"], metadata["name"], error)


async def _post(kube: Kube, job: Object, notice: Notice) -> None:
    events, stem = core(job["namespace"], "events"), job["name"][:200].rstrip("-.")
    if notice.reason in _RECURRING:
        name = f"{stem}.{notice.reason.lower()}-{job['uid'][:8]}"
        await kube.apply(events, _event(job, notice, {"name": name}))
    else:
        await kube.create(events, _event(job, notice, {"generateName": f"{stem}-"}))


def _event(job: Object, notice: Notice, metadata: Object) -> Object:
    now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    identity = {field: job[field] for field in ("name", "namespace", "uid")}
    return {
        "metadata": metadata,
        "involvedObject": {"apiVersion": API_VERSION, "kind": KIND, **identity},
        "type": "Warning" if notice.warning else "Normal",
        "reason": notice.reason,
        "message": shorten(notice.message, 1024),
        "source": {"component": "steadytune"},
        "count": 1,
        "firstTimestamp": now,
        "lastTimestamp": now,
    }
