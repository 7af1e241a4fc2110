"""`spec.startFrom.adapter`: checks that this job can take up an adapter that PEFT saved, and loads it."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError, safe_open

from steadytune.errors import BadInput
from steadytune.spec import ALL_LINEAR, JobSpec, Lora
from steadytune.store import files
from steadytune.text import printable
from steadytune_trainer.checkpoint.starting.adapter_files import (
    FIELD,
    MERGE,
    WEIGHTS,
    AdapterFiles,
    damaged,
    unsupported,
)
from steadytune_trainer.hub import Tell
from steadytune_trainer.model import layers
from steadytune_trainer.model.adapter_keys import AdapterKeys
from steadytune_trainer.model.base import new_tokens, wrapper
from steadytune_trainer.model.base.weights import tied_names
from steadytune_trainer.model.kernels import token_rows
from steadytune_trainer.model.lora import PEFT_PREFIX, peft_name
from steadytune_trainer.model.skeleton import Skeleton
from steadytune_trainer.runtime.slices import copy_own_slice

_PATTERNS = ("rank_pattern", "alpha_pattern")
# PEFT saves these too, of a layer that has grown and is trained in full.
_COPIES = (".original_module.", ".modules_to_save.")
_LONGEST_LINE = 4000
Shapes = dict[str, list[int]]


@dataclass(frozen=True)
class PeftAdapter:
    path: Path
    """Of its weights."""
    xxh3: str
    keys: dict[str, str]
    """Those in the file, by the names that the text model's adapter has for them."""
    token_indices: dict[str, list[int]]

    @classmethod
    def find(
        cls, spec: JobSpec, root: Path, skeleton: Skeleton, tell: Tell, tick: Callable[[], None]
    ) -> Self:
        assert spec.start_from
        adapter = AdapterFiles.find(str(spec.start_from.adapter), root, tell)
        path = adapter.folder / WEIGHTS
        try:
            with safe_open(path, "pt") as file:
                keys = _keys(file, skeleton)
                has = {name: file.get_slice(key).get_shape() for name, key in keys.items()}
                _check_fit(spec, adapter.config, has, skeleton)
                _check_ties(file, keys, skeleton)
        except (ValueError, KeyError, TypeError, AttributeError, SafetensorError) as error:
            raise damaged(adapter.folder, error) from None
        return cls(path, files.hash_file(path, tick), keys, adapter.token_indices)

    @torch.no_grad()
    def load(self, weights: Mapping[str, torch.Tensor], skeleton: Skeleton, tick: Callable[[], None]) -> None:
        with safe_open(self.path, "pt") as file:

            def saved(name: str) -> torch.Tensor | None:
                key = self.keys.get(peft_name(name))
                return file.get_tensor(key) if key else None

            for name, weight in weights.items():
                if name.endswith(token_rows.SUFFIX):
                    whole = self._token_rows(name, saved, skeleton)
                elif (whole := file.get_tensor(self.keys[peft_name(name)])).shape != weight.shape:
                    whole = _laid_over(skeleton.files.read(name), whole)
                copy_own_slice(weight, whole)
                tick()

    def _token_rows(
        self, name: str, saved: Callable[[str], torch.Tensor | None], skeleton: Skeleton
    ) -> torch.Tensor:
        """PEFT saves trained rows alone, and the whole of a frozen layer that has grown."""
        layer, rows = name.removesuffix(token_rows.SUFFIX), skeleton.vocabulary.token_rows
        base = skeleton.files.read(f"{layer}.weight")
        whole = base.float()
        if (frozen := saved(f"{layer}.weight")) is not None:
            whole = _laid_over(base, frozen)
            changed = ~torch.isclose(whole, base.float(), rtol=2**-7, atol=1e-6).all(1)
            changed[rows] = False
            if changed.any():
                raise BadInput(
                    f"{FIELD}: it has other values in {layer} than the base model. Add that layer to "
                    "spec.lora.extraModules."
                )
        if (trained := saved(name)) is not None:
            own = next(each for end, each in self.token_indices.items() if layer.endswith(end))
            whole = whole.index_copy(0, torch.tensor(own), trained.float())
        return whole[rows]


def _laid_over(base: torch.Tensor, saved: torch.Tensor) -> torch.Tensor:
    """For a layer with a row for each token, of which the two have different numbers to spare."""
    return torch.cat([saved[: len(base)].float(), base[len(saved) :].float()])


def _keys(file: Any, skeleton: Skeleton) -> dict[str, str]:
    """It may have been saved for a multimodal model as a whole, or for both that and its text model."""
    exported = AdapterKeys(skeleton)
    names = {key: name for name, key in exported.changed.items()}
    back = {peft_name(theirs): peft_name(ours) for ours, theirs in exported.prefixes.items()}
    keys = (key for key in file.keys() if not any(each in key for each in _COPIES))  # noqa: SIM118
    wrapped = f".{token_rows.MODULE}.base_layer."
    return {wrapper.renamed(names.get(key, key), back).replace(wrapped, "."): key for key in keys}


def _check_fit(spec: JobSpec, config: dict[str, Any], has: Shapes, skeleton: Skeleton) -> None:
    assert spec.lora
    if (misfit := _misfit(spec.lora, config, has, skeleton)) is None:
        return
    problem = f"{FIELD}: that adapter is not the one that this job trains{misfit}."
    for written in _candidates(config, has):
        line = f"`lora: {json.dumps(written)}`"
        if len(line) <= _LONGEST_LINE and _would_fit(written, spec, config, has, skeleton):
            raise BadInput(f"{problem} Write {line}")
    if name := next((each for each in _PATTERNS if config.get(each)), None):
        raise unsupported(config, name)
    base = printable(str(config.get("base_model_name_or_path")), 200)
    raise BadInput(f"{problem} Name its base model, {base}, in spec.model.name. If that is it: {MERGE}")


def _would_fit(
    written: dict[str, Any], spec: JobSpec, config: dict[str, Any], has: Shapes, skeleton: Skeleton
) -> bool:
    with suppress(BadInput, ValueError):
        lora = Lora.model_validate(written)
        changed = spec.model_copy(update={"lora": lora})
        built = skeleton.with_spec(changed)
        return _misfit(lora, config, has, built) is None
    return False


def _misfit(lora: Lora, config: dict[str, Any], has: Shapes, skeleton: Skeleton) -> str | None:
    """How the adapter differs from the skeleton's, as the end of a sentence. None if it does not."""
    ours = {"rank": lora.rank, "alpha": lora.alpha_or_default}
    ours |= {name: True for name in ("rslora", "dora") if getattr(lora, name)}
    same_patterns = all((config.get(name) or {}) == getattr(skeleton.adapter, name) for name in _PATTERNS)
    if _settings(config) != ours or not same_patterns:
        return ""
    model = skeleton.module
    needs = {peft_name(name): list(each.shape) for name, each in skeleton.trainable.items()}
    # PEFT also saves buffers, a tied weight's other names, and the frozen embeddings under an adapter.
    whole = {
        peft_name(layers.stored_name(name)): list(each.shape) for name, each in model.state_dict().items()
    }
    frozen = {peft_name(name) for name, each in model.named_parameters() if not each.requires_grad}
    per_token = [peft_name(name) for name in new_tokens.layers_of(model)]
    with_rows = [peft_name(name) for name in skeleton.with_token_rows]

    def fits(key: str) -> bool:
        if key.endswith(token_rows.SUFFIX):
            return key in whole and has[key][1:] == whole[key][1:]
        may_be_frozen = ".base_layer." in key or layers.inside(key, with_rows)
        if key not in whole or (key in frozen and not may_be_frozen):
            return False
        if key.rpartition(".")[0] in per_token:  # Models differ in how many rows they have to spare.
            return has[key][1:] == whole[key][1:]
        return has[key] == whole[key]

    absent = (key for key in needs if key not in has and not key.endswith(token_rows.SUFFIX))
    if key := min([*absent, *(each for each in has if not fits(each))], default=None):
        name = printable(key.removeprefix(PEFT_PREFIX), 200)
        return f": {name} is {has.get(key, 'absent')} there and {needs.get(key, 'not trained')} here"
    return None


def _check_ties(file: Any, keys: dict[str, str], skeleton: Skeleton) -> None:
    trained = set(map(peft_name, skeleton.trainable))
    for first, *others in ([peft_name(name) for name in names] for names in tied_names(skeleton.module)):
        if first in trained and first in keys:
            saved = (file.get_tensor(keys[each]) for each in others if each in keys)
            if not all(map(file.get_tensor(keys[first]).equal, saved)):
                raise BadInput(f"{FIELD}: it has trained apart two weights that this model ties. {MERGE}")


def _settings(config: dict[str, Any]) -> dict[str, Any]:
    settings = {"rank": config["r"], "alpha": config["lora_alpha"]}
    return settings | {name: True for name in ("rslora", "dora") if config.get(f"use_{name}")}


def _candidates(config: dict[str, Any], has: Shapes) -> Iterator[dict[str, Any]]:
    """Values of `spec.lora` that may give this adapter, the simplest first."""
    names = [key.removeprefix(PEFT_PREFIX) for key in has]
    adapted = sorted({layers.plain_name(name.partition(".lora_")[0]) for name in names if ".lora_" in name})
    stacked = set(config.get("target_parameters") or ())
    last = {name.rpartition(".")[2] for name in adapted}
    if stacked:
        last -= {"experts", *(each.partition(".")[0] for each in stacked)}
    of_adapter = (".lora_", ".base_layer.", token_rows.SUFFIX)
    saved = [name for name in names if not any(each in name for each in of_adapter)]
    in_full = sorted({name.rpartition(".")[0] for name in saved})
    for extras in (sorted(config.get("modules_to_save") or ()), in_full):
        for targets in ([ALL_LINEAR], sorted(last | stacked), adapted):
            yield _settings(config) | {"targets": targets} | ({"extraModules": extras} if extras else {})
