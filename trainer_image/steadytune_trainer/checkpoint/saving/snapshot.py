"""This rank's part of the state, laid out in memory as the finished safetensors file."""

import math
import mmap
import os
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import torch

from steadytune.store.manifest import TensorInfo
from steadytune_trainer.checkpoint.header import Entry, shard_header
from steadytune_trainer.runtime import memory
from steadytune_trainer.runtime.slices import local, place_of
from steadytune_trainer.tiers.shard_file import PAGE_BYTES

CHUNK_BYTES = 32 << 20
PIECE_BYTES = 4 << 20
"""So much is mapped at once. The kernel holds a lock meanwhile that training needs for its own memory."""
PINNED_BYTES = 128 << 20
"""So much is pinned at once, as the driver launches no kernel meanwhile."""


class NotFinite(Exception):
    pass


@dataclass(frozen=True)
class _Slice:
    name: str
    dtype: torch.dtype
    start: int
    end: int
    """Within the file's data, in bytes."""


class ShardLayout:
    """Where each of this rank's slices lies in its shard. A name's tensor may change, but not its form."""

    def __init__(self, state: Mapping[str, torch.Tensor], owned: Collection[str]) -> None:
        """`owned` names the tensors of which this rank saves its slice."""
        self._state = state
        self.device = next((each.device for each in state.values() if each.is_cuda), torch.device("cpu"))
        self.tensors = {
            name: TensorInfo(shape=list(tensor.shape), dtype=str(tensor.dtype).removeprefix("torch."))
            for name, tensor in state.items()
        }
        self.slices: list[_Slice] = []
        self.items = self.data_bytes = 0
        entries, offsets = [], {}
        # The widest types come first, so that every slice is aligned.
        for name, tensor in sorted(state.items(), key=lambda each: (-each[1].itemsize, str(each[1].dtype))):
            offset, shape = place_of(tensor)
            if name in owned and (items := math.prod(shape)):  # An empty slice can crash torch's reader.
                entries.append(Entry(name, tensor.dtype, shape))
                offsets[name], end = offset, self.data_bytes + items * tensor.itemsize
                self.slices.append(_Slice(name, tensor.dtype, self.data_bytes, end))
                self.items, self.data_bytes = self.items + items, end
        self.header = shard_header(entries, offsets)
        self.file_bytes = len(self.header) + self.data_bytes
        runs = ((dtype, list(run)) for dtype, run in groupby(self.slices, lambda each: each.dtype))
        self._floats = [
            (t, run[0].start, run[-1].end) for t, run in runs if t.is_floating_point and t.itemsize > 1
        ]

    def copy(self, start: int, destination: torch.Tensor) -> None:
        """Fills `destination` with the data from byte `start` on. From a GPU, it only queues the copies."""
        end = start + len(destination)
        for each in self.slices:
            low, high = max(start, each.start), min(end, each.end)
            if low < high:
                whole = local(self._state[each.name]).reshape(-1).view(torch.uint8)
                source = whole[low - each.start : high - each.start]
                destination[low - start : high - start].copy_(source, non_blocking=True)

    def check_finite(self, start: int, data: torch.Tensor) -> None:
        for dtype, first, end in self._floats:
            low, high = max(start, first), min(start + len(data), end)
            if low >= high:
                continue
            values = data[low - start : high - start].view(dtype)
            # The sum is the cheapest look, but large values may overflow it.
            if not (values.sum().isfinite() or values.isfinite().all()):
                place = low + dtype.itemsize * int(values.isfinite().logical_not().nonzero()[0])
                name = next(each.name for each in self.slices if place < each.end)
                raise NotFinite(f"{name} is not finite, so the state was not saved.")


class Snapshot:
    """A page-aligned buffer that is reused: the header, then all of the data or one chunk."""

    def __init__(self, layout: ShardLayout, device: torch.device, slot: str | None) -> None:
        """`slot` is the path of the agent's memory for the whole shard. Without one, it holds a chunk."""
        self.layout, self.whole, self._device = layout, slot is not None, device
        size = layout.file_bytes if slot else len(layout.header) + min(layout.data_bytes, CHUNK_BYTES)
        self._memory = _map(Path(slot), size) if slot else mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        self._data = torch.frombuffer(self._memory, dtype=torch.uint8)[len(layout.header) :]
        self._stream: torch.cuda.Stream | None = None
        self._pinned: list[int] = []
        self.why_unpinned: str | None = None
        """The driver's refusal, if copies from the GPU have to go through its own staging buffer."""
        if device.type == "cuda" and layout.data_bytes:
            torch.cuda.set_device(device)
            self._stream = torch.cuda.Stream(device)
            self._pin()

    def release(self) -> None:
        """Unpins the buffer, which must happen before it is freed."""
        while self._pinned:
            torch.cuda.check_error(torch.cuda.cudart().cudaHostUnregister(self._pinned.pop()))

    def take(self) -> None:
        """Copies the state into a whole buffer. Otherwise `blocks` reads it, a chunk at a time."""
        self._copy(0, self._data)

    def blocks(self) -> Iterator[memoryview]:
        """Yields the file in order."""
        layout, view = self.layout, memoryview(self._memory)
        view[: len(layout.header)] = layout.header
        yield view[: len(layout.header)]
        for start in range(0, layout.data_bytes, CHUNK_BYTES):
            place = start if self.whole else 0
            data = self._data[place : place + min(CHUNK_BYTES, layout.data_bytes - start)]
            if not self.whole:
                self._copy(start, data)
            layout.check_finite(start, data)
            yield view[len(layout.header) + place :][: len(data)]

    def _pin(self) -> None:
        for part in self._data.split(PINNED_BYTES):
            self.why_unpinned = pin(part.data_ptr(), -(-len(part) // PAGE_BYTES) * PAGE_BYTES, self._device)
            if self.why_unpinned:
                return
            self._pinned.append(part.data_ptr())

    def _copy(self, start: int, destination: torch.Tensor) -> None:
        if self._stream is None:
            self.layout.copy(start, destination)
            return
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            # A copy may not span two pinned parts.
            for number, part in enumerate(destination.split(PINNED_BYTES)):
                self.layout.copy(start + number * PINNED_BYTES, part)
        self._stream.synchronize()


def _map(slot: Path, size: int) -> mmap.mmap:
    with slot.open("r+b") as file:
        mapped = mmap.mmap(file.fileno(), size)
        address = torch.frombuffer(mapped, dtype=torch.uint8).data_ptr()
        for start in range(0, size, PIECE_BYTES):
            length = min(PIECE_BYTES, size - start)
            os.posix_fallocate(file.fileno(), start, length)
            memory.populate(address + start, length)
    return mapped


def pin(address: int, size: int, device: torch.device) -> str | None:
    """Returns the driver's reason if it refuses. torch's own allocator would round up to a power of two."""

    def register() -> str | None:
        torch.cuda.set_device(device)
        runtime = torch.cuda.cudart()
        result = runtime.cudaHostRegister(address, size, 0)
        return None if result == runtime.cudaError.success else str(runtime.cudaGetErrorString(result))

    # CUDA keeps a refusal as the thread's last error, which torch would raise at that thread's next kernel.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(register).result()
