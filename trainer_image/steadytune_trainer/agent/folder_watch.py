"""Keeps the agent's view of the run folder current: whether it can be used, and its newest checkpoint."""

import asyncio
from collections.abc import Callable

from steadytune.protocol import FolderReport
from steadytune.status.checkpoints import CheckpointStatus
from steadytune_trainer.agent.volume import Volume

SCAN_SECONDS = 2


class FolderWatch:
    def __init__(self, volume: Volume, is_leader: Callable[[], bool], on_change: Callable[[], None]) -> None:
        self.report: FolderReport | None = None
        self._volume, self._is_leader, self._on_change = volume, is_leader, on_change
        self._doubted_in = 0

    async def run(self) -> None:
        """The leader keeps watching the manifests. Others only make sure that they can use the volume."""
        while True:
            known = self.report
            doubted = known is None or known.obstacle is not None
            if doubted or self._is_leader():
                found = await asyncio.to_thread(
                    self._volume.inspect, doubted, known.checkpoint if known else None
                )
                if self.report is known and found != known:  # Else a commit has overtaken this scan.
                    self.report = found
                    self._on_change()
            await asyncio.sleep(SCAN_SECONDS)

    def set_newest(self, checkpoint: CheckpointStatus | None) -> None:
        """A worker knows it sooner than a scan does."""
        if self.report:
            self.report = self.report.model_copy(update={"checkpoint": checkpoint})

    def doubt(self, attempt: int) -> None:
        """After that attempt's storage failure, no restart is spent until the volume takes a write again."""
        if self._doubted_in != attempt:
            self.report, self._doubted_in = None, attempt
