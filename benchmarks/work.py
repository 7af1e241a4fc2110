"""The models and data that the benchmarks train."""

import json
import math
import random
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from steadytune_trainer.data.tokens import Tokens
from tests import tiny

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Hidden size, inner size, layers, heads, key-value heads and vocabulary.
LLAMAS = {
    "tiny": (32, 64, 2, 4, 2, 512),
    "small": (256, 768, 6, 4, 2, 8192),
    "1b": (2048, 8192, 16, 32, 8, 128256),
    "3b": (3072, 8192, 28, 24, 8, 128256),
    "8b": (4096, 14336, 32, 32, 8, 128256),
    "70b": (8192, 28672, 80, 64, 8, 128256),
}


def llama_config(size):
    hidden, inner, layers, heads, kv_heads, vocabulary = LLAMAS[size]
    return LlamaConfig(
        hidden_size=hidden,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        vocab_size=vocabulary,
        tie_word_embeddings=size not in ("8b", "70b"),
        max_position_embeddings=8192,
    )


@dataclass
class Work:
    home: Path
    llama: str | None
    """The size of a random Llama, in place of SmolLM2."""
    data: Path | None
    ranks: int
    """Where a measure has several."""
    rounds: int

    on_gpu = torch.cuda.is_available()

    @cached_property
    def model(self):
        if self.llama:
            return self.random_llama(self.llama)
        return snapshot_download(SMOL, allow_patterns=["*.json", "*.txt", "model.safetensors"])

    def random_llama(self, size):
        folder = self.home / f"llama-{size}"
        if not folder.exists():
            torch.manual_seed(0)
            with torch.device("cuda" if self.on_gpu else "cpu"):
                model = AutoModelForCausalLM.from_config(llama_config(size), dtype=torch.bfloat16)
            model.save_pretrained(folder)
            tiny.build_tokenizer().save_pretrained(folder)
            del model
            torch.cuda.empty_cache()
        return str(folder)

    def made_up_rows(self, model, count, tokens, spread=0.0):
        """Of about so many tokens without the chat template, with log-normal lengths. 60% are trained."""
        rng, tokenizer = random.Random(0), AutoTokenizer.from_pretrained(model)
        words = [word for word in tiny.WORDS if len(tokenizer.tokenize(f" {word}")) == 1]

        def row():
            length = tokens * math.exp(rng.gauss(0, spread))
            prompt, completion = (" ".join(rng.choices(words, k=round(length * part))) for part in (0.4, 0.6))
            return json.dumps({"prompt": prompt, "completion": completion}) + "\n"

        path = self.home / f"rows-{Path(model).name}-{count}-{tokens}.jsonl"
        path.write_text("".join(row() for _ in range(count)))
        return str(path)


def job(model, data, batch, ranks, lora, **more):
    """Default settings, but for an endless run in the file's order."""
    spec = {
        "model": {"name": model},
        "data": {"train": data, "shuffle": False},
        "training": {"maxSteps": 10**6, "batchSize": batch},
        "processesPerNode": ranks,
    }
    return spec | ({"lora": {}} if lora else {}) | more


def share_examples(contender):
    """Writes the tokens of our run for a peer to train on. Returns the file, and the examples' lengths."""
    contender.all_ranks("waiting", 1)
    tokens = Tokens(next(contender.home.glob("run/tokens/train*.arrow")))
    examples = [tokens[index] for index in range(len(tokens))]
    rows = [
        {
            "input_ids": e.tokens,
            "labels": [t if on else -100 for t, on in zip(e.tokens, e.trained, strict=True)],
        }
        for e in examples
    ]
    (path := contender.home / "examples.json").write_text(json.dumps(rows))
    return str(path), tokens.lengths.tolist()
