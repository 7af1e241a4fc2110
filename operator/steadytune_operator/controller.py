"""A de-duplicating queue with back-off: one task per job, which any number of changes wakes once."""

import asyncio
import logging
from contextlib import suppress

import aiohttp

from steadytune_operator import metrics
from steadytune_operator.kube import ApiError, Conflict
from steadytune_operator.reconcile import Context, Reconciler

log = logging.getLogger(__name__)

MAX_BACKOFF_SECONDS = 10
# Lets a burst of reports from a large job share one pass.
GATHER_SECONDS = 0.02

Key = tuple[str, str]


class Controller:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._jobs: dict[Key, tuple[Reconciler, asyncio.Event, asyncio.Task[None]]] = {}

    def touch(self, key: Key, job_version: str | None = None) -> None:
        """Says that the job with this namespace and name, or one of its pods, may have changed."""
        if key not in self._jobs:
            wake = asyncio.Event()
            reconciler = Reconciler(self._context, key, wake.set)
            self._jobs[key] = reconciler, wake, asyncio.create_task(self._serve(key, reconciler, wake))
        reconciler, wake, _ = self._jobs[key]
        reconciler.notice_change(job_version)
        wake.set()

    async def _serve(self, key: Key, reconciler: Reconciler, wake: asyncio.Event) -> None:
        backoff = GATHER_SECONDS
        while True:
            await asyncio.sleep(backoff)
            wake.clear()
            try:
                patience = await reconciler.reconcile()
            except Exception as error:
                reconciler.notice_change()
                backoff = min(2 * backoff, MAX_BACKOFF_SECONDS)
                if not isinstance(error, Conflict):
                    metrics.RECONCILE_ERRORS.inc()
                    outage = isinstance(error, ApiError | aiohttp.ClientError | TimeoutError)
                    log.warning("%s/%s: will try again: %r", *key, error, exc_info=not outage)
                continue
            backoff = GATHER_SECONDS
            if patience is not None:
                with suppress(TimeoutError):
                    await asyncio.wait_for(wake.wait(), patience)
            elif wake.is_set():  # It may have been created again meanwhile.
                reconciler.notice_change()
            else:
                reconciler.close()
                del self._jobs[key]
                return

    def close(self) -> None:
        for reconciler, _, task in self._jobs.values():
            task.cancel()
            reconciler.close()
