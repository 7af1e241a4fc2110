"""The keys under which an adapter's file has its weights.

On loading, PEFT renames them by transformers' rules for the base model's files. Some rules also match the
names that they produce. PEFT then finds no such layer, and leaves the adapter there at zero.
"""

from collections.abc import Callable, Iterator

import torch
from peft import LoraConfig
from peft.utils.transformers_weight_conversion import convert_peft_adapter_state_dict_for_transformers
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming

from steadytune.errors import BadInput
from steadytune_trainer.model import layers
from steadytune_trainer.model.base import wrapper
from steadytune_trainer.model.lora import peft_name
from steadytune_trainer.model.skeleton import Skeleton


class AdapterKeys:
    def __init__(self, skeleton: Skeleton) -> None:
        whole = wrapper.whole(skeleton.module, skeleton.folder, skeleton.trust_code)
        self.prefixes = wrapper.prefixes_in(whole, skeleton.module)
        ours = {name: each.shape for name, each in skeleton.trainable.items() if ".lora_" in name}
        theirs = {wrapper.renamed(name, self.prefixes): shape for name, shape in ours.items()}
        found = _find_keys(skeleton.module, ours) | (_find_keys(whole, theirs) if whole else {})
        self.changed = {peft_name(name): key for name, key in found.items() if key != peft_name(name)}
        """The keys that are not PEFT's names for their weights, by those names."""
        self.lost = sorted((ours.keys() | theirs.keys()) - found.keys())
        """The weights that PEFT finds under no key."""

    def of(self, name: str) -> list[str]:
        """Returns a weight's keys: one for the text model, and one for a multimodal model around it."""
        names = dict.fromkeys(map(peft_name, (name, wrapper.renamed(name, self.prefixes))))
        return [self.changed.get(each, each) for each in names]

    def problem(self) -> str | None:
        """Says which layers PEFT would load without their adapter."""
        if not self.lost:
            return None
        layer = layers.plain_name(self.lost[0].partition(".lora_")[0])
        return f"PEFT would load this model's adapter without some of its layers, such as {layer}."


def check(skeleton: Skeleton) -> None:
    """Refuses a new run whose exported adapter PEFT would load only in part."""
    if skeleton.adapter and (problem := AdapterKeys(skeleton).problem()):
        raise BadInput(
            f"spec.lora.targets: {problem} Name only other layers, or remove spec.lora to train all weights."
        )


def _find_keys(model: PreTrainedModel, shapes: dict[str, torch.Size]) -> dict[str, str]:
    """Returns a key that PEFT loads into each of these weights, where there is one."""
    found: dict[str, str] = {}
    for rename in _renamings(model):
        keys = {name: peft_name(rename(name)) for name in shapes if name not in found}
        if not keys:
            break
        saved = {key: torch.empty(shapes[name], device="meta") for name, key in keys.items()}
        try:
            loaded = convert_peft_adapter_state_dict_for_transformers(model, LoraConfig(), dict(saved))
        except (ValueError, RuntimeError, LookupError):  # It took them for parts of a weight to join.
            continue
        found |= {name: key for name, key in keys.items() if loaded.get(peft_name(name)) is saved[key]}
    return found


def _renamings(model: PreTrainedModel) -> Iterator[Callable[[str], str]]:
    """Yields the one that changes nothing, and then each of the model's rules backwards."""
    yield lambda name: name
    for rule in get_model_conversion_mapping(model, add_legacy=False):
        if isinstance(rule, WeightRenaming):
            yield _backwards(rule)


def _backwards(rule: WeightRenaming) -> Callable[[str], str]:
    reverse = rule.reverse_transform()
    return lambda name: reverse.rename_source_key(name)[0]
