"""Finds the base model's files, in a folder or on the Hugging Face hub."""

import re
from pathlib import Path

from steadytune import spec
from steadytune.errors import BadInput
from steadytune.store.record import BaseModelId
from steadytune_trainer.hub import Tell, buckets
from steadytune_trainer.hub.errors import BadModel
from steadytune_trainer.hub.selection import (
    CONFIG,
    EVERYTHING,
    NAME_CODE,
    PROCESSOR_NAMES,
    Selection,
    no_config,
)

HUB = "hf://"
HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def locate(model: spec.Model, root: Path, weights: bool = True) -> Path | None:
    """The model's folder, or None if the name is for the hub or for S3 to answer."""
    if model.name.startswith(buckets.SCHEME):
        buckets.Place.of("spec.model.name", model.name)
        if model.revision != "main":
            raise BadModel("a folder in S3 has no revisions. Remove the field.", "spec.model.revision")
        return None
    if "://" in model.name:
        scheme = model.name.partition("://")[0]
        raise BadModel(f"{scheme}:// is not read. Name a folder, a hub id or s3://bucket/path.")
    folder = root / model.name
    if folder.is_dir():
        if model.revision != "main":
            problem = f"{folder} is a folder, which has no revisions. Remove the field."
            raise BadModel(problem, "spec.model.revision")
        _check_files(folder, model.name, weights)
        return folder
    if not HUB_ID.fullmatch(model.name) or folder.exists():
        raise BadModel(f"{folder} is not a folder. Name a model's folder, or a hub id.")
    return None


def fetch(
    model: spec.Model,
    root: Path,
    commit: str | None,
    weights: bool = True,
    on_progress: Tell = lambda _: None,
) -> tuple[Path, str | None]:
    """The model's folder and, for a hub model, its commit. With a commit, a full cache needs no network.

    `on_progress` gets a sentence, from any thread, whenever a download or a wait has advanced.
    """
    return _fetch(model, root, commit, Selection(weights, model.trust_remote_code), on_progress)


def fetch_again(
    model: spec.Model, root: Path, known: BaseModelId, weights: bool, on_progress: Tell
) -> tuple[Path, str | None]:
    """Like `fetch`, with every file that a run began with, even if the hub no longer lists its files."""
    selection = Selection(weights, model.trust_remote_code, frozenset(known.files))
    if model.name.startswith(buckets.SCHEME) and known.folders:  # The copy that the leader has checked.
        copy = Path(known.folders[-1])
        if all((copy / name).is_file() for name in selection.among(())):
            return copy, None
    return _fetch(model, root, known.commit, selection, on_progress)


def _fetch(
    model: spec.Model, root: Path, commit: str | None, selection: Selection, tell: Tell
) -> tuple[Path, str | None]:
    if folder := locate(model, root, selection.weights):
        return folder, None
    if model.name.startswith(buckets.SCHEME):
        return _copy_from_s3(model, selection, tell), None
    from steadytune_trainer.hub.models import HubModel  # Its client is slow to import.

    on_hub = HubModel(model, selection, tell, f"there is no folder {root / model.name}")
    pinned = commit or on_hub.pin()
    folder = on_hub.fill(pinned)
    _check_files(folder, model.name, selection.weights)
    return folder, pinned


def _copy_from_s3(model: spec.Model, selection: Selection, tell: Tell) -> Path:
    from steadytune_trainer.hub import bucket_cache

    place = buckets.Place.of("spec.model.name", model.name)
    listing = bucket_cache.survey(place, place.prefix, tell)
    names = EVERYTHING.among(key.removeprefix(place.prefix) for key in listing)
    if CONFIG not in names:
        raise no_config(model.name)
    state = {place.prefix + name: listing[place.prefix + name] for name in names}
    wanted = [place.prefix + name for name in selection.among(names) if name in names]
    folder = bucket_cache.fill(place, state, wanted, tell) / place.key
    _check_files(folder, model.name, selection.weights)
    return folder


def _check_files(folder: Path, name: str, weights: bool) -> None:
    names = [path.name for path in model_files(folder)]
    if CONFIG not in names:
        raise no_config(name)
    if weights and not any(each.endswith(".safetensors") for each in names):
        raise BadModel(
            f"{name} has no .safetensors weights. "
            "Load the model with transformers and write it again with save_pretrained."
        )


def model_files(folder: Path, code: bool = False) -> list[Path]:
    """The files that make the model what it is. `code` is `trustRemoteCode`.

    Without it the code does not count, for another job may add it to the cache at any time.
    """
    names = [path.name for path in folder.iterdir() if path.is_file() and path.name not in PROCESSOR_NAMES]
    code = code and any(b'"auto_map"' in (folder / name).read_bytes() for name in NAME_CODE if name in names)
    return [folder / name for name in Selection(weights=True, code=code).among(names)]


def locate_template(model: spec.Model, root: Path) -> Path | None:
    if model.chat_template is None or model.chat_template.startswith(HUB):
        return None
    if not (path := root / model.chat_template).is_file():
        raise BadInput(
            f"spec.model.chatTemplate: {path} is not a file. Name a file that holds a Jinja template, "
            f"or a hub model that has one, as {HUB}owner/name."
        )
    return path
