"""Whether reconciling has stopped. kopf would report health with its watch refused."""

import asyncio
import time
from collections.abc import Mapping

import aiohttp

from steadytune_operator.controller import Lane
from steadytune_operator.kube import ApiError, Key, Kube, version_of

# Longer than a silent watch takes to time out, and than a job waits between two passes.
WATCH_SECONDS = 120
# A pass that makes a thousand pods, behind slow admission webhooks, must not count.
PASS_SECONDS = 600
LIST_SECONDS = 3


class Liveness:
    def __init__(self, lanes: Mapping[Key, Lane]) -> None:
        self._lanes = lanes
        self._awaited: dict[Key, tuple[int, float]] = {}
        """A version of each job that was listed, and when. The watch has yet to get that far."""

    async def examine(self, kube: Kube, paths: list[str]) -> str | None:
        """What is wrong, if anything. An outage is not ours to fix by restarting."""
        try:
            lists = await asyncio.wait_for(asyncio.gather(*map(kube.list_metadata, paths)), LIST_SECONDS)
        except (ApiError, aiohttp.ClientError, TimeoutError) as error:
            if isinstance(error, ApiError) and error.code in (401, 403, 404):
                return f"Cannot list jobs: {error}"
            return self.judge({}, time.monotonic())
        versions = {
            (job["metadata"]["namespace"], job["metadata"]["name"]): version_of(job)
            for jobs in lists
            for job in jobs
            if "deletionTimestamp" not in job["metadata"]
        }
        return self.judge(versions, time.monotonic())

    def judge(self, versions: dict[Key, int], now: float) -> str | None:
        for key, lane in self._lanes.items():
            if now - lane.passed_at > PASS_SECONDS:
                return f"{'/'.join(key)} has not been reconciled for {now - lane.passed_at:.0f} s."
        awaited = {key: self._awaited.get(key, (version, now)) for key, version in versions.items()}
        self._awaited = {
            key: (version, since)
            for key, (version, since) in awaited.items()
            if key not in self._lanes or self._lanes[key].view.watched_version < version
        }
        for key, (_, since) in self._awaited.items():
            if now - since > WATCH_SECONDS:
                return f"The watch has not told of a change to {'/'.join(key)} for {now - since:.0f} s."
        return None
