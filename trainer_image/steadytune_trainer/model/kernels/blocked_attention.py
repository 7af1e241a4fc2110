"""Causal attention within one example, a block of queries at a time, for what torch's kernels cannot do.

Like those kernels, it takes (1, heads, tokens, width), and its backward pass needs only the inputs, the
output and each query's log-sum-exp.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

CPU_SCORES, GPU_SCORES = 2**20, 2**25
"""In a block, over all heads. They fit a CPU's cache, and are enough to keep a GPU busy."""
FEWEST_QUERIES, MOST_QUERIES = 32, 512


class Settings(NamedTuple):
    dropout: float
    window: int | None
    scale: float | None
    cap: float | None


def forward(query: Tensor, key: Tensor, value: Tensor, settings: Settings) -> tuple[Tensor, Tensor]:
    """Returns the output and the log-sum-exp."""
    output = query.new_empty(*query.shape[:3], value.shape[-1])
    log_sums = query.new_empty(query.shape[:3], dtype=torch.float32)
    for queries, keys in _blocks(query, settings.window):
        scaled = _rows(query, queries, key) * _scale(query, settings)
        scores = _scores(scaled, key[0, :, keys], settings.cap)
        _hide(scores, queries, keys, settings.window)
        largest = scores.amax(-1, keepdim=True)
        sums = scores.sub_(largest).exp_().sum(-1, keepdim=True)
        weights = scores.div_(sums)
        if settings.dropout:
            weights *= _survivors(weights, settings.dropout)
        _put(output, queries, weights.to(value.dtype) @ value[0, :, keys])
        _put(log_sums, queries, sums.log_() + largest)
    return output, log_sums


def backward(gradient: Tensor, kept: list[Tensor], settings: Settings) -> tuple[Tensor, ...]:
    """Returns the gradients of the query, key and value. Dropout needs the forward pass's random state."""
    query, key, value, output, log_sums = kept
    scale, of_query = _scale(query, settings), torch.empty_like(query)
    of_key, of_value = (torch.zeros_like(each, dtype=torch.float32) for each in (key, value))
    for queries, keys in _blocks(query, settings.window):
        scaled, of_output = _rows(query, queries, key) * scale, _rows(gradient, queries, key)
        scores = _scores(scaled, key[0, :, keys], settings.cap)
        slope = (scores / settings.cap).square_().neg_().add_(1) if settings.cap else None
        _hide(scores, queries, keys, settings.window)
        weights = used = scores.sub_(_rows(log_sums[..., None], queries, key)).exp_()
        of_weights = (of_output @ value[0, :, keys].mT).float()
        if settings.dropout:
            survivors = _survivors(weights, settings.dropout)
            used, of_weights = weights * survivors, of_weights.mul_(survivors)
        of_value[0, :, keys].add_(used.to(value.dtype).mT @ of_output)
        mean = (of_output.float() * _rows(output, queries, key)).sum(-1, keepdim=True)
        of_scores = of_weights.sub_(mean).mul_(weights)
        of_scores = (of_scores if slope is None else of_scores.mul_(slope)).to(query.dtype)
        _put(of_query, queries, of_scores @ key[0, :, keys] * scale)
        of_key[0, :, keys].add_(of_scores.mT @ scaled)
    return of_query, of_key.to(key.dtype), of_value.to(value.dtype)


def _blocks(query: Tensor, window: int | None) -> Iterator[tuple[slice, slice]]:
    """Yields each block's queries, and the keys that any of them sees."""
    _, heads, length, _ = query.shape
    reach = min(window or length, length)
    fitting = (CPU_SCORES if query.is_cpu else GPU_SCORES) // (heads * reach)
    size = min(max(fitting, FEWEST_QUERIES), MOST_QUERIES)
    for start in range(0, length, size):
        stop = min(start + size, length)
        yield slice(start, stop), slice(max(0, start + 1 - reach), stop)


def _rows(tensor: Tensor, queries: slice, key: Tensor) -> Tensor:
    """Returns one matrix for all heads that share their keys, so that no key is copied."""
    return tensor[0, :, queries].reshape(key.shape[1], -1, tensor.shape[-1])


def _put(tensor: Tensor, queries: slice, rows: Tensor) -> None:
    place = tensor[0, :, queries]
    place.copy_(rows.view(place.shape))


def _scale(query: Tensor, settings: Settings) -> float:
    return settings.scale or float(query.shape[-1] ** -0.5)


def _scores(scaled: Tensor, key: Tensor, cap: float | None) -> Tensor:
    scores = (scaled @ key.mT).float()
    return scores.div_(cap).tanh_().mul_(cap) if cap else scores


def _hide(scores: Tensor, queries: slice, keys: slice, window: int | None) -> None:
    """Takes from each query the keys that follow it, and those before its window."""
    shape, own = (queries.stop - queries.start, keys.stop - keys.start), queries.start - keys.start
    seen = torch.ones(shape, dtype=torch.bool, device=scores.device).tril_(own)
    if window:
        seen.triu_(own + 1 - window)
    scores.view(-1, *shape).masked_fill_(~seen, -torch.inf)


def _survivors(weights: Tensor, dropout: float) -> Tensor:
    return torch.empty_like(weights).bernoulli_(1 - dropout).div_(1 - dropout)
