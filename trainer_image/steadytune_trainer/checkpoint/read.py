"""Names in a checkpoint, and its whole tensors, put together by stock `torch.distributed.checkpoint`."""

import warnings
from collections.abc import Mapping

import torch
import torch.distributed.checkpoint as dcp

from steadytune.errors import BadInput
from steadytune.store.checkpoints import Checkpoint
from steadytune.store.manifest import Manifest, TensorInfo

OPTIMIZER_PREFIX = "optimizer."
MOMENTS = ("exp_avg", "exp_avg_sq")


def optimizer_key(weight: str, part: str) -> str:
    return f"{OPTIMIZER_PREFIX}{weight}.{part}"


class _Reader(dcp.HuggingFaceStorageReader):
    """Reads the shards' headers once, however many tensors are then asked for one by one."""

    _metadata: dcp.Metadata | None = None

    def read_metadata(self) -> dcp.Metadata:
        self._metadata = self._metadata or super().read_metadata()
        return self._metadata


def misfit(stored: Mapping[str, TensorInfo], wanted: Mapping[str, torch.Tensor]) -> str | None:
    """The first weight that differs. torch's reader would cast it, or skip it, without a word."""
    has, needs = (
        {name: list(each.shape) for name, each in tensors.items() if not name.startswith(OPTIMIZER_PREFIX)}
        for tensors in (stored, wanted)
    )
    name = min((name for name in has.keys() | needs.keys() if has.get(name) != needs.get(name)), default=None)
    return name and f"{name} is {has.get(name, 'absent')} there and {needs.get(name, 'absent')} here"


def check_fit(manifest: Manifest, wanted: Mapping[str, torch.Tensor]) -> None:
    if difference := misfit(manifest.tensors, wanted):
        raise BadInput(
            f"The checkpoint at step {manifest.step} does not fit the model as it is built now: "
            f"{difference}. Use the transformers and PEFT versions that wrote it (spec.image)."
        )


class WholeTensors:
    """A verified checkpoint's tensors, put together from their shards."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._reader = _Reader(str(checkpoint.path))
        self.manifest = checkpoint.read_manifest()
        self.weight_names = [name for name in self.manifest.tensors if not name.startswith(OPTIMIZER_PREFIX)]

    def outline(self, name: str, device: str = "meta") -> torch.Tensor:
        info = self.manifest.tensors[name]
        return torch.empty(info.shape, dtype=getattr(torch, info.dtype), device=device)

    def read(self, names: list[str]) -> dict[str, torch.Tensor]:
        tensors = {name: self.outline(name, "cpu") for name in names}
        with warnings.catch_warnings(), torch.no_grad():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            dcp.load(tensors, storage_reader=self._reader, no_dist=True)
        return tensors
