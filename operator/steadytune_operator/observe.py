"""Puts Kubernetes objects in the policy's terms. No side effects."""

from datetime import datetime

from steadytune.recovery import Obstacle, Pod, PodState
from steadytune.spec import JobSpec
from steadytune.status import HOST_MEMORY_ADVICE, FailureKind
from steadytune_operator.kube import Object
from steadytune_operator.pods import CONTAINER, HASH_ANNOTATION


def read_pod(pod: Object) -> Pod:
    metadata, status = pod["metadata"], pod.get("status", {})
    conditions = {each["type"]: each for each in status.get("conditions", [])}
    states = {each["name"]: each.get("state", {}) for each in status.get("containerStatuses", [])}
    trainer = states.get(CONTAINER, {})
    deleted = "deletionTimestamp" in metadata
    kind, message = FailureKind.NODE_LOST, ""
    if "terminated" in trainer or status.get("phase") in ("Succeeded", "Failed"):
        state = PodState.EXITED
        disrupted = deleted or conditions.get("DisruptionTarget", {}).get("status") == "True"
        kind, message = _explain_exit(status, trainer.get("terminated", {}), disrupted)
    elif deleted:
        state = PodState.LEAVING
    elif "running" in trainer and status.get("podIP"):
        state = PodState.RUNNING
    else:
        state, message = PodState.PENDING, _explain_wait(status, conditions)
    return Pod(
        name=metadata["name"],
        state=state,
        pod_hash=metadata.get("annotations", {}).get(HASH_ANNOTATION, ""),
        address=status.get("podIP") if "running" in trainer else None,
        node=pod["spec"].get("nodeName"),
        ready=conditions.get("Ready", {}).get("status") == "True",
        message=message,
        exit_kind=kind,
        silent_since=_ignored_since(status, conditions) if state is PodState.PENDING else None,
    )


def _ignored_since(status: Object, conditions: dict[str, Object]) -> datetime | None:
    """A pod that is bound to a dead node would stay pending for minutes. A live kubelet sets startTime."""
    scheduled = conditions.get("PodScheduled", {})
    if scheduled.get("status") != "True" or "startTime" in status:
        return None
    return datetime.fromisoformat(scheduled["lastTransitionTime"])


def _explain_exit(status: Object, ended: Object, disrupted: bool) -> tuple[FailureKind, str]:
    if disrupted:
        return (
            FailureKind.NODE_LOST,
            f"The pod was ended before it could save. {status.get('message', '')}".strip(),
        )
    if ended.get("reason") == "OOMKilled":
        return FailureKind.OUT_OF_MEMORY, f"The pod was killed for lack of memory. {HOST_MEMORY_ADVICE}"
    if status.get("reason"):
        return (
            FailureKind.CRASH,
            f"The kubelet ended the pod ({status['reason']}): {status.get('message', '')}",
        )
    code = ended.get("exitCode")
    if code in (137, 143):
        return (
            FailureKind.NODE_LOST,
            f"The pod's agent was ended by signal {code - 128}, or its node restarted.",
        )
    last_words = " ".join(ended.get("message", "").split())[-500:]
    return (
        FailureKind.CRASH,
        f"The pod's agent exited with status {code}. Check spec.image. {last_words}".strip(),
    )


def _explain_wait(status: Object, conditions: dict[str, Object]) -> str:
    scheduled = conditions.get("PodScheduled", {})
    reasons = [scheduled] if scheduled.get("status") == "False" else []
    for container in status.get("initContainerStatuses", []) + status.get("containerStatuses", []):
        reasons += filter(None, [container.get("state", {}).get("waiting")])
    text = next((": ".join(filter(None, [each.get("reason"), each.get("message")])) for each in reasons), "")
    # The kubelet says `secret "hf" not found` or `couldn't find key token in Secret team/hf`, and retries.
    if text.startswith("CreateContainerConfigError") and "secret" in text.lower():
        return (
            f"{text}. Create the Secret with that key in the job's namespace, and the job starts; "
            "or correct spec.model.tokenSecret or spec.podTemplate."
        )
    return text


def check_claim(spec: JobSpec, claim: Object | None) -> Obstacle | None:
    assert spec.storage
    name = f"spec.storage.claimName: the PersistentVolumeClaim {spec.storage.claim_name}"
    if claim is None:
        # It may be the next document in the same `kubectl apply`.
        return Obstacle(
            f"{name} does not exist in this namespace. Create it, and the job starts.", fatal=False
        )
    modes = claim["spec"].get("accessModes", [])
    if modes == ["ReadOnlyMany"]:
        return Obstacle(f"{name} is ReadOnlyMany. Create the job again with a writable claim.", fatal=True)
    if spec.nodes > 1 and "ReadWriteMany" not in modes:
        return Obstacle(
            f"{name} is {', '.join(modes)}, but {spec.nodes} nodes must share it. "
            "Use a ReadWriteMany claim, or set spec.nodes to 1.",
            fatal=True,
        )
    return None
