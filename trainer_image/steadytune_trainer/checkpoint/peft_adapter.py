"""`spec.startFrom.adapter`: finds an adapter that PEFT saved, and checks that this job can take it up."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError, safe_open

from steadytune.errors import BadInput
from steadytune.spec import JobSpec, Lora
from steadytune.store import files
from steadytune.text import printable
from steadytune_trainer.model.base import wrapper
from steadytune_trainer.model.base.source import HUB, HUB_ID
from steadytune_trainer.model.base.weights import tied_names
from steadytune_trainer.model.layers import stored_name
from steadytune_trainer.model.lora import PEFT_PREFIX, peft_name
from steadytune_trainer.model.skeleton import Skeleton
from steadytune_trainer.runtime.slices import copy_own_slice

FIELD = "spec.startFrom.adapter"
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_MERGE = "Merge it into its base model with PEFT, and name that model in spec.model.name."
# Each of these changes what the tensors mean.
_UNSUPPORTED = (
    *("rank_pattern", "alpha_pattern", "lora_bias", "layer_replication"),
    *("trainable_token_indices", "alora_invocation_tokens", "use_qalora"),
)
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


@dataclass(frozen=True)
class PeftAdapter:
    path: Path
    """Of its weights."""
    xxh3: str
    keys: dict[str, str]
    """Those in the file, by the names that the text model's adapter has for them."""

    @classmethod
    def find(
        cls,
        spec: JobSpec,
        root: Path,
        skeleton: Skeleton,
        tell: Callable[[str], None],
        tick: Callable[[], None],
    ) -> Self:
        assert spec.start_from
        assert spec.lora
        folder = _fetch(str(spec.start_from.adapter), root, tell)
        try:
            config = json.loads((folder / CONFIG).read_bytes())
            _check_kind(config)
            with safe_open(folder / WEIGHTS, "pt") as file:
                keys = _keys(file, skeleton)
                _check_fit(spec.lora, config, file, keys, skeleton)
        except (ValueError, KeyError, TypeError, AttributeError, SafetensorError) as error:
            problem = printable(repr(error), 200)
            raise BadInput(f"{FIELD}: {folder} is damaged ({problem}). Save the adapter again.") from None
        return cls(folder / WEIGHTS, files.hash_file(folder / WEIGHTS, tick), keys)

    @torch.no_grad()
    def load(self, weights: Mapping[str, torch.Tensor], tick: Callable[[], None]) -> None:
        with safe_open(self.path, "pt") as file:
            for name, weight in weights.items():
                copy_own_slice(weight, file.get_tensor(self.keys[peft_name(name)]))
                tick()


def _fetch(written: str, root: Path, tell: Callable[[str], None]) -> Path:
    folder, (name, _, revision) = root / written, written.removeprefix(HUB).partition("@")
    if not folder.exists() and HUB_ID.fullmatch(name):
        from steadytune_trainer.hub import adapters  # Its client is slow to import.

        not_here = f"{FIELD}: there is no folder {folder}"
        return adapters.fetch(name, revision or "main", [CONFIG, WEIGHTS], not_here, tell)
    if not (folder / CONFIG).is_file():
        raise BadInput(f"{FIELD}: {folder} is no folder with an {CONFIG}. Name the one that PEFT saved.")
    if not (folder / WEIGHTS).is_file():
        raise BadInput(f"{FIELD}: {folder} has no {WEIGHTS}. Load it with PEFT, and save it again.")
    return folder


def _check_kind(config: dict[str, Any]) -> None:
    found = [name for name in _UNSUPPORTED if config.get(name)]
    found += ["peft_type"] * (config["peft_type"] != "LORA") + ["bias"] * (
        config.get("bias", "none") != "none"
    )
    found += ["init_lora_weights"] * str(config.get("init_lora_weights")).startswith(_CHANGES_THE_BASE)
    if found:
        setting = printable(f"{found[0]}: {json.dumps(config[found[0]])}", 100)
        raise BadInput(f"{FIELD}: steadytune cannot train an adapter with {setting}. {_MERGE}")


def _keys(file: Any, skeleton: Skeleton) -> dict[str, str]:
    """It may have been saved for a multimodal model as a whole, or for both that and its text model."""
    prefixes = wrapper.prefixes(skeleton.module, skeleton.folder, skeleton.trust_code)
    back = {peft_name(theirs): peft_name(ours) for ours, theirs in prefixes.items()}
    return {wrapper.renamed(key, back): key for key in file.keys()}  # noqa: SIM118


def _check_fit(
    lora: Lora, config: dict[str, Any], file: Any, keys: dict[str, str], skeleton: Skeleton
) -> None:
    has = {name: file.get_slice(key).get_shape() for name, key in keys.items()}
    needs = {peft_name(name): list(each.shape) for name, each in skeleton.trainable.items()}
    # PEFT also saves buffers, a tied weight's other names, and the frozen embeddings under an adapter.
    whole = {
        peft_name(stored_name(name)): list(each.shape) for name, each in skeleton.module.state_dict().items()
    }
    frozen = {peft_name(name) for name, each in skeleton.module.named_parameters() if not each.requires_grad}
    odd = {key for key in has if has[key] != whole.get(key) or (key in frozen and ".base_layer." not in key)}
    theirs = {"rank": config["r"], "alpha": config["lora_alpha"]}
    theirs |= {name: True for name in ("rslora", "dora") if config.get(f"use_{name}")}
    ours = {"rank": lora.rank, "alpha": lora.alpha_or_default}
    ours |= {name: True for name in ("rslora", "dora") if getattr(lora, name)}
    if theirs != ours or (key := min(odd | (needs.keys() - has.keys()), default=None)):
        detail = "" if theirs != ours else _difference(str(key), has, needs)
        base = printable(str(config.get("base_model_name_or_path")), 200)
        raise BadInput(
            f"{FIELD}: that adapter is not the one that this job trains{detail}. Use its base model, "
            f"{base}, and write {_line(theirs, config, has)}"
        )
    for first, *others in ([peft_name(name) for name in names] for names in tied_names(skeleton.module)):
        if first in needs and not all(
            file.get_tensor(keys[first]).equal(file.get_tensor(keys[o])) for o in others if o in has
        ):
            raise BadInput(f"{FIELD}: it has trained apart two weights that this model ties. {_MERGE}")


def _difference(key: str, has: dict[str, list[int]], needs: dict[str, list[int]]) -> str:
    name = printable(key.removeprefix(PEFT_PREFIX), 200)
    return f": {name} is {has.get(key, 'absent')} there and {needs.get(key, 'not trained')} here"


def _line(settings: dict[str, Any], config: dict[str, Any], has: dict[str, list[int]]) -> str:
    targets = sorted({key.partition(".lora_")[0].rpartition(".")[2] for key in has if ".lora_" in key})
    extras = {"extraModules": sorted(config["modules_to_save"])} if config.get("modules_to_save") else {}
    return printable(f"`lora: {json.dumps(settings | {'targets': targets} | extras)}`", 1000)
