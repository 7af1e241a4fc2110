"""The leader's view of a save. Its agent does the work, and goes on with it if the worker dies."""

import time

from steadytune.status import CheckpointStatus, Trouble
from steadytune.store.attempts import Superseded
from steadytune.units import seconds, show_seconds
from steadytune_trainer.checkpoint.policy import SavePolicy
from steadytune_trainer.runtime.link import Link
from steadytune_trainer.tiers.client import Peer
from steadytune_trainer.tiers.messages import Save


class Saves:
    def __init__(self, agent: Peer, policy: SavePolicy, stop_timeout: str | None, link: Link) -> None:
        self.stuck = False
        self._agent, self._policy, self._stop_timeout, self._link = agent, policy, stop_timeout, link

    def follow(self, request: Save, stops_wait: bool) -> CheckpointStatus | None:
        """Returns when its slots are free again. `stops_wait` says that a drain needs a save too."""
        link, reported = self._link, False
        link.show_save(request.snapshot.step)
        while True:
            state = self._agent.save(request)
            if state.superseded:
                raise Superseded(state.superseded)
            if state.error and not reported:
                link.set_trouble(Trouble.SAVE_FAILING, state.error)
            self.stuck, reported = state.stuck, bool(state.error)
            link.show_save(None if state.over else request.snapshot.step, state.fraction)
            if state.over:
                break
        if state.checkpoint:
            self._saved(state.checkpoint, stops_wait)
        elif request.taken and not state.error:  # The restart goes back to before that step.
            raise RuntimeError(f"Step {request.snapshot.step} must be saved, and a shard of it is gone.")
        else:
            self._policy.failed(time.monotonic())
        return state.checkpoint

    def _saved(self, checkpoint: CheckpointStatus, stops_wait: bool) -> None:
        took, link = checkpoint.timings.commit_seconds, self._link
        self._policy.saved(time.monotonic() - took, checkpoint.timings)
        link.set_trouble(Trouble.SAVE_FAILING, None)
        link.set_trouble(Trouble.CHECKPOINT_DAMAGED, None)
        too_slow = (
            f"A save takes {show_seconds(took)}, so a warned stop would be cut off after "
            f"{self._stop_timeout} and lose steps. Raise spec.recovery.stopTimeout, or remove it."
        )
        outlasts = stops_wait and self._stop_timeout and took > seconds(self._stop_timeout)
        link.set_trouble(Trouble.SAVE_OUTLASTS_STOP, too_slow if outlasts else None)
