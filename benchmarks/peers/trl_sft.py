"""TRL's SFTTrainer on the tokens that our run trains on, in the same order. It takes its settings as JSON."""

import json
import math
import os
import sys
import time

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import BitsAndBytesConfig, TrainerCallback
from trl import SFTConfig, SFTTrainer

from benchmarks.harness.turns import Turns, await_json
from steadytune.store import files

turns = Turns()
OUTPUT = turns.folder / "checkpoints"
NEWEST = turns.folder / "newest.json"
LORA = {"r": 16, "lora_alpha": 32}


class InTurn(TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        turns.wait(state.global_step + 1)

    def on_step_end(self, args, state, control, **_):
        turns.done(state.global_step)

    def on_log(self, args, state, control, logs, **_):
        turns.say("learned", step=state.global_step, loss=logs["loss"], gradNorm=logs["grad_norm"])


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


def arguments_of(config, options):
    on_gpu = torch.cuda.is_available()
    if not hasattr(config, "activation_checkpointing"):  # Its name before transformers 5.23.
        options["gradient_checkpointing"] = options.pop("activation_checkpointing")
    return config(
        output_dir=str(OUTPUT),
        use_cpu=not on_gpu,
        bf16=on_gpu,
        ddp_backend="gloo" if "RANK" in os.environ and not on_gpu else None,
        train_sampling_strategy="sequential",
        max_steps=10**6,
        max_length=None,
        logging_steps=1,
        save_strategy="no",
        save_total_limit=3,
        report_to="none",
        disable_tqdm=True,
        **options,
    )


def train(model, examples, options, seconds_between_failures=None, **more):
    newest = json.loads(NEWEST.read_text()) if NEWEST.exists() else {"folder": None, "cost": 0}
    arguments = arguments_of(SFTConfig, options)
    saving = [BestInterval(seconds_between_failures, newest["cost"])] if seconds_between_failures else []
    rows = Dataset.from_list(await_json(examples))
    trainer = SFTTrainer(model, arguments, train_dataset=rows, callbacks=[InTurn(), *saving], **more)
    trainer.train(newest["folder"])


def loading_and_adapter(method):
    # As ours: frozen weights are in the type that it computes in, and trained ones in fp32.
    dtype = torch.bfloat16 if torch.cuda.is_available() and method != "Full" else torch.float32
    loading = {"dtype": dtype}
    if method == "QLoRA":
        loading["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
        )
    return loading, None if method == "Full" else LoraConfig(**LORA, target_modules="all-linear")


def main(model, examples, method, options, seconds_between_failures=None):
    loading, adapter = loading_and_adapter(method)
    adapter = LoraConfig(**options.pop("lora")) if "lora" in options else adapter
    options |= {"model_init_kwargs": loading}
    train(model, examples, options, seconds_between_failures, peft_config=adapter)


if __name__ == "__main__":
    turns.wait(0)
    main(**json.loads(sys.argv[1]))
