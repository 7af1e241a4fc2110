"""Of some multimodal models, such as Qwen 3.5, transformers loads only the text model as a causal language
model. Servers load the whole, in which the layers have other names.
"""

from pathlib import Path

import torch
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoModelForImageTextToText, PreTrainedModel

from steadytune_trainer.model import layers
from steadytune_trainer.model.base.tokenizer import load_config


def whole(model: PreTrainedModel, folder: Path, trust_code: bool) -> PreTrainedModel | None:
    """Returns the multimodal model of which `model` is the text model, without weights, if there is one."""
    config = load_config(folder, trust_code)
    if type(config) is type(model.config) or type(config) not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return None
    with torch.device("meta"):
        built: PreTrainedModel = AutoModelForImageTextToText.from_config(config)
    return built


def prefixes_in(whole: PreTrainedModel | None, model: PreTrainedModel) -> dict[str, str]:
    """Returns where the decoder and the head lie in the whole, by where they lie in `model`, if elsewhere."""
    if whole is None:
        return {}
    pairs = zip(_decoder_and_head(model), _decoder_and_head(whole), strict=True)
    return {f"{ours}.": f"{theirs}." for ours, theirs in pairs if ours != theirs}


def renamed(name: str, prefixes: dict[str, str]) -> str:
    found = next((each for each in prefixes if f"{name}.".startswith(each)), None)
    return f"{name}.".replace(found, prefixes[found], 1)[:-1] if found else name


def _decoder_and_head(model: PreTrainedModel) -> tuple[str, str]:
    """Their paths in the model."""
    paths = {layer: path for path, layer in model.named_modules()}
    return paths[model.get_input_embeddings()].rpartition(".")[0], paths[layers.head(model)]
