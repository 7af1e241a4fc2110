"""As `trl_sft`, with Unsloth's model and patches. It needs a GPU, and a Python environment of its own."""

import json
import sys

from unsloth import FastLanguageModel  # It patches TRL and transformers, so it comes first.

# isort: split
import torch

from benchmarks.peers import trl_sft

LONGEST = 8192


def main(model, examples, method, options):
    recomputed = "unsloth" if options["activation_checkpointing"] else False
    loaded, tokenizer = FastLanguageModel.from_pretrained(
        model, LONGEST, torch.bfloat16, load_in_4bit=method == "QLoRA", use_gradient_checkpointing=recomputed
    )
    adapted = FastLanguageModel.get_peft_model(loaded, **trl_sft.LORA, use_gradient_checkpointing=recomputed)
    trl_sft.train(adapted, examples, options, processing_class=tokenizer)


trl_sft.turns.wait(0)
main(**json.loads(sys.argv[1]))
