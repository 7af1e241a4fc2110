"""A script for Hugging Face's trainers, with no word of steadytune. It writes what each rank ends with."""

import argparse
import json
import os
import random
from hashlib import sha256
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from torch.distributed.tensor import DTensor
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    EarlyStoppingCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)

parser = argparse.ArgumentParser()
parser.add_argument("method", choices=["plain", "sft", "dpo", "grpo"])
parser.add_argument("output", type=Path)
parser.add_argument("model")
parser.add_argument("--peft", action="store_true")
parser.add_argument("--arguments", type=json.loads, default={})
parser.add_argument("--resume", action="store_true")
parser.add_argument("--stages", type=int, default=1)
options = parser.parse_args()

set_seed(0)
tokenizer = AutoTokenizer.from_pretrained(options.model)
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
model = AutoModelForCausalLM.from_pretrained(
    options.model, attention_dropout=0.1 * (options.method == "plain")
)
lora = LoraConfig(r=2, lora_dropout=0.1, target_modules="all-linear") if options.peft else None
sums = [(f"{a} and {a % 7} make", f" {a + a % 7}" + " so" * (a % 3)) for a in range(40)]
arguments = {
    "output_dir": options.output / "checkpoints",
    "use_cpu": not torch.cuda.is_available(),
    "bf16": False,
    "num_train_epochs": 3,
    "per_device_train_batch_size": 4 // int(os.environ["WORLD_SIZE"]),
    "gradient_accumulation_steps": 2,
    "learning_rate": 0.003,
    "logging_steps": 3,
    "save_strategy": "no",
    "disable_tqdm": True,
}


class Average(TrainerCallback):
    """It has state, and no way to export it."""

    def __init__(self):
        self.epochs, self.sum = 0, 0

    def on_epoch_begin(self, *_, **__):
        self.epochs += 1

    def on_step_end(self, *_, model, **__):
        self.sum = self.sum + local([each for each in model.parameters() if each.requires_grad][-1]).sum()


def local(tensor):
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def collate(rows):
    """It draws from the global generator, as a masking collator does."""
    batch = tokenizer(
        [row["text"] + " so" * random.randrange(3) for row in rows], padding=True, return_tensors="pt"
    )
    return {name: batch[name] for name in ("input_ids", "attention_mask")} | {"labels": batch["input_ids"]}


def reward(completions, **_):
    return [len(set(each)) + random.random() for each in completions]


def make_trainer():
    if options.method == "plain":
        rows = [{"text": prompt + answer} for prompt, answer in sums]
        evaluation = {"eval_strategy": "steps", "eval_steps": 4, "metric_for_best_model": "loss"}
        settings = arguments | evaluation | {"remove_unused_columns": False} | options.arguments
        return Trainer(
            get_peft_model(model, lora) if lora else model,
            TrainingArguments(**settings),
            data_collator=collate,
            train_dataset=rows,
            eval_dataset=rows[:6],
            callbacks=[EarlyStoppingCallback(9, early_stopping_threshold=10)],
        )
    import trl

    common = {"model": model, "processing_class": tokenizer, "peft_config": lora}
    if options.method == "sft":
        rows = Dataset.from_list([{"prompt": prompt, "completion": answer} for prompt, answer in sums])
        return trl.SFTTrainer(
            args=trl.SFTConfig(**arguments | options.arguments), train_dataset=rows, **common
        )
    if options.method == "dpo":
        rows = Dataset.from_list([{"prompt": p, "chosen": answer, "rejected": " no"} for p, answer in sums])
        return trl.DPOTrainer(
            args=trl.DPOConfig(**arguments | options.arguments), train_dataset=rows, **common
        )
    # A rollout serves four steps, and an epoch has two rollouts.
    rollouts = {"steps_per_generation": 4, "num_iterations": 2, "num_generations": 4, "beta": 0.01}
    settings = arguments | rollouts | {"max_completion_length": 6, "num_train_epochs": 2} | options.arguments
    rows = Dataset.from_list([{"prompt": prompt} for prompt, _ in sums[:8]])
    return trl.GRPOTrainer(args=trl.GRPOConfig(**settings), train_dataset=rows, reward_funcs=reward, **common)


for _ in range(options.stages):
    trainer, average = make_trainer(), Average()
    trainer.add_callback(average)
    has_saved = any(options.output.glob("checkpoints/checkpoint-*"))
    trained = trainer.train(resume_from_checkpoint=options.resume and has_saved)

weights = trainer.model.state_dict().items()
timed = ("time", "second", "duration")
result = {
    "weights": {
        name: sha256(local(each).float().cpu().numpy().tobytes()).hexdigest() for name, each in weights
    },
    "log": [
        {k: v for k, v in line.items() if not any(w in k for w in timed)}
        for line in trainer.state.log_history
    ],
    "loss": trained.training_loss,
    "average": [average.epochs, float(average.sum)],
    "patience": [
        getattr(each, "early_stopping_patience_counter", 0) for each in trainer.callback_handler.callbacks
    ],
    "next": torch.rand(1).item(),
}
options.output.mkdir(exist_ok=True)
(options.output / f"{os.environ['RANK']}.json").write_text(json.dumps(result, indent=1))
trainer.accelerator.end_training()
