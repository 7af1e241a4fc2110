"""One rank's objects at one moment: their large tensors by name, and a document with all the rest."""

from collections.abc import Mapping

import torch
from torch.distributed.tensor import DTensor

from steadytune_trainer.checkpoint.header import TYPE_NAMES
from steadytune_trainer.runtime.slices import local
from steadytune_trainer.script.state.objects import Stateful
from steadytune_trainer.script.state.sharing import checksum
from steadytune_trainer.script.state.values import Reference, Unstorable, Writer, check_plain, describe

DOCUMENT = "document"
LARGE_BYTES = 4 << 20
"""Smaller tensors go into the document, unless they are weights. There their shapes may change freely."""
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Capture:
    def __init__(
        self, objects: Mapping[str, Stateful], at_start: dict[str, str], *, before_training: bool = False
    ) -> None:
        """`at_start` has the checksums that the tensors which the script rebuilds had. Before training, it
        is filled in."""
        self.tensors: dict[str, torch.Tensor] = {}
        self.weights: set[str] = set()
        self._objects, self._at_start, self._before_training = objects, at_start, before_training
        self._names: dict[object, str] = {}
        writer = Writer(self._take)
        encoded = {
            name: writer.encode(name, each.state_before_training() if before_training else each.state())
            for name, each in objects.items()
        }
        kinds = {name: type(each).__name__ for name, each in objects.items()}
        self.document = writer.finish({"objects": encoded, "kinds": kinds})

    def _take(self, path: str, tensor: torch.Tensor) -> Reference | None:
        name, _, key = path.partition("/")
        owner, own = self._objects[name], local(tensor)
        check_plain(path, own)
        if owner.is_rebuilt(key):
            found = checksum(own)
            if self._before_training:
                self._at_start[path] = found
            if self._at_start.get(path) == found:
                if self._before_training:
                    self.tensors[path] = tensor  # It may have changed by the step that is restored.
                return {"type": "rebuilt", "name": path, "checksum": found}
        is_weight, is_sharded = owner.is_weight(key, tensor), isinstance(tensor, DTensor)
        if not (is_weight or is_sharded or own.nbytes >= LARGE_BYTES) or not tensor.numel():
            return None
        # Tied weights are saved once.
        identity = (own.data_ptr(), own.dtype, own.shape, own.stride()) if own.numel() else path
        if (first := self._names.setdefault(identity, path)) == path:
            self.tensors[path] = tensor
            self.weights |= {path} if is_weight else set()
        reference = describe(tensor) | {"type": "stored", "name": first}
        return reference | ({"spread": spread_of(path, tensor)} if isinstance(tensor, DTensor) else {})


def spread_of(path: str, tensor: DTensor) -> dict[str, object]:
    if tensor.dtype not in TYPE_NAMES or any(each.is_partial() for each in tensor.placements):
        raise Unstorable(path, f"a DTensor of {tensor.dtype}, placed as {tensor.placements}")
    return {"mesh": mesh_name(tensor), "placements": list(map(repr, tensor.placements))}


def mesh_name(tensor: DTensor) -> str:
    return str(tensor.device_mesh.mesh_dim_names or tensor.device_mesh.ndim)


def as_stored(tensor: torch.Tensor, is_weight: bool) -> torch.Tensor:
    """A view of it, in a type that a shard can hold. Only weights stay floats, which must be finite."""
    if isinstance(tensor, DTensor) or (tensor.dtype in TYPE_NAMES and is_weight):
        return tensor
    plain = torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor.detach()
    return plain.view(_INTEGERS[plain.itemsize])
