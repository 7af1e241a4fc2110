"""Watches the GPUs that this node's workers use, also while a worker hangs or after it has died."""

import asyncio

from steadytune_trainer.runtime.nvml import GpuHealth

ANSWER_SECONDS = 2


class Gpus:
    def __init__(self) -> None:
        self._health: dict[str, GpuHealth] = {}
        self._looks: dict[str, asyncio.Task[str | None]] = {}

    async def fault(self, uuid: str) -> str | None:
        """What the driver reports now. One that does not answer holds up nothing for long."""
        if under_way := self._looks.get(uuid):  # It may have begun before the fault.
            await asyncio.wait([under_way], timeout=ANSWER_SECONDS)
            if not under_way.done():
                return None
        if self._looks.get(uuid) is under_way:
            health = self._health.setdefault(uuid, GpuHealth(uuid))
            self._looks[uuid] = asyncio.create_task(asyncio.to_thread(health.fault))
        await asyncio.wait([look := self._looks[uuid]], timeout=ANSWER_SECONDS)
        return look.result() if look.done() else None
