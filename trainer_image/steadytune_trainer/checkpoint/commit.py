"""The leader's part of a save: with a good receipt from every rank, it publishes the manifest."""

import math
import time
from collections.abc import Callable
from datetime import UTC, datetime

import torch
import torch.distributed as dist

from steadytune.records import Record
from steadytune.status import SaveTimings, Trouble
from steadytune.store import checkpoints, files, retention
from steadytune.store.checkpoints import Checkpoint
from steadytune.store.manifest import Manifest, Shard, TensorInfo, best_first
from steadytune.store.record import RunRecord
from steadytune.units import seconds, show_bytes, show_seconds
from steadytune_trainer.checkpoint.policy import SavePolicy
from steadytune_trainer.checkpoint.save import GivenUp, Save
from steadytune_trainer.runtime.link import Link
from steadytune_trainer.runtime.wire import Assignment


class Receipt(Record):
    """A rank's word that its shard is durable, or why it is not."""

    error: str | None = None
    stuck: bool = False
    """Its write has not returned, so whoever touches the shard may get stuck too."""
    shard: Shard | None = None
    items: int = 0
    timings: SaveTimings = SaveTimings()


def receipt_key(serial: int, rank: int) -> str:
    return f"receipt/{serial}/{rank}"


class Committer:
    def __init__(
        self,
        assignment: Assignment,
        record: RunRecord,
        tensors: dict[str, TensorInfo],
        store: dist.Store,
        policy: SavePolicy,
        before_commit: Callable[[], None],
        link: Link,
    ) -> None:
        self.newest: Checkpoint | None = None
        self._claim, self._ranks, self._spec = assignment.claim, assignment.ranks, assignment.launch.spec
        self._recipe, self._tensors = record.fingerprints.recipe, tensors
        self._store, self._policy, self._before_commit, self._link = store, policy, before_commit, link
        self._threads = torch.get_num_threads()

    def conclude(self, save: Save) -> None:
        save.advance(watched=False)
        receipts = self._collect(save.serial)
        save.advance()
        error = next((receipt.error for receipt in receipts if receipt.error), None)
        if error is None:
            try:
                manifest = self._commit(save, receipts)
            except OSError as os_error:
                error = files.explain(os_error)
            except GivenUp:
                pass
            else:
                self._after_commit(save, manifest)
                return
        if error and not (save.given_up or receipts[0].stuck):  # Giving up has reported it.
            self.report_failure(save.checkpoint, error)
        if not any(receipt.stuck for receipt in receipts):
            retention.remove(save.checkpoint)

    def _commit(self, save: Save, receipts: list[Receipt]) -> Manifest:
        self._before_commit()
        manifest = self._manifest(save, receipts)
        checkpoints.commit(self._claim, save.checkpoint, manifest, save.check_wanted)
        return manifest

    def _after_commit(self, save: Save, manifest: Manifest) -> None:
        self.newest = save.checkpoint
        if self._spec.checkpoint.enabled:
            self._report_success(save.checkpoint, manifest, save.began)
            policy = self._spec.checkpoint.model_copy(update={"keep_best": self._spec.keep_best})
            ranking = [score.step for score in best_first(save.loop.scores)]
            retention.prune(self._claim, save.checkpoint, policy, save.advance, ranking)

    def _collect(self, serial: int) -> list[Receipt]:
        keys = [receipt_key(serial, rank) for rank in range(self._ranks)]
        self._store.wait(keys)
        receipts = [Receipt.model_validate_json(value) for value in self._store.multi_get(keys)]
        for key in keys:
            self._store.delete_key(key)
        return receipts

    def _manifest(self, save: Save, receipts: list[Receipt]) -> Manifest:
        checkpoint, took = save.checkpoint, time.monotonic() - save.began
        expected = sum(math.prod(info.shape) for info in self._tensors.values())
        assert sum(receipt.items for receipt in receipts) == expected, "the shards do not cover the state"
        blocked = max(receipt.timings.blocked_seconds for receipt in receipts)
        writes = [receipt.timings.write_seconds for receipt in receipts]
        return Manifest(
            step=checkpoint.step,
            attempt=checkpoint.attempt,
            time=datetime.now(UTC),
            recipe=self._recipe,
            ranks=self._ranks,
            threads=self._threads,
            timings=SaveTimings(
                blocked_seconds=blocked + took if save.blocking else blocked,
                write_seconds=max(writes),
                commit_seconds=took,
                slowest_rank=writes.index(max(writes)),
            ),
            loop=save.loop,
            files=[receipt.shard for receipt in receipts if receipt.shard],
            tensors=self._tensors,
        )

    def _report_success(self, checkpoint: Checkpoint, manifest: Manifest, began: float) -> None:
        status, cost, link = checkpoint.status(manifest), manifest.timings, self._link
        self._policy.saved(began, cost)
        link.set_trouble(Trouble.SAVE_FAILING, None)
        link.set_trouble(Trouble.CHECKPOINT_DAMAGED, None)
        timeout = self._spec.recovery.stop_timeout
        too_slow = (
            f"A save takes {show_seconds(cost.commit_seconds)}, so a warned stop would be cut off after "
            f"{timeout} and lose steps. Raise spec.recovery.stopTimeout."
        )
        link.set_trouble(
            Trouble.SAVE_OUTLASTS_STOP, too_slow if cost.commit_seconds > seconds(timeout) else None
        )
        message = (
            f"Saved step {status.step}: {show_bytes(status.bytes)} in {show_seconds(cost.commit_seconds)}."
        )
        link.event("commit", message, status, **status.plain())

    def report_failure(self, checkpoint: Checkpoint, error: str) -> None:
        message = f"The save of step {checkpoint.step} failed and will be tried again. {error}"
        self._policy.failed(time.monotonic())
        self._link.set_trouble(Trouble.SAVE_FAILING, message)
        self._link.event("saveFailed", message, step=checkpoint.step)
