"""A script's state as a snapshot or a checkpoint has it, and how it gets back into the objects."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.distributed import tensor as distributed
from torch.distributed.tensor import DTensor, Replicate, Shard

from steadytune.errors import BadInput
from steadytune.store.manifest import Manifest
from steadytune_trainer.checkpoint.restoring.load import Slice, SliceReader
from steadytune_trainer.checkpoint.restoring.sources import ShardSource
from steadytune_trainer.runtime.slices import local, place_of
from steadytune_trainer.script.state.capture import DOCUMENT, as_stored, mesh_name
from steadytune_trainer.script.state.live import LiveState
from steadytune_trainer.script.state.objects import REBUILT
from steadytune_trainer.script.state.sharing import own_name
from steadytune_trainer.script.state.values import Reader, Reference, dtype_named


class StoredState:
    """As one rank had it. A rank that the run did not have then takes an earlier one's."""

    def __init__(self, manifest: Manifest, shards: list[ShardSource], rank: int) -> None:
        self._manifest, self._rank = manifest, rank % manifest.ranks
        self._shards = SliceReader([*shards[self._rank :], *shards[: self._rank]])
        name = own_name(self._rank, DOCUMENT)
        data = torch.empty(manifest.tensors[name].shape, dtype=torch.uint8, device="cpu")
        self._shards.fill({name: (data, [0])})
        self._document = Reader(data.numpy().data)
        self._encoded: dict[str, Any] = self._document.encoded["objects"]
        self.kinds: dict[str, str] = self._document.encoded["kinds"]

    def peek(self, name: str) -> Any:
        """An object's state, on the CPU. What the script rebuilds is `REBUILT` there."""

        def new(reference: Reference) -> torch.Tensor:
            return torch.empty(reference["shape"], dtype=dtype_named(reference["dtype"]), device="cpu")

        return self._read([name], new, lambda _: None, lambda: None, on_cpu=True)[name]

    def restore(self, live: LiveState, same_ranks: bool, on_progress: Callable[[], None]) -> None:
        """It reads straight into the tensors that the objects have already."""
        if name := min(self.kinds.keys() ^ live.objects.keys(), default=None):
            raise self._misfit(f"{name} is protected only {'there' if name in self.kinds else 'here'}")

        def check(reference: Reference) -> None:
            if same_ranks and live.at_start.get(reference["name"]) != reference["checksum"]:
                raise BadInput(
                    f"The script now gives {reference['name']} other values than when the run began. As that "
                    "is frozen, no checkpoint holds it. Load the same model, and set the seed before any "
                    "weight is made; or start afresh in a new folder."
                )

        targets = _Targets(live.before_training)
        states = self._read(list(live.objects), targets.of, check, on_progress, on_cpu=False)
        for name, each in live.objects.items():
            try:
                each.load(states[name])
            except (KeyError, RuntimeError, ValueError) as error:
                raise self._misfit(f"in {name}, {' '.join(str(error).split())}") from None

    def _read(
        self,
        names: list[str],
        target_of: Callable[[Reference], torch.Tensor],
        check_rebuilt: Callable[[Reference], None],
        on_progress: Callable[[], None],
        *,
        on_cpu: bool,
    ) -> dict[str, Any]:
        tensors: dict[str, torch.Tensor] = {}

        def elsewhere(reference: Reference) -> object:
            if reference["type"] == "rebuilt":
                check_rebuilt(reference)
                return REBUILT
            if reference["name"] not in tensors:
                tensors[reference["name"]] = target_of(reference)
            return tensors[reference["name"]]

        states = {
            name: self._document.decode(self._encoded[name], elsewhere, on_cpu=on_cpu) for name in names
        }
        self._shards.fill(dict(self._slice(name, each) for name, each in tensors.items()), on_progress)
        return states

    def _slice(self, name: str, tensor: torch.Tensor) -> tuple[str, Slice]:
        if own_name(self._rank, name) in self._manifest.tensors:
            name, tensor = own_name(self._rank, name), local(tensor)
        info = self._manifest.tensors[name]
        tensor = as_stored(tensor, is_weight=dtype_named(info.dtype) == tensor.dtype)
        if list(tensor.shape) != info.shape:
            raise self._misfit(f"{name} is {info.shape} there and {list(tensor.shape)} here")
        return name, (local(tensor), place_of(tensor)[0])

    def _misfit(self, difference: str) -> BadInput:
        return BadInput(
            f"The state of step {self._manifest.step} does not fit what the script builds now: "
            f"{difference.removesuffix('.')}. Undo that change, or start afresh in a new folder."
        )


class _Targets:
    """The tensors to read into: those that are there, and new ones for what a first step would make."""

    def __init__(self, live: Mapping[str, torch.Tensor]) -> None:
        self._live = live
        sharded = [each for each in live.values() if isinstance(each, DTensor)]
        self._meshes = {mesh_name(each): each.device_mesh for each in sharded}
        placements = [Replicate(), *map(Shard, range(8)), *(p for each in sharded for p in each.placements)]
        self._placements = {repr(each): each for each in placements}

    def of(self, reference: Reference) -> torch.Tensor:
        shape, dtype, spread = reference["shape"], dtype_named(reference["dtype"]), reference.get("spread")
        known = self._live.get(reference["name"])
        if known is not None and (list(known.shape), known.dtype) == (shape, dtype):
            return known
        if not (spread and spread["mesh"] in self._meshes):
            return torch.empty(shape, dtype=dtype, device=reference["device"])
        placements = [self._placements[each] for each in spread["placements"]]
        return distributed.empty(
            shape, dtype=dtype, device_mesh=self._meshes[spread["mesh"]], placements=placements
        )
