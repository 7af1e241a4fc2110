"""What the ranks of `forked.py` would otherwise each import for themselves."""

import gc
import importlib

from steadytune_trainer.model.kernels import nf4

for _name in ("pytest", "tests.forked", "steadytune_trainer.train.attempt"):
    importlib.import_module(_name)
for _name in ("llama", "gemma", "gemma2", "qwen2", "qwen3", "mistral", "gpt2", "mixtral", "bloom"):
    importlib.import_module(f"transformers.models.{_name}.modeling_{_name}")
nf4.kernels()
gc.freeze()
