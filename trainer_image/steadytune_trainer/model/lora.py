"""Adds a LoRA adapter. PEFT ignores a misspelt target when another matches, so each is checked here."""

from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from steadytune import spec
from steadytune.errors import BadInput, did_you_mean

_ADAPTABLE = (nn.Linear, nn.Embedding, Conv1D)


def add_adapter(model: PreTrainedModel, lora: spec.Lora) -> LoraConfig:
    """Changes `model` in place and freezes all else. Its first weights come from torch's generator."""
    every_linear = lora.targets == [spec.ALL_LINEAR]
    if not every_linear:
        _check_targets(model, lora.targets)
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=int(alpha) if (alpha := lora.alpha_or_default).is_integer() else alpha,  # type: ignore[arg-type]
        lora_dropout=lora.dropout,
        target_modules=spec.ALL_LINEAR if every_linear else lora.targets,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
    )
    result: LoraConfig = get_peft_model(model, config).peft_config["default"]  # type: ignore[assignment]
    return result


def _check_targets(model: nn.Module, targets: list[str]) -> None:
    modules = dict(model.named_modules())
    choices = {name.rpartition(".")[2] for name, module in modules.items() if isinstance(module, _ADAPTABLE)}
    problems = []
    for target in targets:
        matches = [module for name, module in modules.items() if f".{name}".endswith(f".{target}")]
        if not matches:
            problems.append(f"{target} matches no layer of the model. {did_you_mean(target, choices)}")
        elif not all(isinstance(module, _ADAPTABLE) for module in matches):
            problems.append(f"{target} is not a linear or embedding layer. {did_you_mean('', choices)}")
    if problems:
        raise BadInput(f"spec.lora.targets: {' '.join(problems)}")
