"""Puts a Kubernetes pod in the policy's terms. No side effects."""

from datetime import datetime

from steadytune.recovery import Pod, PodState
from steadytune.status import HOST_MEMORY_ADVICE, FailureKind
from steadytune_operator.gangs import holds_quota
from steadytune_operator.kube import Object
from steadytune_operator.pods import CONTAINER, GANG_ANNOTATION, HASH_ANNOTATION


def read_pod(pod: Object, node: Object | None = None) -> Pod:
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
        silent_since=None
        if state is PodState.EXITED
        else _ignored_since(status, conditions) or _down_since(node),
        gang=metadata.get("annotations", {}).get(GANG_ANNOTATION),
        holds_quota=holds_quota(pod),
        deleted=deleted,
    )


def outlives_trainer(pod: Object) -> bool:
    """Whether sidecars, which a service mesh may have added, keep the pod running and nothing ends them."""
    statuses = pod.get("status", {}).get("containerStatuses", [])
    running = [each["name"] for each in statuses if "terminated" not in each.get("state", {})]
    return bool(running) and CONTAINER not in running and pod["spec"].get("activeDeadlineSeconds") != 1


def _down_since(node: Object | None) -> datetime | None:
    """Nothing in a pending pod's own status tells that its node has died, say while pulling the image."""
    for condition in node["status"]["conditions"] if node else []:
        if condition["type"] == "Ready" and condition["status"] != "True":
            return datetime.fromisoformat(condition["lastTransitionTime"])
    return None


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
    if ended.get("reason") == "Unknown":  # containerd's word for a container that it finds gone.
        return FailureKind.NODE_LOST, "The pod's node or its container runtime restarted."
    code = ended.get("exitCode")
    if code in (137, 143):
        return (
            FailureKind.NODE_LOST,
            f"The pod's agent was ended by signal {code - 128}, or its node restarted.",
        )
    last_words = " ".join(ended.get("message", "").split())
    if len(last_words) > 500:  # Cut at a space, and so never inside a URL.
        last_words = last_words[-500:].split(" ", 1)[-1]
    return (
        FailureKind.CRASH,
        f"The pod's agent exited with status {code}. Check spec.image. {last_words}".strip(),
    )


def _explain_wait(status: Object, conditions: dict[str, Object]) -> str:
    scheduled = conditions.get("PodScheduled", {})
    reasons = [scheduled] if scheduled.get("status") == "False" else []
    for container in status.get("initContainerStatuses", []) + status.get("containerStatuses", []):
        reasons += filter(None, [container.get("state", {}).get("waiting")])
    first = next(iter(reasons), {})
    text = ": ".join(filter(None, [first.get("reason"), first.get("message")]))
    # The kubelet says `secret "hf" not found` or `couldn't find key token in Secret team/hf`, and retries.
    if first.get("reason") == "CreateContainerConfigError" and "secret" in text.lower():
        return (
            f"{text}. Create the Secret with that key in the job's namespace, and the job starts; "
            "or correct spec.model.tokenSecret or spec.podTemplate."
        )
    return text
