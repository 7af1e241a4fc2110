"""Makes meta tensors take the memory that they would on a GPU, and counts it. Nothing is computed."""

import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from steadytune_trainer.model.kernels.example_attention import has_flash

aten = torch.ops.aten
MOST_CHANGES = 60_000
"""They take a few seconds. A layer that loops over its tokens would go on for minutes."""


class TooManyOperations(Exception):
    pass


def tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for each in value:
            yield from tensors_in(each)


class Allocations(TorchDispatchMode):
    """Logs each storage that an operation makes, and its end. A flag that is read from a tensor is false."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.changes: list[int] = []
        """In bytes, and in their order."""
        self._living: dict[int, tuple[int, weakref.ref[Any]]] = {}
        self._results: dict[object, Any] = {}

    def peak(self, since: int, without: Collection[Tensor] = ()) -> int:
        """Returns the most that was held beyond what was held at that place in `changes`."""
        made = (self._living.get(id(each.untyped_storage())) for each in without)
        left_out = {each[0] for each in made if each}
        changes = (size for place, size in enumerate(self.changes[since:], since) if place not in left_out)
        return max(accumulate(changes, initial=0))

    def __torch_dispatch__(
        self, operator: Any, types: object, arguments: Sequence[Any] = (), options: Any = None
    ) -> Any:
        with torch._C.DisableTorchFunction():
            return self._dispatch(operator, arguments, options or {})

    def _dispatch(self, operator: Any, arguments: Sequence[Any], options: Any) -> Any:
        if operator is aten._local_scalar_dense.default and _is_unknown_flag(arguments[0]):
            return False
        if operator.is_view:
            return operator(*arguments, **options)
        if len(self.changes) > MOST_CHANGES:
            raise TooManyOperations
        given = list(tensors_in([*arguments, *options.values()]))
        known = {id(each.untyped_storage()) for each in given}
        result = self._run(operator, arguments, options, given)
        for each in tensors_in(result):
            if each.is_meta and id(storage := each.untyped_storage()) not in known:
                known.add(id(storage))
                self._log(storage)
        return result

    def _run(self, operator: Any, arguments: Sequence[Any], options: Any, given: list[Tensor]) -> Any:
        """Most meta kernels are slow Python, and a loop over chunks asks them the same many times."""
        if operator.namespace != "aten" or not given or not all(each.is_meta for each in given):
            return operator(*arguments, **options)
        key = operator, _outline(arguments), _outline(list(options.items()))
        if outline := self._results.get(key):
            return torch.empty_strided(*outline[:2], dtype=outline[2], device="meta")
        result = _KERNELS.get(operator, operator)(*arguments, **options)
        if isinstance(result, Tensor) and all(
            result.untyped_storage() is not t.untyped_storage() for t in given
        ):
            self._results[key] = _outline(result)
        return result

    def _log(self, storage: torch.UntypedStorage) -> None:
        key, size = id(storage), storage.nbytes()

        def freed(_: object) -> None:
            del self._living[key]
            self.changes.append(-size)

        self._living[key] = len(self.changes), weakref.ref(storage, freed)
        self.changes.append(size)


def _is_unknown_flag(tensor: Tensor) -> bool:
    return tensor.is_meta and tensor.dtype == torch.bool


def _outline(value: object) -> object:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    return tuple(map(_outline, value)) if isinstance(value, list | tuple) else (type(value), value)


def _grouped_product(left: Tensor, right: Tensor, offs: Tensor | None = None, *_: Any, **__: Any) -> Tensor:
    """torch's meta kernel takes only bf16, and a GPU takes any type."""
    shape = [left.shape[-2], right.shape[-1]]
    if left.ndim == right.ndim:
        shape.insert(0, len(left if offs is None else offs))
    return left.new_empty(shape)


_KERNELS: dict[object, Callable[..., Tensor]] = {aten._grouped_mm.default: _grouped_product}


@contextmanager
def with_autocast() -> Iterator[None]:
    """Lets layers turn autocast off for their tensors' device, which torch refuses for the meta device."""
    stock = torch.autocast.__init__

    def lenient(self: torch.autocast, device_type: str, *others: Any, **options: Any) -> None:
        stock(self, "cpu" if device_type == "meta" else device_type, *others, **options)

    with patch.object(torch.autocast, "__init__", lenient):
        yield


class CudaKernels(TorchFunctionMode):
    """Takes CUDA's kernel where the meta device would take one that keeps more."""

    def __torch_function__(
        self, function: Any, types: object, arguments: Sequence[Any] = (), options: Any = None
    ) -> Any:
        return _CHOSEN.get(function, function)(*arguments, **options or {})


def _dropout(tensor: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    return torch.native_dropout(tensor, p, True)[0] if training and p else tensor


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    **options: Any,
) -> Any:
    if attn_mask is None and has_flash(query) and query.shape[-1] == value.shape[-1]:
        return aten._scaled_dot_product_flash_attention(query, key, value)[0]
    if query.shape[1] != key.shape[1]:
        return functional.scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, **options
        )
    bias = None if attn_mask is None else attn_mask.to(query.dtype).expand(*query.shape[:3], key.shape[2])
    return aten._scaled_dot_product_efficient_attention(query, key, value, bias, True)[0]


_CHOSEN: dict[object, Callable[..., Any]] = {
    functional.dropout: _dropout,
    functional.scaled_dot_product_attention: _attention,
}
