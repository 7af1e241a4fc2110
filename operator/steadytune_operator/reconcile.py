"""One pass over one job: observe, decide, store the status, and only then act."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime

import aiohttp

from steadytune.errors import BadInput
from steadytune.jobfile import parse_spec
from steadytune.protocol import token_hash
from steadytune.recovery import Decision, Job, Notice, Obstacle, decide
from steadytune.spec import RETRY_ANNOTATION
from steadytune.status import FailureKind, JobStatus, Phase
from steadytune_operator import metrics
from steadytune_operator.agents import Agents
from steadytune_operator.kube import ApiError, Conflict, Kube, Object, core, job_path
from steadytune_operator.observe import check_claim, read_pod
from steadytune_operator.pods import UID_LABEL, build_pod
from steadytune_operator.status import needs_writing, post_events, write_status
from steadytune_operator.tokens import job_token

# A watch can miss a deletion, and claims are not watched at all.
RESYNC_SECONDS = 30
OBSTACLE_SECONDS = 3


@dataclass(frozen=True)
class Context:
    kube: Kube
    session: aiohttp.ClientSession
    key: bytes
    trainer_image: str


class Reconciler:
    """Keeps what it last read of a job and its pods, so that an agent's report costs no API call."""

    def __init__(self, context: Context, key: tuple[str, str], wake: Callable[[], None]) -> None:
        self._context, self._kube, self._key, self._wake = context, context.kube, key, wake
        self._job: Object = {}
        self._pods: dict[str, Object] = {}
        self._claim: Object | None = None
        self._agents: Agents | None = None
        self._refusal: Obstacle | None = None
        self._fresh_until = self._written_at = self._refused_at = 0.0

    def notice_change(self, job_version: str | None = None) -> None:
        if job_version is None or job_version != self._job.get("metadata", {}).get("resourceVersion"):
            self._fresh_until = 0

    async def reconcile(self) -> float | None:
        """Returns the most seconds until the next pass, or None if the job is gone."""
        if time.monotonic() >= self._fresh_until and not await self._read():
            return None
        old = JobStatus.model_validate(self._job.get("status", {}))
        try:
            job = self._as_job()
        except BadInput as error:
            if await self._store(old, decision := _refuse_spec(old, str(error))):
                await post_events(self._kube, self._job, decision)
            return RESYNC_SECONDS
        assert self._agents
        pods = self._agents.attach([read_pod(pod) for pod in self._pods.values()], old.pods)

        decision = decide(job, old, pods, datetime.now(UTC))
        decision.status.image = old.image or (self._context.trainer_image if decision.create else None)
        if self._refusal and decision.create:
            decision.status.message = self._refusal.message
        stored = await self._store(old, decision)

        for name, order in decision.orders.items():
            self._agents.send(name, order)
        await self._delete(decision.delete)
        await self._create(job, decision)
        if stored:
            await post_events(self._kube, self._job, decision)
        if job.obstacle:
            self._fresh_until = min(self._fresh_until, time.monotonic() + OBSTACLE_SECONDS)
        return (
            RESYNC_SECONDS
            if not decision.status.pods and not job.obstacle and all(p.dead for p in pods)
            else 1
        )

    async def _read(self) -> bool:
        namespace, name = self._key
        self._fresh_until = time.monotonic() + RESYNC_SECONDS
        job = await self._kube.get(job_path(namespace, name))
        if job is None or "deletionTimestamp" in job["metadata"]:
            return False
        uid = job["metadata"]["uid"]
        if uid != self._job.get("metadata", {}).get("uid"):
            self.close()
            self._agents = Agents(self._context.session, job_token(self._context.key, uid), self._wake)
        self._job = job
        # After the job, so that a pod which its status counts on cannot be missing for being too new.
        pods = await self._kube.list(core(namespace, "pods"), labelSelector=f"{UID_LABEL}={uid}")
        self._pods = {
            pod["metadata"]["name"]: pod
            for pod in pods
            if any(owner["uid"] == uid for owner in pod["metadata"].get("ownerReferences", []))
        }
        claim_name = job["spec"]["storage"]["claimName"]
        self._claim = await self._kube.get(core(namespace, "persistentvolumeclaims", claim_name))
        return True

    def _as_job(self) -> Job:
        metadata, spec = self._job["metadata"], parse_spec(self._job["spec"])
        refusal = self._refusal if self._refusal and self._refusal.fatal else None
        return Job(
            uid=metadata["uid"],
            name=metadata["name"],
            spec=spec,
            generation=metadata["generation"],
            retry=metadata.get("annotations", {}).get(RETRY_ANNOTATION, ""),
            obstacle=check_claim(spec, self._claim) or refusal,
        )

    async def _store(self, old: JobStatus, decision: Decision) -> bool:
        needed = needs_writing(old, decision, time.monotonic() - self._written_at)
        if needed:
            self._job = await write_status(self._kube, self._job, decision.status)
            self._written_at = time.monotonic()
            metrics.count(self._key, old, decision)
        metrics.show(self._key, decision.status if needed else old)
        return needed

    async def _delete(self, names: list[str]) -> None:
        for name in names:
            await self._kube.delete(core(self._key[0], "pods", name), self._pods[name]["metadata"]["uid"])
            self.notice_change()

    async def _create(self, job: Job, decision: Decision) -> None:
        if decision.create and self._refusal and time.monotonic() - self._refused_at < OBSTACLE_SECONDS:
            return
        namespace, status, self._refusal = self._key[0], decision.status, None
        secret = token_hash(job_token(self._context.key, job.uid))
        try:
            for name in decision.create:
                assert status.image
                index = status.pods.index(name)
                pod = build_pod(job, namespace, name, index, status.image, secret, decision.avoid_nodes)
                self.notice_change()
                with suppress(Conflict):
                    await self._kube.create(core(namespace, "pods"), pod)
        except BadInput as error:
            self._refusal = Obstacle(str(error), fatal=True)
        except ApiError as error:
            if error.code not in (400, 403, 422):
                raise
            # A quota or an admission policy may relent; an invalid pod stays invalid.
            advice = "Check spec.podTemplate and spec.resources."
            self._refusal = Obstacle(
                f"The cluster refuses the job's pods: {error}. {advice}", error.code != 403
            )
        self._refused_at = time.monotonic()

    def close(self) -> None:
        if self._agents:
            self._agents.close()
        self._refusal = None
        metrics.forget(self._key)


def _refuse_spec(old: JobStatus, message: str) -> Decision:
    """For the little that the CRD cannot check. Pods that run are left to run until the spec is mended."""
    decision = Decision(old.model_copy(deep=True, update={"message": message}))
    if not old.pods:
        decision.status.phase = Phase.FAILED
        decision.status.set_condition(Phase.FAILED, True, FailureKind.BAD_INPUT, message, datetime.now(UTC))
    if old.message != decision.status.message:
        decision.notices.append(Notice(FailureKind.BAD_INPUT, message, warning=True))
    return decision
