"""Prometheus metrics. The operator serves them, so they outlive the pods."""

from prometheus_client import Counter, Gauge, Histogram

from steadytune.recovery import Decision
from steadytune.status import JobStatus, Phase

# Prometheus has a label `job` of its own.
_LABELS = ("namespace", "finetunejob")
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300, 900)


def _histogram(name: str, text: str) -> Histogram:
    return Histogram(f"steadytune_{name}", text, _LABELS, buckets=_SECONDS)


def _gauge(name: str, text: str, *labels: str) -> Gauge:
    return Gauge(f"steadytune_{name}", text, (*_LABELS, *labels))


BLOCKED = _histogram("checkpoint_blocked_seconds", "Time that training stood still for a save.")
WRITE = _histogram("checkpoint_write_seconds", "Time that the slowest rank took to write and sync its shard.")
COMMIT = _histogram("checkpoint_commit_seconds", "Time from a step's end until its checkpoint was committed.")
RECOVERY = _histogram("recovery_seconds", "Time from a failure until training went on.")
CHECKPOINT_STEP = _gauge("checkpoint_step", "Step of the latest complete checkpoint.")
CHECKPOINT_BYTES = _gauge("checkpoint_bytes", "Size of the latest complete checkpoint.")
CHECKPOINT_TIME = _gauge("checkpoint_timestamp_seconds", "When the latest complete checkpoint was committed.")
STEP = _gauge("step", "Last completed step.")
LOSS = _gauge("loss", "Loss of the last completed step.")
PHASE = _gauge("phase", "1 for the job's phase, 0 for the others.", "phase")
RESTARTS = _gauge("restarts", "Attempts after the first, as in the job's status.")
FAILURES = Counter("steadytune_failures", "Failures by first cause.", (*_LABELS, "kind"))
RECONCILE_ERRORS = Counter("steadytune_reconcile_errors", "Passes over a job that failed and were retried.")

_PER_JOB = (
    *(BLOCKED, WRITE, COMMIT, RECOVERY, CHECKPOINT_STEP, CHECKPOINT_BYTES, CHECKPOINT_TIME),
    *(STEP, LOSS, PHASE, RESTARTS, FAILURES),
)


def count(key: tuple[str, str], old: JobStatus, decision: Decision) -> None:
    """Call it once the decision's status is stored: only then will no later decision repeat its news."""
    for checkpoint in decision.commits:
        BLOCKED.labels(*key).observe(checkpoint.timings.blocked_seconds)
        WRITE.labels(*key).observe(checkpoint.timings.write_seconds)
        COMMIT.labels(*key).observe(checkpoint.timings.commit_seconds)
    if decision.recovery_seconds is not None:
        RECOVERY.labels(*key).observe(decision.recovery_seconds)
    if (failure := decision.status.last_failure) and failure != old.last_failure:
        FAILURES.labels(*key, failure.kind).inc()


def show(key: tuple[str, str], status: JobStatus) -> None:
    STEP.labels(*key).set(status.step)
    RESTARTS.labels(*key).set(status.restarts)
    for phase in Phase:
        PHASE.labels(*key, phase).set(status.phase is phase)
    if status.loss is not None:
        LOSS.labels(*key).set(status.loss)
    if checkpoint := status.latest_checkpoint:
        CHECKPOINT_STEP.labels(*key).set(checkpoint.step)
        CHECKPOINT_BYTES.labels(*key).set(checkpoint.bytes)
        CHECKPOINT_TIME.labels(*key).set(checkpoint.time.timestamp())


def forget(key: tuple[str, str]) -> None:
    for metric in _PER_JOB:
        metric.remove_by_labels(dict(zip(_LABELS, key, strict=True)))
