"""DDP sorts its gradients into new buckets after its first step. On three or more ranks, that changes the
order of their sums. So a resumed run must have the new buckets before its first step.

torch has no public way to either half of this.
"""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.nn.parallel import DistributedDataParallel

_known: WeakKeyDictionary[DistributedDataParallel, list[str]] = WeakKeyDictionary()


def order_of(ddp: DistributedDataParallel) -> list[str] | None:
    """The weights' names, bucket by bucket. All ranks must call it, between two steps."""
    if ddp.process_group.size() < 3 or ddp.find_unused_parameters or ddp.static_graph:
        return None
    if ddp not in _known:
        reducer: Any = ddp.reducer
        ddp._has_rebuilt_buckets |= reducer._rebuild_buckets()  # As the next forward pass would.
        if not ddp._has_rebuilt_buckets:
            return None
        names = {weight: name for name, weight in ddp.module.named_parameters()}
        buckets = reducer._get_zeros_like_grad_buckets()
        _known[ddp] = [names[weight] for bucket in buckets for weight in bucket.parameters()]
    return _known[ddp]


def rebuild(ddp: DistributedDataParallel, order: list[str]) -> None:
    """It shows DDP a backward pass whose gradients come in that order. All ranks must call it."""
    reducer: Any = ddp.reducer
    reducer.prepare_for_forward()
    reducer.prepare_for_backward([])
    with torch.enable_grad():
        for weight in map(ddp.module.get_parameter, order):
            weight.backward(torch.zeros_like(weight))
    ddp.zero_grad()
    ddp._has_rebuilt_buckets |= reducer._rebuild_buckets()
