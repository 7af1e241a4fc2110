"""TRL's SFTTrainer on the tokens that our run trains on, in the same order. It takes its settings as JSON."""

import json
import math
import os
import sys
import time

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import TrainerCallback
from trl import SFTConfig, SFTTrainer

from benchmarks.turns import Turns, await_json
from steadytune.store import files

turns = Turns()
OUTPUT = turns.folder / "checkpoints"
NEWEST = turns.folder / "newest.json"


class InTurn(TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        turns.wait(state.global_step + 1)

    def on_step_end(self, args, state, control, **_):
        turns.done(state.global_step)


class BestInterval(TrainerCallback):
    """Saves at Young's optimum for the true rate of failures and the cost of its last save.

    It syncs each checkpoint, and only then marks it: TRL would also resume from a half-written one.
    """

    def __init__(self, seconds_between_failures, cost):
        self._between, self._cost, self._saved_at = seconds_between_failures, cost, None

    def on_train_begin(self, args, state, control, **_):
        self._saved_at = time.monotonic()

    def on_step_end(self, args, state, control, **_):
        self._began = time.monotonic()
        control.should_save = self._began - self._saved_at >= math.sqrt(2 * self._cost * self._between)

    def on_save(self, args, state, control, **_):
        folder = OUTPUT / f"checkpoint-{state.global_step}"
        for path in [*folder.iterdir(), folder, OUTPUT]:
            files.sync(path)
        self._saved_at = time.monotonic()
        self._cost = self._saved_at - self._began
        draft = NEWEST.with_suffix(".draft")
        draft.write_text(json.dumps({"folder": str(folder), "cost": self._cost}))
        draft.replace(NEWEST)
        turns.say("saved", step=state.global_step, seconds=self._cost)


def main(model, examples, lora, options, seconds_between_failures=None):
    on_gpu = torch.cuda.is_available()
    newest = json.loads(NEWEST.read_text()) if NEWEST.exists() else {"folder": None, "cost": 0}
    if not hasattr(SFTConfig, "activation_checkpointing"):  # Its name before transformers 5.23.
        options["gradient_checkpointing"] = options.pop("activation_checkpointing")
    arguments = SFTConfig(
        output_dir=str(OUTPUT),
        use_cpu=not on_gpu,
        bf16=on_gpu,
        # As ours: frozen weights are in the type that it computes in, and trained ones in fp32.
        model_init_kwargs={"dtype": torch.bfloat16 if on_gpu and lora else torch.float32},
        ddp_backend="gloo" if "RANK" in os.environ and not on_gpu else None,
        train_sampling_strategy="sequential",
        max_steps=10**6,
        max_length=None,
        save_strategy="no",
        save_total_limit=3,
        report_to="none",
        disable_tqdm=True,
        **options,
    )
    saving = [BestInterval(seconds_between_failures, newest["cost"])] if seconds_between_failures else []
    SFTTrainer(
        model,
        arguments,
        train_dataset=Dataset.from_list(await_json(examples)),
        peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear") if lora else None,
        callbacks=[InTurn(), *saving],
    ).train(newest["folder"])


main(**json.loads(sys.argv[1]))
