"""Watches the GPUs that this node's workers use, also while a worker hangs or after it has died."""

import asyncio

from steadytune_trainer.runtime.nvml import GpuHealth

ANSWER_SECONDS = 2


class Gpus:
    def __init__(self) -> None:
        self._health: dict[str, GpuHealth] = {}
        self._looks: dict[str, asyncio.Task[None]] = {}
        self._faults: dict[str, str] = {}

    def forget_faults(self) -> None:
        """For a new attempt. Where the pod cannot move, a GPU that has recovered gets another chance."""
        self._faults.clear()

    async def fault(self, uuid: str) -> str | None:
        """What the driver has reported by now. One that does not answer holds up nothing for long."""
        if under_way := self._looks.get(uuid):  # It may have begun before the fault.
            await asyncio.wait([under_way], timeout=ANSWER_SECONDS)
        if not under_way or under_way.done():
            if self._looks.get(uuid) is under_way:
                self._looks[uuid] = asyncio.create_task(self._look(uuid))
            await asyncio.wait([self._looks[uuid]], timeout=ANSWER_SECONDS)
        return self._faults.get(uuid)

    async def _look(self, uuid: str) -> None:
        health = self._health.setdefault(uuid, GpuHealth(uuid))
        if fault := await asyncio.to_thread(health.new_fault):
            self._faults.setdefault(uuid, fault)
