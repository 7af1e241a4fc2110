"""A de-duplicating queue with back-off: one task per job, which any number of changes wakes once."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import aiohttp

from steadytune_operator import metrics
from steadytune_operator.kube import ApiError, Conflict, Key, Object, version_of
from steadytune_operator.orphans import LOOK_SECONDS, Orphans
from steadytune_operator.reconcile import Reconciler, Services
from steadytune_operator.view import View

log = logging.getLogger(__name__)

MAX_BACKOFF_SECONDS = 10
# Lets a burst of reports from a large job share one pass.
GATHER_SECONDS = 0.02


class Lane:
    """Makes passes over the job of one namespace and name, for as long as it or one of its pods is there."""

    def __init__(self, context: Services, key: Key, on_end: Callable[[], object]) -> None:
        self.view = View(context.kube, key)
        self.wake = asyncio.Event()
        self.passed_at = time.monotonic()
        """When the last pass ended, well or not."""
        self._context, self._key, self._on_end = context, key, on_end
        self._reconciler: Reconciler | None = None
        self._orphans = Orphans(context.kube, context.session, self.view)
        self._task = asyncio.create_task(self._serve())

    async def _serve(self) -> None:
        backoff = GATHER_SECONDS
        while True:
            await asyncio.sleep(backoff)
            try:
                patience = await self._pass()
            except Exception as error:
                self.view.expire()
                backoff = min(2 * backoff, MAX_BACKOFF_SECONDS)
                if not isinstance(error, Conflict):
                    metrics.RECONCILE_ERRORS.inc()
                    outage = isinstance(error, ApiError | aiohttp.ClientError | TimeoutError)
                    log.warning("%s/%s: will try again: %r", *self._key, error, exc_info=not outage)
                continue
            finally:
                self.passed_at = time.monotonic()
            backoff = GATHER_SECONDS
            if patience is not None:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self.wake.wait(), patience)
            elif not self.wake.is_set():  # It may have been created again meanwhile.
                self._on_end()
                return

    async def _pass(self) -> float | None:
        """Returns the most seconds until the next pass, or None if the job and its pods are gone."""
        if self._reconciler:
            await self._reconciler.writes.wait()
        self.wake.clear()
        await self.view.refresh()
        if self._reconciler and self._reconciler.uid != self.view.uid:
            if self._reconciler.lost_after_seconds:
                self._orphans.lost_after_seconds = self._reconciler.lost_after_seconds
            self._reconciler.close()
            self._reconciler = None
        await self._orphans.tend()
        if not self.view.job:
            return LOOK_SECONDS if self.view.orphans else None
        self._reconciler = self._reconciler or Reconciler(self._context, self._key, self.view, self.wake.set)
        with metrics.RECONCILE_SECONDS.time():
            patience = await self._reconciler.reconcile()
        return min(patience, LOOK_SECONDS) if self.view.orphans else patience

    def close(self) -> None:
        self._task.cancel()
        if self._reconciler:
            self._reconciler.close()


class Controller:
    def __init__(self, context: Services) -> None:
        self.lanes: dict[Key, Lane] = {}
        self._context = context

    def job_changed(self, job: Object) -> None:
        lane = self._lane((job["metadata"]["namespace"], job["metadata"]["name"]))
        lane.view.watched_version = version_of(job)
        if not lane.view.job or version_of(job) > version_of(lane.view.job):  # Else it was our own write.
            lane.wake.set()

    def pod_changed(self, owner: str, pod: Object, deleted: bool) -> None:
        lane = self._lane((pod["metadata"]["namespace"], owner))
        lane.view.notice_pod(pod, deleted)
        lane.wake.set()

    async def watch_nodes(self) -> None:
        """For ever. If it misses a deletion, the pods on that node still fall silent."""
        while True:
            try:
                async for node in self._context.kube.deletions("/api/v1/nodes"):
                    for lane in self.lanes.values():
                        if lane.view.notice_deleted_node(node):
                            lane.wake.set()
            except (ApiError, aiohttp.ClientError, TimeoutError, ValueError) as error:
                log.warning("Cannot watch the nodes, and will try again: %r", error)
                await asyncio.sleep(MAX_BACKOFF_SECONDS)

    def _lane(self, key: Key) -> Lane:
        if key not in self.lanes:
            self.lanes[key] = Lane(self._context, key, partial(self.lanes.pop, key))
        return self.lanes[key]

    def close(self) -> None:
        for lane in self.lanes.values():
            lane.close()
