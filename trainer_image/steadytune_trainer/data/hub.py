"""Downloads a data set from the Hugging Face hub.

`datasets` says which files a subset and a split consist of. They are then read like any local file,
since its own loaders would retype cells.
"""

import fnmatch
from pathlib import Path

import datasets
from datasets.exceptions import DatasetNotFoundError
from huggingface_hub import HfApi, constants
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError

from steadytune.errors import BadInput, did_you_mean
from steadytune.text import printable
from steadytune_trainer.data.sources import FORMATS, HubName, Request, Source, suffix_of
from steadytune_trainer.data.splits import TRAIN

_TOKEN = "HF_TOKEN (in a cluster, spec.model.tokenSecret)"


def download(request: Request, name: HubName, pinned: str | None) -> Source:
    field, repository = request.field, name.repository
    try:
        return _download(request, name, pinned)
    except BadInput:
        raise
    except (GatedRepoError, DatasetNotFoundError):  # The second is what `datasets` makes of the first.
        raise BadInput(
            f"{field}: {repository} is gated. Accept its terms on the hub, and set {_TOKEN}."
        ) from None
    except RevisionNotFoundError:
        raise BadInput(
            f"{field}: {repository} has no revision {pinned or name.revision}. Name a branch, tag or commit."
        ) from None
    except RepositoryNotFoundError:
        raise BadInput(
            f"{field}: the hub has no data set {repository}. Check the name; a private one needs {_TOKEN}."
        ) from None
    except Exception as error:  # The two libraries and their HTTP client share no base class.
        if pinned or (isinstance(error, OSError) and error.errno):
            raise  # It was there before, or the volume is at fault, so this may pass.
        reason = printable(" ".join(str(error).split()), 300)
        raise BadInput(
            f"{field}: the hub did not supply {repository} ({reason}). "
            "Check the name and the network, or copy its files to the volume and name those."
        ) from None


def _download(request: Request, name: HubName, pinned: str | None) -> Source:
    api = HfApi()
    info = api.dataset_info(
        name.repository, revision=pinned or name.revision, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT
    )
    commit = str(info.sha)
    if name.path:
        splits = {TRAIN: _named_files(request, name, [file.rfilename for file in info.siblings or []])}
    else:
        splits = _declared_splits(request, name.repository, commit)
    slices = request.slices(splits)
    if request.for_eval and not (name.path or request.split) and slices[0].split == TRAIN:
        raise BadInput(
            f"{request.field}: {name.repository} has no validation or test split. Choose among "
            f"{', '.join(splits)} in spec.data.evalSplit, or set spec.data.evalFraction in place of eval."
        )

    def fetch(file: str) -> Path:
        if not suffix_of(Path(file)):
            raise BadInput(
                f"{request.field}: {name.repository} has its rows in {printable(file, 100)}, "
                f"a format that is not supported. Name a data set with {FORMATS} files."
            )
        return Path(str(api.hf_hub_download(name.repository, file, repo_type="dataset", revision=commit)))

    parts = [(each, [fetch(file) for file in splits[each.split]]) for each in slices]
    return Source(request, request.name, parts, commit=commit)


def _named_files(request: Request, name: HubName, files: list[str]) -> list[str]:
    if request.subset:
        raise BadInput(
            f"{request.option('subset')}: {request.name} already names files. Remove one of the two."
        )
    patterns = (name.path, f"{name.path.rstrip('/')}/*")
    matched = [file for file in files if any(fnmatch.fnmatchcase(file, pattern) for pattern in patterns)]
    if found := sorted(file for file in matched if suffix_of(Path(file))):
        return found
    hint = printable(did_you_mean(name.path, files), 300)
    raise BadInput(f"{request.field}: {name.repository} has no data file at {name.path}. {hint}")


def _declared_splits(request: Request, repository: str, commit: str) -> dict[str, list[str]]:
    datasets.disable_progress_bars()
    address = f"hf://datasets/{repository}"  # A bare name could also be a local folder.
    try:
        builder = datasets.load_dataset_builder(address, request.subset, revision=commit)
    except ValueError:
        subsets = datasets.get_dataset_config_names(address, revision=commit)
        if request.subset in subsets or (not request.subset and len(subsets) == 1):
            raise
        problem = f"has no subset {request.subset}" if request.subset else "has several subsets"
        hint = printable(did_you_mean(request.subset or "", subsets), 500)
        raise BadInput(f"{request.option('subset')}: {repository} {problem}. {hint}") from None
    return {
        str(split): [url.partition(f"@{commit}/")[2] for url in urls]
        for split, urls in builder.config.data_files.items()
    }
