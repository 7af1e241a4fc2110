"""Finds the base model's files, in a folder or on the Hugging Face hub."""

import re
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

from steadytune import spec
from steadytune.errors import BadInput

INDEX = "model.safetensors.index.json"
_SMALL_FILES = [
    *("config.json", "generation_config.json", "chat_template.jinja"),
    *("tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt", "*.model"),
]
_WEIGHTS = ["*.safetensors", INDEX]
_CODE = ["*.py", "*.tiktoken"]
_NAME_CODE = ("config.json", "tokenizer_config.json")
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


def fetch(
    model: spec.Model,
    root: Path,
    commit: str | None,
    weights: bool = True,
    on_progress: Callable[[str], None] = lambda _: None,
) -> tuple[Path, str | None]:
    """The model's folder and, for a hub model, its commit. With a commit, a full cache needs no network.

    `on_progress` gets a sentence, from any thread, whenever a download or a wait for one has advanced.
    """
    if folder := locate(model, root, weights):
        return folder, None
    from steadytune_trainer.model import hub  # Its client is slow to import.

    not_here = f"spec.model.name: there is no folder {root / model.name}"
    choose = partial(_choose, weights=weights, code=model.trust_remote_code)
    try:
        pinned = commit or hub.resolve(model, not_here)
    except hub.Unavailable as error:
        raise BadInput(
            f"{not_here}, and the hub did not supply it ({error}). "
            "Check the name, or copy the model into a folder and name that."
        ) from None
    folder = hub.fill(model, pinned, choose, on_progress, not_here)
    _check_files(folder, model.name, weights)
    return folder, pinned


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


def model_files(folder: Path, code: bool = False) -> list[Path]:
    """The files that make the model what it is. `code` is `trustRemoteCode`.

    Without it the code does not count, for another job may add it to the cache at any time.
    """
    names = [path.name for path in folder.iterdir() if path.is_file()]
    code = code and any(b'"auto_map"' in (folder / name).read_bytes() for name in _NAME_CODE if name in names)
    return [folder / name for name in _choose(names, weights=True, code=code)]


def _choose(names: Iterable[str], weights: bool, code: bool) -> list[str]:
    patterns = _SMALL_FILES + _WEIGHTS * weights + _CODE * code
    return sorted(name for name in names if _matches(name, patterns) and not _matches(name, _NOT))


def _matches(name: str, patterns: list[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def locate_template(model: spec.Model, root: Path) -> Path | None:
    if model.chat_template is None:
        return None
    if not (path := root / model.chat_template).is_file():
        raise BadInput(
            f"spec.model.chatTemplate: {path} is not a file. Name a file that holds a Jinja template."
        )
    return path
