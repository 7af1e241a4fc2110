"""A run folder belongs to one FineTuneJob for as long as that exists, whether or not it has pods."""

from pathlib import PurePosixPath

from steadytune_operator.kube import Kube, Object, job_path
from steadytune_operator.pods import run_folder

Place = tuple[str, str, PurePosixPath]
"""A namespace, a claim and a path."""


class Folders:
    def __init__(self, kube: Kube) -> None:
        self._kube = kube
        self._owners: dict[Place, tuple[str, str]] = {}
        """Each one's UID and name. After a restart, the jobs' statuses tell the same."""

    async def other_owner(self, job: Object) -> str | None:
        """The name of the job that has this one's folder. If there is none, this one takes it."""
        metadata, place = job["metadata"], _place_of(job)
        if place not in self._owners:
            first = job if _has_had_pods(job) else await self._first_in_line(job)
            if first["metadata"]["uid"] != metadata["uid"]:
                return str(first["metadata"]["name"])
            self._owners.setdefault(place, (metadata["uid"], metadata["name"]))
        uid, name = self._owners[place]
        return None if uid == metadata["uid"] or _has_had_pods(job) else name

    def release(self, uid: str) -> None:
        self._owners = {place: owner for place, owner in self._owners.items() if owner[0] != uid}

    async def _first_in_line(self, job: Object) -> Object:
        def rank(each: Object) -> tuple[bool, str, str]:
            return not _has_had_pods(each), each["metadata"]["creationTimestamp"], each["metadata"]["name"]

        listed = await self._kube.list(job_path(job["metadata"]["namespace"]))
        staying = (each for each in listed if "deletionTimestamp" not in each["metadata"])
        return min((each for each in staying if _place_of(each) == _place_of(job)), key=rank, default=job)


def _place_of(job: Object) -> Place:
    namespace, storage = job["metadata"]["namespace"], job["spec"]["storage"]
    return (
        namespace,
        storage["claimName"],
        run_folder(namespace, job["metadata"]["name"], storage.get("path")),
    )


def _has_had_pods(job: Object) -> bool:
    return bool(job.get("status", {}).get("podsNamed"))
