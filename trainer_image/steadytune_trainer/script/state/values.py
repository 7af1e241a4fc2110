"""Python values as JSON and bytes. Unlike a pickle, reading them runs no code."""

import json
import struct
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from pathlib import Path, PosixPath
from typing import Any

import numpy as np
import torch

_SEQUENCES: dict[str, Any] = {each.__name__: each for each in (tuple, set, frozenset, torch.Size)}
_MAPPINGS: dict[str, Any] = {each.__name__: each for each in (dict, OrderedDict, Counter)}
_FACTORIES: dict[str, Any] = {each.__name__: each for each in (list, dict, set, int, float)}
_NAMED: dict[str, Callable[[str], object]] = {
    "dtype": lambda name: getattr(torch, name.removeprefix("torch.")),
    "device": torch.device,
    "PosixPath": Path,
    "complex": complex,
}
_LENGTH = struct.Struct("<Q")

Reference = dict[str, Any]
"""Stands for a tensor that is kept elsewhere."""


class Unstorable(Exception):
    def __init__(self, path: str, what: str) -> None:
        super().__init__(f"{path} is {what}, which cannot be stored without a pickle")


def dtype_named(name: str) -> torch.dtype:
    dtype = getattr(torch, name.removeprefix("torch."))
    assert isinstance(dtype, torch.dtype)
    return dtype


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.detach().resolve_conj().resolve_neg().reshape(-1)
    return (flat if flat.stride() == (1,) else flat.new_empty(len(flat)).copy_(flat)).view(torch.uint8)


class Writer:
    def __init__(self, elsewhere: Callable[[str, torch.Tensor], Reference | None] = lambda *_: None) -> None:
        """`elsewhere` takes the tensors that are not to be written here."""
        self._elsewhere, self._blob = elsewhere, bytearray()

    def finish(self, encoded: object) -> bytes:
        text = json.dumps(encoded).encode()
        return _LENGTH.pack(len(text)) + text + self._blob

    def encode(self, path: str, value: Any) -> Any:
        kind = type(value)
        if value is None or kind in (bool, int, float, str):
            return value
        if isinstance(value, torch.Tensor):
            return self._tensor(path, value)
        if kind is list:
            return [self.encode(f"{path}/{index}", each) for index, each in enumerate(value)]
        if kind in _SEQUENCES.values():
            return {"type": kind.__name__, "items": self.encode(path, list(value))}
        if kind is deque:
            return {"type": "deque", "items": self.encode(path, list(value)), "most": value.maxlen}
        if kind in (*_MAPPINGS.values(), defaultdict):
            pairs = [[self.encode(path, key), self.encode(f"{path}/{key}", value[key])] for key in value]
            factory = getattr(getattr(value, "default_factory", None), "__name__", None)
            return {"type": kind.__name__, "pairs": pairs, "factory": factory}
        if kind is bytes:
            return {"type": "bytes", "at": self._keep(value)}
        if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind not in "OV":
            shape = list(value.shape) if kind is np.ndarray else None
            return {
                "type": "array",
                "dtype": value.dtype.str,
                "shape": shape,
                "at": self._keep(value.tobytes()),
            }
        if kind in (torch.dtype, torch.device, PosixPath, complex):
            return {"type": kind.__name__, "name": str(value)}
        raise Unstorable(path, f"a {kind.__name__}")

    def _tensor(self, path: str, tensor: torch.Tensor) -> Reference:
        if reference := self._elsewhere(path, tensor):
            return reference
        check_plain(path, tensor)
        return describe(tensor) | {"type": "tensor", "at": self._keep(bytes_of(tensor).cpu().numpy().data)}

    def _keep(self, data: bytes | memoryview) -> list[int]:
        start = len(self._blob)
        self._blob += data
        return [start, len(self._blob)]


def check_plain(path: str, tensor: torch.Tensor) -> None:
    if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_meta or tensor.is_nested:
        raise Unstorable(path, "a sparse, nested, quantized or meta tensor")
    if hasattr(tensor, "__tensor_flatten__"):
        raise Unstorable(path, f"a {type(tensor).__name__}")


def describe(tensor: torch.Tensor) -> Reference:
    return {"dtype": str(tensor.dtype), "shape": list(tensor.shape), "device": tensor.device.type}


def _nowhere(reference: Reference) -> torch.Tensor:
    raise LookupError(reference["name"])


class Reader:
    def __init__(self, data: bytes | memoryview) -> None:
        end = _LENGTH.size + _LENGTH.unpack_from(data)[0]
        self.encoded = json.loads(bytes(data[_LENGTH.size : end]))
        self._blob = memoryview(data)[end:]

    def decode(
        self, encoded: Any, elsewhere: Callable[[Reference], Any] = _nowhere, *, on_cpu: bool = False
    ) -> Any:
        def decode(each: Any) -> Any:
            if isinstance(each, list):
                return list(map(decode, each))
            if not isinstance(each, dict):
                return each
            if "items" in each:
                items = decode(each["items"])
                return (
                    deque(items, each["most"]) if each["type"] == "deque" else _SEQUENCES[each["type"]](items)
                )
            if "pairs" in each:
                pairs = dict(decode(each["pairs"]))
                if each["type"] == "defaultdict":
                    return defaultdict(_FACTORIES.get(each["factory"]), pairs)
                return _MAPPINGS[each["type"]](pairs)
            if "at" in each:
                return self._from_blob(each, on_cpu)
            return _NAMED[each["type"]](each["name"]) if each["type"] in _NAMED else elsewhere(each)

        return decode(encoded)

    def _from_blob(self, encoded: dict[str, Any], on_cpu: bool) -> object:
        data = bytearray(self._blob[slice(*encoded["at"])])
        if encoded["type"] == "bytes":
            return bytes(data)
        if encoded["type"] == "array":
            array = np.frombuffer(data, encoded["dtype"])
            return array[0] if encoded["shape"] is None else array.reshape(encoded["shape"])
        tensor = torch.empty(encoded["shape"], dtype=dtype_named(encoded["dtype"]), device="cpu")
        bytes_of(tensor).numpy()[:] = data
        return tensor if on_cpu else tensor.to(encoded["device"])
