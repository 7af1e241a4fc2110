"""This rank's part of the state, laid out in memory as the finished safetensors file."""

import math
import mmap
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from steadytune.store.manifest import TensorInfo
from steadytune_trainer.checkpoint.header import Entry, shard_header
from steadytune_trainer.runtime.pinning import pin
from steadytune_trainer.runtime.slices import local, place_of
from steadytune_trainer.tiers.shard_file import PAGE_BYTES

CHUNK_BYTES = 32 << 20
ITEM_BYTES = 4  # Trained weights and their moments are always fp32.


class NotFinite(Exception):
    pass


@dataclass(frozen=True)
class _Slice:
    name: str
    tensor: torch.Tensor
    start: int
    """Within the file's data, in items."""
    items: int


def describe(state: dict[str, torch.Tensor]) -> dict[str, TensorInfo]:
    return {
        name: TensorInfo(shape=list(tensor.shape), dtype=str(tensor.dtype).removeprefix("torch."))
        for name, tensor in state.items()
    }


class ShardLayout:
    """Where each of this rank's slices lies in its shard. It is the same for every save of an attempt."""

    def __init__(self, state: dict[str, torch.Tensor], owned: Collection[str]) -> None:
        """`owned` names the tensors of which this rank saves its slice."""
        self.tensors, self.device = describe(state), next(iter(state.values())).device
        self.slices: list[_Slice] = []
        self.items = 0
        entries, offsets = [], {}
        for name, tensor in state.items():
            assert tensor.dtype == torch.float32, name
            offset, shape = place_of(tensor)
            if name in owned and (items := math.prod(shape)):  # An empty slice can crash torch's reader.
                entries.append(Entry(name, tensor.dtype, shape))
                offsets[name] = offset
                self.slices.append(_Slice(name, tensor, self.items, items))
                self.items += items
        self.header = shard_header(entries, offsets)
        self.file_bytes = len(self.header) + self.items * ITEM_BYTES

    def copy(self, start: int, destination: torch.Tensor) -> None:
        """Fills `destination` with the data from item `start` on. From a GPU, it only queues the copies."""
        end = start + len(destination)
        for each in self.slices:
            low, high = max(start, each.start), min(end, each.start + each.items)
            if low < high:
                source = local(each.tensor).view(-1)[low - each.start : high - each.start]
                destination[low - start : high - start].copy_(source, non_blocking=True)

    def check_finite(self, start: int, values: torch.Tensor) -> None:
        # The sum is the cheapest look, but large values may overflow it.
        if not (values.sum().isfinite() or values.isfinite().all()):
            place = start + int(values.isfinite().logical_not().nonzero()[0])
            name = next(each.name for each in self.slices if place < each.start + each.items)
            raise NotFinite(f"{name} is not finite, so the state was not saved.")


class Snapshot:
    """A page-aligned buffer that is reused: the header, then all of the data or one chunk."""

    def __init__(self, layout: ShardLayout, device: torch.device, slot: str | None) -> None:
        """`slot` is the path of the agent's memory for the whole shard. Without one, it holds a chunk."""
        self.layout, self.whole = layout, slot is not None
        self._device = device
        items = layout.items if self.whole else min(layout.items, CHUNK_BYTES // ITEM_BYTES)
        size = len(layout.header) + items * ITEM_BYTES
        if slot:
            with Path(slot).open("r+b") as file:
                self._memory = mmap.mmap(file.fileno(), size, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        else:
            self._memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        self._data = torch.frombuffer(self._memory, dtype=torch.float32)[len(layout.header) // ITEM_BYTES :]
        self._stream = None
        self.why_unpinned: str | None = None
        """The driver's refusal, if copies from the GPU have to go through its own staging buffer."""
        if device.type == "cuda" and items:
            torch.cuda.set_device(device)
            self._stream = torch.cuda.Stream(device)
            self.why_unpinned = pin(
                self._data.data_ptr(), -(-self._data.nbytes // PAGE_BYTES) * PAGE_BYTES, device
            )

    def release(self) -> None:
        """Unpins the buffer, which must happen before it is freed."""
        if self._stream and not self.why_unpinned:
            torch.cuda.check_error(torch.cuda.cudart().cudaHostUnregister(self._data.data_ptr()))

    def take(self) -> None:
        """Only for a whole buffer. Otherwise `blocks` reads the state, a chunk at a time."""
        self._copy(0, self._data)

    def blocks(self) -> Iterator[memoryview]:
        """The file in order."""
        layout, view = self.layout, memoryview(self._memory)
        view[: len(layout.header)] = layout.header
        yield view[: len(layout.header)]
        for start in range(0, layout.items, CHUNK_BYTES // ITEM_BYTES):
            place = start if self.whole else 0
            values = self._data[place : place + min(CHUNK_BYTES // ITEM_BYTES, layout.items - start)]
            if not self.whole:
                self._copy(start, values)
            layout.check_finite(start, values)
            begin = len(layout.header) + place * ITEM_BYTES
            yield view[begin : begin + values.nbytes]

    def _copy(self, start: int, destination: torch.Tensor) -> None:
        if self._stream is None:
            self.layout.copy(start, destination)
            return
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            self.layout.copy(start, destination)
        self._stream.synchronize()
