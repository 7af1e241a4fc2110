"""What a job needs, worked out from its skeleton. Counts and file sizes are exact; memory is an estimate."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from peft.tuners.lora import LoraLayer

from steadytune.spec import JobSpec
from steadytune_trainer.checkpoint.header import Entry, shard_header
from steadytune_trainer.checkpoint.policy import step_intervals
from steadytune_trainer.checkpoint.read import MOMENTS, optimizer_key
from steadytune_trainer.data.batches import Batches, Indices, token_budget
from steadytune_trainer.model import head, layers, nf4
from steadytune_trainer.model.build import DTYPES
from steadytune_trainer.model.grid import Grid
from steadytune_trainer.model.skeleton import Skeleton, stored_name

PROCESS_BYTES = 450e6
"""A worker, or its standby, once it has imported torch and transformers."""
CUDA_HOST_BYTES = 2e9
CUDA_DEVICE_BYTES = 1.5e9
"""The CUDA context and NCCL's buffers."""
# Headers of more ranks than this are taken to be like these.
_HEADERS_MADE = 8


@dataclass(frozen=True)
class Memory:
    """Bytes on one rank's device."""

    weights: int
    optimizer: int
    """Gradients and moments."""
    gathered: int
    """Whole blocks, and their gradients, while they compute."""
    activations: int

    @property
    def total(self) -> int:
        return self.weights + self.optimizer + self.gathered + self.activations


@dataclass(frozen=True)
class Estimate:
    grid: Grid
    precision: str
    on_gpu: bool
    parameters: int
    trainable: int
    steps: int
    steps_per_epoch: int
    micro_batch_tokens: int
    memory: Memory
    checkpoint_bytes: int
    """With checkpoints off, of the weights that wait for the export."""
    checkpoints_kept: int
    """At the most, the one being written included."""
    export_bytes: int
    snapshot_bytes: int
    """Of one pod."""
    host_bytes: int
    """Of one pod, with its snapshots."""

    @property
    def gpu_bytes(self) -> int:
        return int(self.memory.total + CUDA_DEVICE_BYTES) if self.on_gpu else 0

    @property
    def disk_bytes(self) -> int:
        return self.checkpoints_kept * self.checkpoint_bytes + self.export_bytes


@dataclass(frozen=True)
class _Weight:
    name: str
    block: str
    """Empty for the embeddings, the head and whatever else is in no block."""
    shape: list[int]
    split: int | None
    """The dimension that tensor parallelism splits."""
    trained: bool
    quantized: bool


def estimate(
    skeleton: Skeleton, spec: JobSpec, grid: Grid, lengths: Indices, precision: str, on_gpu: bool
) -> Estimate:
    """`lengths` are the examples'."""
    weights, width = list(_weights(skeleton)), DTYPES[precision].itemsize
    batches = Batches(len(lengths), spec)
    trainable = sum(math.prod(each.shape) for each in weights if each.trained)
    adapter = sum(math.prod(each.shape) for each in weights if ".lora_" in each.name)
    parameters = sum(math.prod(each.shape) for each in weights) - adapter
    tokens = _micro_batch_tokens(spec, grid, lengths, on_gpu)
    activations = _activations(skeleton, spec, grid, tokens, width) + _logits(skeleton, tokens, width, on_gpu)
    memory = _memory(weights, grid, width, activations, skeleton.trains_only_adapter)

    saves = spec.checkpoint.enabled or spec.export.enabled
    checkpoint = _checkpoint_bytes(weights, grid, spec.checkpoint.enabled) if saves else 0
    whole = parameters * DTYPES.get(spec.export.precision, DTYPES[precision]).itemsize
    export = 4 * trainable + whole * spec.export.merge if spec.lora else whole
    snapshot = checkpoint // spec.nodes
    worker = 2 * PROCESS_BYTES + (CUDA_HOST_BYTES if on_gpu else memory.total)
    return Estimate(
        grid=grid,
        precision=precision,
        on_gpu=on_gpu,
        parameters=parameters,
        trainable=trainable,
        steps=batches.total_steps,
        steps_per_epoch=batches.steps_per_epoch,
        micro_batch_tokens=tokens,
        memory=memory,
        checkpoint_bytes=checkpoint,
        checkpoints_kept=_checkpoints_kept(spec, batches) if spec.checkpoint.enabled else int(saves),
        export_bytes=export * spec.export.enabled,
        snapshot_bytes=snapshot,
        host_bytes=int(spec.workers_per_node * worker) + snapshot,
    )


def _weights(skeleton: Skeleton) -> Iterator[_Weight]:
    model, quantized = skeleton.module, set(skeleton.quantized)
    blocks = {weight: name for name, block in layers.blocks(model).items() for weight in block.parameters()}
    for name, weight in model.named_parameters():
        path, _, attribute = name.rpartition(".")
        layer, _, half = layers.plain_name(path).partition(".lora_")
        split, dimension = skeleton.splits.layers.get(layer), None
        if split and half in ("", "B.default" if split.by_output else "A.default"):
            dimension = split.dimension(model.get_submodule(path), attribute)
        is_quantized = not half and layer in quantized and attribute == "weight"
        yield _Weight(
            stored_name(name),
            blocks.get(weight, ""),
            list(weight.shape),
            dimension,
            weight.requires_grad,
            is_quantized,
        )


def _memory(weights: list[_Weight], grid: Grid, width: int, activations: int, only_adapter: bool) -> Memory:
    held = trained = unpacked = 0
    gathered, gradients = dict.fromkeys(["", *(each.block for each in weights)], 0), {"": 0}
    for each in weights:
        items = math.prod(each.shape) // (1 if each.split is None else grid.tensor)
        size = nf4.packed_bytes(items) if each.quantized else items * width
        held += 4 * items if each.trained else size
        gathered[each.block] += size
        if each.trained:
            trained += items
            # In the computing type, and again in fp32 while it is reduced.
            gradients[each.block] = gradients.get(each.block, 0) + items * (width + 4)
        unpacked = max(unpacked, items * width * each.quantized)
    optimizer = 12 * trained // grid.shards
    if grid.resident:
        # A copy of the trained weights to compute with, and their whole gradients until the step's end.
        copies = (
            trained * width * (width < 4) if grid.alone else trained * (width + 4) + max(gradients.values())
        )
        return Memory(
            held - 4 * trained + 4 * trained // grid.shards, optimizer, copies + unpacked, activations
        )
    outer = gathered.pop("") + gradients.pop("") + 4 * trained * only_adapter
    # One block computes while the next arrives, in a buffer from which it is then copied.
    inner = 3 * max(gathered.values(), default=0) + max(gradients.values(), default=0)
    return Memory(held // grid.shards, optimizer, outer + inner + unpacked, activations)


def _micro_batch_tokens(spec: JobSpec, grid: Grid, lengths: Indices, on_gpu: bool) -> int:
    """Of the largest that is likely: the longest example, among ordinary ones."""
    share = math.ceil(min(spec.training.batch_size, len(lengths)) / grid.data)
    longest = int(lengths.max())
    budget = token_budget(spec, grid.resident and not on_gpu)
    return max(longest, min(budget, longest + int((share - 1) * np.mean(lengths))))


def _activations(skeleton: Skeleton, spec: JobSpec, grid: Grid, tokens: int, width: int) -> int:
    """What a Llama's block keeps for the backward pass. Other architectures are near it."""
    config, blocks = skeleton.module.config.get_text_config(), layers.blocks(skeleton.module)

    def setting(*names: str, default: int) -> int:
        values: list[Any] = [getattr(config, name, None) for name in names]
        return next((value for value in values if isinstance(value, int)), default)

    hidden = setting("hidden_size", default=0)
    inner = setting("moe_intermediate_size", "intermediate_size", "n_inner", "ffn_dim", default=4 * hidden)
    inner *= setting("num_experts_per_tok", default=1)
    norms = hidden * (8 + 4 * width)
    per_token = norms + width * (4 * hidden + 4 * inner) / grid.tensor
    if skeleton.module.config._attn_implementation == "eager":
        per_token += setting("num_attention_heads", default=1) * tokens * (4 + 2 * width) / grid.tensor
    if spec.lora and spec.lora.dropout:
        inputs = sum(
            each.in_features or 0 for each in skeleton.module.modules() if isinstance(each, LoraLayer)
        )
        per_token += inputs * (width + 1) / max(1, len(blocks))
    if spec.training.activation_checkpointing:
        per_token += len(blocks) * hidden * width
    else:
        per_token *= len(blocks)
    return int(tokens * per_token)


def _logits(skeleton: Skeleton, tokens: int, width: int, on_gpu: bool) -> int:
    items: int = tokens * getattr(skeleton.module.config.get_text_config(), "vocab_size", 0)
    if head.plain_head(skeleton.module):
        return min(items, head.CHUNK_LOGITS["cuda" if on_gpu else "cpu"]) * (4 + width)
    return items * (8 + 4 * (width < 4) + width)


def _checkpoint_bytes(weights: list[_Weight], grid: Grid, with_optimizer: bool) -> int:
    trained = [each for each in weights if each.trained]
    items = sum(math.prod(each.shape) for each in trained)
    ranks = grid.data * grid.tensor
    # The first rank also has the step counts, so it stands for no other.
    others = range(1, ranks, math.ceil(ranks / _HEADERS_MADE))
    first, *rest = (_header_bytes(trained, grid, rank, with_optimizer) for rank in [0, *others])
    headers = first + sum(rest) * (ranks - 1) // max(1, len(rest))
    return 4 * (3 * items + len(trained) if with_optimizer else items) + headers


def _header_bytes(trained: list[_Weight], grid: Grid, rank: int, with_optimizer: bool) -> int:
    place, entries, offsets = grid.place(rank), [], {}
    sizes, split = [math.prod(each.shape) for each in trained], [each.split is not None for each in trained]
    for each, owned in zip(trained, grid.owned_by(rank, sizes, split), strict=True):
        shape, offset = list(each.shape), [0] * len(each.shape)
        for dimension, parts, index in (
            (each.split, grid.tensor, place["tensor"]),
            (0, grid.shards, place["shards"]),
        ):
            if dimension is not None and shape:
                size = math.ceil(shape[dimension] / parts)
                offset[dimension] += size * index
                shape[dimension] = max(0, min(size, shape[dimension] - size * index))
        names = [each.name, *(optimizer_key(each.name, part) for part in MOMENTS if with_optimizer)]
        for name in names if owned and 0 not in shape else []:
            entries.append(Entry(name, torch.float32, shape))
            offsets[name] = offset
        if with_optimizer and rank == 0:
            entries.append(Entry(optimizer_key(each.name, "step"), torch.float32, []))
            offsets[optimizer_key(each.name, "step")] = []
    return len(shard_header(entries, offsets))


def _checkpoints_kept(spec: JobSpec, batches: Batches) -> int:
    saving, steps = spec.checkpoint, batches.total_steps
    for_good = steps // saving.keep_every_steps if saving.keep_every_steps else 0
    most = steps
    if saving.every_steps:
        evaluations = (
            steps // (spec.evaluation.every_steps or batches.steps_per_epoch) if spec.keep_best else 0
        )
        asked = sum((steps - 1) // each for each in step_intervals(spec, batches.steps_per_epoch))
        most = min(steps, asked + evaluations + 1)
    return min(most + bool(spec.start_from), saving.keep_last + 1 + spec.keep_best + for_good)
