"""The run in Weights & Biases."""

import os
import shutil
import tempfile
import threading
import time
from pathlib import Path

import wandb

from steadytune.errors import BadInput
from steadytune.store.logs import Line
from steadytune_trainer.tracking.feed import samples, values
from steadytune_trainer.tracking.protocol import RunEnding, TrackerOrder

# 255 is what W&B's own client sends for Ctrl-C.
_EXIT_CODES = {RunEnding.FINISHED: 0, RunEnding.FAILED: 1, RunEnding.STOPPED: 255}
CONFIRM_SECONDS = 5


class WandbRun:
    def __init__(self, order: TrackerOrder) -> None:
        settings = order.spec.tracking.wandb
        assert settings
        ours, offline = order.run_id(), wandb.setup().settings.mode in ("offline", "dryrun")
        # Not the run folder: W&B writes links and absolute paths.
        home = Path(os.environ.get("WANDB_DIR") or (order.root if offline else tempfile.gettempdir()))
        if offline:  # Such a run cannot be resumed, so it is written again from its first step.
            for earlier in home.glob(f"wandb/offline-run-*-{ours}"):
                shutil.rmtree(earlier)
        self._gave_up = threading.Event()
        try:
            self._run = wandb.init(
                id=ours,
                resume="allow",
                project=settings.project,
                entity=settings.entity,
                name=settings.name or order.default_name,
                dir=home,
                config=order.config(),
                allow_val_change=True,
                settings=self._settings(),
            )
        except (wandb.errors.UsageError, wandb.errors.AuthenticationError) as error:
            raise BadInput(f"Check spec.tracking.wandb.keySecret or WANDB_API_KEY. {error}") from None
        self.where = str(Path(self._run.dir).parent) if offline else self._run.url or ours
        self._next_step = self._run.step
        self._held: Line | None = None

    def _settings(self) -> wandb.Settings:
        return wandb.Settings(
            # This process is not the trainer, so its code, output and load would only mislead.
            console="off",
            disable_git=True,
            save_code=False,
            x_disable_meta=True,
            x_disable_stats=True,
            x_disable_machine_info=True,
            x_save_requirements=False,
            symlink=False,
            # By default it retries for days without a word. We would rather say so, and start again.
            init_timeout=30,
            x_file_stream_retry_max=3,
            stop_on_fatal_error=True,
            stop_fn=self._gave_up.set,
        )

    def send(self, lines: list[Line]) -> None:
        """A step's row is final, so the newest waits for the next: a resume may add its evaluation."""
        if self._gave_up.is_set():
            raise ConnectionError("The server takes no metrics, or the run was stopped there.")
        for line in lines:
            if self._held and self._held["step"] < line["step"]:
                self._log(self._held)
            self._held = line

    def _log(self, line: Line) -> None:
        if line["step"] >= self._next_step:
            texts = {"samples": text} if (text := samples(line)) else {}
            self._run.log(
                {**values(line), **texts, "_timestamp": line["time"]}, step=line["step"], commit=True
            )
            self._next_step = line["step"] + 1

    def end(self, ending: RunEnding) -> None:
        if self._held and ending is not RunEnding.STOPPED:
            self._log(self._held)
        path, offline = self._run.path, self._run.offline
        self._run.finish(_EXIT_CODES[ending])
        if ending is RunEnding.FINISHED and not offline:
            self._confirm(path)

    def _confirm(self, path: str) -> None:
        """`finish` returns just the same if the client has given up."""
        stored, deadline = wandb.Api().run(path), time.monotonic() + CONFIRM_SECONDS
        while stored.lastHistoryStep < self._next_step - 1:
            if time.monotonic() > deadline:
                raise ConnectionError(f"The server has not confirmed step {self._next_step - 1}.")
            time.sleep(1)
