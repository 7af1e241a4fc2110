"""Loads the base model and shards it, with no rank ever holding all of it.

Loaded in the type that they are stored in, the weights are only mapped from their files. Block by block
they are then cast, cut to this rank's slice, and let go.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from peft import LoraConfig
from safetensors import SafetensorError, safe_open
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from transformers import AutoModelForCausalLM, PreTrainedModel

from steadytune.errors import BadInput
from steadytune.spec import JobSpec
from steadytune_trainer.model.lora import add_adapter
from steadytune_trainer.model.source import model_files
from steadytune_trainer.model.tokenizer import load_config, unusable


@dataclass(frozen=True)
class ShardedModel:
    module: PreTrainedModel
    blocks: list[nn.Module]
    trainable: dict[str, nn.Parameter]
    """The sharded weights by their names in a checkpoint. A tied weight is here once."""
    adapter_config: LoraConfig | None

    def reshard(self) -> None:
        """A forward pass with no backward pass leaves the outermost weights gathered."""
        assert isinstance(self.module, FSDPModule)
        self.module.reshard()


def compute_dtype(spec: JobSpec, device_type: str) -> torch.dtype:
    fast_bf16 = device_type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    precision = spec.training.precision
    return torch.bfloat16 if precision == "bf16" or (precision == "auto" and fast_bf16) else torch.float32


def mapped_model(folder: Path) -> PreTrainedModel:
    if getattr(load_config(folder), "quantization_config", None):
        raise BadInput("spec.model.name: this model is quantized. Name its unquantized original.")
    try:
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            folder, dtype=_stored_dtype(folder), trust_remote_code=False, output_loading_info=True
        )
    except (ValueError, SafetensorError, FileNotFoundError) as error:
        raise unusable("weights as a causal language model", error) from None
    if missing := sorted(loaded[1]["missing_keys"]):
        raise BadInput(
            f"spec.model.name: its files lack {len(missing)} of the model's weights, such as {missing[0]}. "
            "Name a whole causal language model."
        )
    model: PreTrainedModel = loaded[0]
    return model


def _stored_dtype(folder: Path) -> torch.dtype:
    """From the files, as a configuration may claim another."""
    found = set()
    for path in model_files(folder):
        if path.suffix == ".safetensors":
            with safe_open(path, "pt") as file:
                slices = map(file.get_slice, file.keys())
                found |= {each.get_dtype() for each in slices if len(each.get_shape()) == 2}
    return torch.bfloat16 if found == {"BF16"} else torch.float16 if found == {"F16"} else torch.float32


def sharded_model(folder: Path, spec: JobSpec, mesh: DeviceMesh, tick: Callable[[], None]) -> ShardedModel:
    """Not collective, but every rank must call it with the same arguments."""
    model = mapped_model(folder)
    dtype = compute_dtype(spec, mesh.device_type)
    _recompute_buffers(model, folder)
    torch.manual_seed(spec.training.seed)
    adapter_config = add_adapter(model, spec.lora) if spec.lora else None
    if spec.training.activation_checkpointing:
        if not model.supports_gradient_checkpointing:
            raise BadInput(
                "spec.training.activationCheckpointing: this model does not support it. Remove it."
            )
        model.gradient_checkpointing_enable({"use_reentrant": False})

    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)
    blocks = list(_blocks(model))
    for unit in [*blocks, model]:
        for weight in unit.parameters():
            if type(weight) is nn.Parameter:  # Else a block has it, and has sharded it.
                weight.data = weight.data.to(torch.float32 if weight.requires_grad else dtype)
        fully_shard(unit, mesh=mesh, mp_policy=policy)
        tick()
    for block in blocks:
        _tick_on_passes(block, tick)
    trainable = {
        name.replace(".default", ""): weight
        for name, weight in model.named_parameters()
        if weight.requires_grad
    }
    return ShardedModel(model, blocks, trainable, adapter_config)


def _recompute_buffers(model: PreTrainedModel, folder: Path) -> None:
    """Derived buffers, such as Gemma's embedding scale, would otherwise be rounded to the stored type."""
    if model.dtype == torch.float32:
        return
    stored = model.state_dict().keys()
    with init_empty_weights(include_buffers=False):
        exact = AutoModelForCausalLM.from_config(load_config(folder), dtype=torch.float32)
    for name, buffer in exact.named_buffers():
        if name not in stored:
            model.get_buffer(name).data = buffer


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from child if isinstance(child, nn.ModuleList) else _blocks(child)


def _tick_on_passes(block: nn.Module, tick: Callable[[], None]) -> None:
    """So that a slow step is not taken for a hang."""

    def after_forward(_: nn.Module, __: object, output: object) -> None:
        tick()
        hidden = output[0] if isinstance(output, tuple | list) else output
        if isinstance(hidden, torch.Tensor) and hidden.requires_grad:
            hidden.register_hook(lambda _: tick())

    block.register_forward_hook(after_forward)
