"""Puts a FineTuneJob in the policy's terms, with whatever keeps it from getting pods. No side effects."""

from steadytune import paths
from steadytune.bounded import MESSAGE_LIMIT
from steadytune.errors import BadInput
from steadytune.recovery import Job, Obstacle
from steadytune.spec import DISCARD_ANNOTATION, RETRY_ANNOTATION, SAVE_ANNOTATION, AnySpec
from steadytune.spec.jobfile import parse_spec
from steadytune_operator.gangs import scheduling_of
from steadytune_operator.kube import Object
from steadytune_operator.pods import VOLUME_ROOT


class JobReader:
    """Hands out the same `Job` until something changes, as parsing and hashing a spec outweigh a pass."""

    def __init__(self, own_namespace: str) -> None:
        self._own_namespace = own_namespace
        self._last: Job | None = None

    def read(
        self,
        job: Object,
        claim: Object | None,
        refusal: Obstacle | None,
        default_queue: str | None = None,
        folder_owner: str | None = None,
    ) -> Job:
        """`folder_owner` names another job whose run folder this one asks for."""
        metadata, last = job["metadata"], self._last
        spec = last.spec if last and last.generation == metadata["generation"] else parse_spec(job["spec"])
        annotations = metadata.get("annotations", {})
        current = Job(
            uid=metadata["uid"],
            name=metadata["name"],
            spec=spec,
            generation=metadata["generation"],
            retry=annotations.get(RETRY_ANNOTATION, ""),
            save=annotations.get(SAVE_ANNOTATION, "")[:MESSAGE_LIMIT],
            discard=annotations.get(DISCARD_ANNOTATION, "")[:MESSAGE_LIMIT],
            scheduling=scheduling_of(spec, metadata.get("labels", {}), default_queue),
            obstacle=self._check_namespace(metadata["namespace"])
            or _check_paths(spec)
            or _check_claim(spec, claim)
            or _check_folder(folder_owner)
            or (refusal if refusal and refusal.fatal else None),
            refusal=refusal,
            labels=metadata.get("labels", {}),
        )
        self._last = last if last and last == current else current
        return self._last

    def _check_namespace(self, namespace: str) -> Obstacle | None:
        if namespace != self._own_namespace:
            return None
        return Obstacle(
            f"{namespace} is the operator's own namespace, where a pod could use its key and its rights. "
            "Create the job in another.",
            fatal=True,
        )


def _check_paths(spec: AnySpec) -> Obstacle | None:
    try:
        paths.check_names(spec, VOLUME_ROOT)
    except BadInput as error:
        return Obstacle(str(error), fatal=True)
    return None


def _check_folder(owner: str | None) -> Obstacle | None:
    if owner is None:
        return None
    return Obstacle(
        f"spec.storage.path: that run folder belongs to the FineTuneJob {owner}. Create this job again with "
        f"another path, or delete {owner} to go on with its run.",
        fatal=False,
        reason="RunFolder",
    )


def _check_claim(spec: AnySpec, claim: Object | None) -> Obstacle | None:
    assert spec.storage
    name = f"spec.storage.claimName: the PersistentVolumeClaim {spec.storage.claim_name}"
    if claim is None:
        # It may be the next document in the same `kubectl apply`.
        return Obstacle(
            f"{name} does not exist in this namespace. Create it, and the job starts.",
            fatal=False,
            reason="ClaimMissing",
        )
    modes = claim["spec"].get("accessModes", [])
    if modes == ["ReadOnlyMany"]:
        return Obstacle(f"{name} is ReadOnlyMany. Create the job again with a writable claim.", fatal=True)
    if spec.most_pods > 1 and "ReadWriteMany" not in modes:
        return Obstacle(
            f"{name} is {', '.join(modes)}, but {spec.most_pods} nodes must share it. "
            "Use a ReadWriteMany claim, or set spec.nodes to 1 and spec.spareNodes to 0.",
            fatal=True,
        )
    return None
