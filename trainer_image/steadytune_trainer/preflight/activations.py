"""What a pass holds on a GPU, counted for blocks like Llama's. Other architectures are near it."""

from dataclasses import dataclass

from peft.tuners.lora import LoraLayer, ParamWrapper
from torch import nn

from steadytune.spec import JobSpec
from steadytune_trainer.model import layers
from steadytune_trainer.model.kernels import lm_head
from steadytune_trainer.model.skeleton import Skeleton
from steadytune_trainer.preflight.passes import Load
from steadytune_trainer.preflight.sizes import inner_size, setting
from steadytune_trainer.runtime.grid import Grid


@dataclass(frozen=True)
class Activations:
    """Bytes."""

    kept: int
    """By all blocks, from the forward pass to the backward pass."""
    kept_by_one: int
    in_loss: int
    """Besides those, while the loss is worked out."""
    in_block: int
    """Besides those, in one block's backward pass."""


def activations_of(skeleton: Skeleton, spec: JobSpec, grid: Grid, load: Load, width: int) -> Activations:
    blocks, model = layers.blocks(skeleton.module), skeleton.module
    count = max(1, len(blocks))
    hidden, heads = setting(skeleton, "hidden_size"), setting(skeleton, "num_attention_heads", default=1)
    inner, queries = inner_size(skeleton), heads * setting(skeleton, "head_dim", default=hidden // heads)
    grouped = width < 4 and model.config._attn_implementation != "eager"
    keys = queries * setting(skeleton, "num_key_value_heads", default=heads) // heads if grouped else queries
    # Queries, keys, values and the output. Then the three factors of a gated MLP.
    per_token = len(blocks) * width * (2 * queries + 2 * keys + 3 * inner) // grid.tensor
    for name, block in blocks.items():
        per_token += _inputs(skeleton, spec, grid, name, width) + _norms(skeleton, grid, block, width)
    kept, passing = load.tokens * per_token, load.tokens * width * (3 * inner // grid.tensor + hidden)
    # PEFT adds an adapter of stacked experts to a copy of their weights, which then gets a gradient too.
    copies = width * sum(
        each.get_param().numel() for each in model.modules() if isinstance(each, ParamWrapper)
    )
    kept, passing = kept + copies, passing + copies // count
    if model.config._attn_implementation == "eager":
        scores = load.pairs * heads // grid.tensor
        capped = bool(getattr(model.config.get_text_config(), "attn_logit_softcapping", None))
        kept += len(blocks) * scores * (4 + width * (width < 4) + width * capped)
    # The last norm's input in fp32, its output, the trained tokens' share of that, and their gradient.
    in_loss = load.tokens * hidden * (4 + 3 * width) + _logits(skeleton, spec, load.tokens, width)
    # The first blocks are recomputed, when the others have already freed what they kept.
    recomputed, inputs = spec.training.recomputed(count), load.tokens * hidden * width
    if recomputed == count:
        return Activations(count * inputs, inputs, in_loss, kept // count + passing)
    return Activations(kept - recomputed * (kept // count - inputs), kept // count, in_loss, passing)


def _trains(module: nn.Module) -> bool:
    return any(each.requires_grad for each in module.parameters())


def _norms(skeleton: Skeleton, grid: Grid, block: nn.Module, width: int) -> int:
    """For each token. A norm keeps its input in fp32, and if it is trained also what its weight scales."""
    total, hidden = 0, setting(skeleton, "hidden_size")
    for name, layer in block.named_modules():
        weight = getattr(layer, "weight", None)
        if type(layer).__name__.endswith("Norm") and isinstance(weight, nn.Parameter):
            size = weight.numel()
            if size < hidden:  # It is applied to each head.
                heads = "num_key_value_heads" if name.endswith("k_norm") else "num_attention_heads"
                size *= setting(skeleton, heads, default=1) // grid.tensor
            total += size * (4 + width * weight.requires_grad)
    return total


def _inputs(skeleton: Skeleton, spec: JobSpec, grid: Grid, block: str, width: int) -> int:
    """For each token. A linear layer keeps its input only if it is trained, or its adapter is."""
    total, shared = 0, set()
    for name, layer in skeleton.module.get_submodule(block).named_modules(prefix=block):
        base = layer.get_base_layer() if isinstance(layer, LoraLayer) else layer
        if ".lora_" in name or not isinstance(base, layers.LINEAR) or not _trains(layer):
            continue
        split = skeleton.splits.layers.get(name)
        size = layers.features(base)[0] // (grid.tensor if split and not split.by_output else 1)
        if spec.lora and base is not layer:
            total += spec.lora.rank * width
            if spec.lora.dora:  # The outputs that the magnitudes scale.
                total += width * layers.features(base)[1] // (grid.tensor if split and split.by_output else 1)
            if spec.lora.dropout:  # Its own copy, and a mask.
                total += size * (width + 1)
                continue
        if not name.endswith("o_proj"):  # Attention keeps that anyway.
            shared.add((name.rpartition(".")[0], size))
    return total + width * sum(size for _, size in shared)


def _logits(skeleton: Skeleton, spec: JobSpec, tokens: int, width: int) -> int:
    items = tokens * setting(skeleton, "vocab_size")
    if not lm_head.plain_head(skeleton.module):
        return 12 * items  # In fp32: the log-probabilities, their gradient and that of the logits.
    # The logits and the log-probabilities. CUDA first copies bf16 to fp32, and a cap adds its slope.
    each = width + 4 + 4 * (width < 4) + 4 * bool(lm_head.cap_of(skeleton.module))
    if spec.preference or spec.training.loss:  # Autograd's own backward pass, as for a whole head.
        each = max(each, 12)
    return each * min(items, lm_head.CHUNK_LOGITS["cuda"])
