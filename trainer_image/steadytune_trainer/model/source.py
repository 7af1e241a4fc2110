"""Finds the base model's files, in a folder or on the Hugging Face hub."""

import re
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils import filter_repo_objects

from steadytune import spec
from steadytune.errors import BadInput

_SMALL_FILES = [
    *("config.json", "generation_config.json", "chat_template.jinja"),
    *("tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt", "*.model"),
]
_ALL_FILES = [*_SMALL_FILES, "*.safetensors", "model.safetensors.index.json"]
# Repositories often hold the weights a second time, in their maker's own layout.
_NOT = ["*/*", "consolidated*", "adapter*", ".*"]
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def locate(model: spec.Model, root: Path, weights: bool = True) -> Path | None:
    """The model's folder, or None if the name is for the hub to answer."""
    folder = root / model.name
    if folder.is_dir():
        if model.revision != "main":
            raise BadInput(
                f"spec.model.revision: {folder} is a folder, which has no revisions. Remove the field."
            )
        _check_files(folder, model.name, weights)
        return folder
    if not _HUB_ID.fullmatch(model.name) or folder.exists():
        raise BadInput(f"spec.model.name: {folder} is not a folder. Name a model's folder, or a hub id.")
    return None


def fetch(model: spec.Model, root: Path, commit: str | None, weights: bool = True) -> tuple[Path, str | None]:
    """The model's folder and, for a hub model, its commit. With a commit, a full cache needs no network."""
    if folder := locate(model, root, weights):
        return folder, None
    not_here = f"spec.model.name: there is no folder {root / model.name}"
    try:
        folder = Path(
            snapshot_download(
                model.name,
                revision=commit or model.revision,
                allow_patterns=_ALL_FILES if weights else _SMALL_FILES,
                ignore_patterns=_NOT,
            )
        )
    except GatedRepoError:
        raise BadInput(
            f"spec.model.name: {model.name} is gated. Accept its terms on the hub, and set HF_TOKEN "
            "(in a cluster, under env in spec.podTemplate)."
        ) from None
    except RevisionNotFoundError:
        raise BadInput(f"spec.model.revision: {model.name} has no revision {model.revision}.") from None
    except RepositoryNotFoundError:
        raise BadInput(
            f"{not_here}, and no such model on the hub. Check the name; a private model needs HF_TOKEN."
        ) from None
    except (LocalEntryNotFoundError, HfHubHTTPError) as error:
        if commit:  # It was there before, so this may pass.
            raise
        reason = " ".join(str(error.__cause__ or error).split())
        raise BadInput(
            f"{not_here}, and the hub did not supply it ({reason:.200}). "
            "Check the name, or copy the model into a folder and name that."
        ) from None
    _check_files(folder, model.name, weights)
    return folder, folder.name


def _check_files(folder: Path, name: str, weights: bool) -> None:
    names = [path.name for path in model_files(folder)]
    if "config.json" not in names:
        raise BadInput(
            f"spec.model.name: {name} has no config.json. Name a whole transformers model, "
            "not an adapter or the folder above one."
        )
    if weights and not any(each.endswith(".safetensors") for each in names):
        raise BadInput(
            f"spec.model.name: {name} has no .safetensors weights. "
            "Load the model with transformers and write it again with save_pretrained."
        )


def model_files(folder: Path) -> list[Path]:
    """The files that make the model what it is."""
    names = sorted(path.name for path in folder.iterdir() if path.is_file())
    return [
        folder / name for name in filter_repo_objects(names, allow_patterns=_ALL_FILES, ignore_patterns=_NOT)
    ]


def locate_template(model: spec.Model, root: Path) -> Path | None:
    if model.chat_template is None:
        return None
    if not (path := root / model.chat_template).is_file():
        raise BadInput(
            f"spec.model.chatTemplate: {path} is not a file. Name a file that holds a Jinja template."
        )
    return path
