"""Teaches a model to answer a sum with just the number, by TRL's GRPO. It has no line for steadytune."""

import sys

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import set_seed
from trl import GRPOConfig, GRPOTrainer


def bare_number(completions, answer, **_):
    texts = (each[0]["content"] for each in completions)
    return [(right in text) - len(text) / 100 for text, right in zip(texts, answer, strict=True)]


model, output = sys.argv[1:]
set_seed(0)
rows = [
    {"prompt": [{"role": "user", "content": f"What is {a} + {b}?"}], "answer": str(a + b)}
    for a in range(8)
    for b in range(8)
]
arguments = GRPOConfig(
    output_dir=output,
    use_cpu=not torch.cuda.is_available(),
    bf16=torch.cuda.is_available(),
    max_steps=8,
    per_device_train_batch_size=4,
    num_generations=4,
    num_iterations=2,  # Each rollout serves two steps.
    max_completion_length=12,
    learning_rate=3e-4,
    save_strategy="no",
    disable_tqdm=True,
)
trainer = GRPOTrainer(model, bare_number, arguments, Dataset.from_list(rows), peft_config=LoraConfig())
trainer.train()
trainer.save_model()
