"""The models and data that the benchmarks train."""

import json
import math
import random
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from pathlib import Path

import torch
from tokenizers import Tokenizer

from steadytune.spec import Model
from steadytune.store import files
from steadytune_trainer.data.tokens.arrow_file import Tokens
from steadytune_trainer.model.base import source
from tests import tiny

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Hidden size, inner size, layers, heads, key-value heads and vocabulary.
LLAMAS = {
    "tiny": (32, 64, 2, 4, 2, 512),
    "small": (256, 768, 6, 4, 2, 8192),
    "100m": (1024, 4096, 4, 16, 8, 32000),
    "smol": (576, 1536, 30, 9, 3, 49152),  # SmolLM2-135M
    "230m": (2048, 8192, 3, 32, 8, 24000),
    "400m": (2048, 8192, 6, 32, 8, 32000),
    "1b": (2048, 8192, 16, 32, 8, 128256),
    "3b": (3072, 8192, 28, 24, 8, 128256),
    "8b": (4096, 14336, 32, 32, 8, 128256),
    "70b": (8192, 28672, 80, 64, 8, 128256),
}
EXAMPLES = "examples.json"
UNTIED = ("8b", "70b")
TOKENIZER_LINES, TOKENIZER_SIZE = 5000, 8192


def state_bytes(size):
    """Of a checkpoint when all weights are trained, nearly."""
    hidden, inner, layers, heads, kv_heads, vocabulary = LLAMAS[size]
    layer = 3 * inner + 2 * hidden + 2 * hidden * kv_heads // heads
    return 12 * hidden * (layers * layer + vocabulary * (2 if size in UNTIED else 1))


def llama_config(size):
    from transformers import LlamaConfig  # Slow, and a measure whose model is built needs none of it.

    hidden, inner, layers, heads, kv_heads, vocabulary = LLAMAS[size]
    return LlamaConfig(
        hidden_size=hidden,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        vocab_size=vocabulary,
        tie_word_embeddings=size not in UNTIED,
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
    models: Path
    """Where the random models are, for all measures."""
    given: Path | None = None
    """A model's folder in place of SmolLM2."""
    brief: bool = False
    publish: Callable = lambda results: None
    """Takes the results so far, so that they outlive a peer that fails and a deadline that strikes."""

    on_gpu = torch.cuda.is_available()

    @cached_property
    def model(self):
        if self.llama:
            return self.random_llama(self.llama)
        return str(self.given or source.fetch(Model(name=SMOL), self.home, None)[0])

    def model_or(self, size):
        """On a GPU, a random Llama of this size, unless the user chose a model."""
        return self.random_llama(size) if self.on_gpu and not (self.llama or self.given) else self.model

    def random_llama(self, size, text=None):
        """With a file of `text`, its tokenizer is made for that, so that rows have their usual lengths."""
        folder = self.models / "-".join(["llama", size, *([text.stem] if text else [])])
        if not folder.exists():
            from transformers import AutoModelForCausalLM, logging

            logging.disable_progress_bar()
            tokenizer = tiny.build_tokenizer()
            if text:
                lines = text.read_text(errors="replace").splitlines()[:TOKENIZER_LINES]
                tokenizer = tokenizer.train_new_from_iterator([lines], TOKENIZER_SIZE, show_progress=False)
            torch.manual_seed(0)
            with torch.device("cuda" if self.on_gpu else "cpu"):
                model = AutoModelForCausalLM.from_config(llama_config(size), dtype=torch.bfloat16)
            shutil.rmtree(draft := self.models / "draft", ignore_errors=True)
            model.save_pretrained(draft)
            tokenizer.save_pretrained(draft)
            for path in draft.iterdir():  # Or the kernel writes it out in the midst of a timed save.
                files.sync(path)
            draft.rename(folder)
            del model
            torch.cuda.empty_cache()
        return str(folder)

    def made_up_rows(self, model, count, tokens, spread=0.0):
        """Of about so many tokens without the chat template, with log-normal lengths. 60% are trained."""
        rng, tokenizer = random.Random(0), Tokenizer.from_file(f"{model}/tokenizer.json")
        words = [
            word for word in tiny.WORDS if len(tokenizer.encode(f" {word}", add_special_tokens=False)) == 1
        ]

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


def examples_of(contender):
    """A peer may be started with this file before it is there, and so import while our run does."""
    return str(contender.home / EXAMPLES)


def _for_trl(example):
    if not example.rejected_at:
        labels = [token if on else -100 for token, on in zip(example.tokens, example.trained, strict=True)]
        return {"input_ids": example.tokens, "labels": labels}
    chosen, rejected = example.sequences
    return {"prompt_ids": chosen.tokens[: chosen.trained.index(True)]} | {
        name: list(compress(each.tokens, each.trained))
        for name, each in (("chosen_ids", chosen), ("rejected_ids", rejected))
    }


def share_examples(contender):
    """Writes the tokens of our run for a peer to train on. Returns the file, and the examples' lengths."""
    contender.all_ranks("waiting", 1)
    tokens = Tokens(next(contender.home.glob("run/tokens/train*.arrow")))
    examples = [tokens[index] for index in range(len(tokens))]
    rows = list(map(_for_trl, examples))
    (draft := contender.home / "examples.draft").write_text(json.dumps(rows))
    return str(draft.replace(examples_of(contender))), tokens.lengths.tolist()
