"""Reads checkpoints with stock `torch.distributed.checkpoint`, which also reshards them."""

import warnings

import torch
import torch.distributed.checkpoint as dcp

from steadytune.store.checkpoints import Checkpoint

OPTIMIZER_PREFIX = "optimizer."


def read_into(tensors: dict[str, torch.Tensor], checkpoint: Checkpoint) -> None:
    """Not collective. The reader checks nothing, so the checkpoint must have been verified."""
    with warnings.catch_warnings(), torch.no_grad():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        dcp.load(tensors, storage_reader=dcp.HuggingFaceStorageReader(str(checkpoint.path)), no_dist=True)


class WholeTensors:
    """A verified checkpoint's tensors, put together from their shards."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._tensors = checkpoint.read_manifest().tensors
        self.weight_names = [name for name in self._tensors if not name.startswith(OPTIMIZER_PREFIX)]

    def outline(self, name: str, device: str = "meta") -> torch.Tensor:
        info = self._tensors[name]
        return torch.empty(info.shape, dtype=getattr(torch, info.dtype), device=device)

    def read(self, names: list[str]) -> dict[str, torch.Tensor]:
        tensors = {name: self.outline(name, "cpu") for name in names}
        read_into(tensors, self._checkpoint)
        return tensors
