"""Chooses the files of a data set on the Hugging Face hub.

`datasets` says which files a subset and a split consist of. They are then read like any local file,
since its own loaders would retype cells.
"""

import fnmatch
from pathlib import Path

from steadytune.errors import BadInput, did_you_mean
from steadytune.text import printable
from steadytune_trainer.data.sources.request import FORMATS, FoundSource, HubName, Request, suffix_of
from steadytune_trainer.data.sources.splits import TRAIN
from steadytune_trainer.hub import Tell
from steadytune_trainer.hub.data_sets import HubDataSet


def download(request: Request, name: HubName, pinned: str | None, on_progress: Tell) -> FoundSource:
    data_set = HubDataSet(name.repository, name.revision, pinned, request.field, on_progress)
    if name.path:
        splits = {TRAIN: _named_files(request, name, data_set.files)}
    else:
        splits = data_set.splits(request.subset, request.option("subset"))
    slices = request.slices(splits)
    if request.for_eval and not (name.path or request.split) and slices[0].split == TRAIN:
        raise BadInput(
            f"{request.field}: {name.repository} has no validation or test split. Choose among "
            f"{', '.join(splits)} in spec.data.evalSplit, or set spec.data.evalFraction in place of eval."
        )
    files = [file for each in slices for file in splits[each.split]]
    for file in files:
        if not suffix_of(Path(file)):
            raise BadInput(
                f"{request.field}: {name.repository} has its rows in {printable(file, 100)}, "
                f"a format that is not supported. Name a data set with {FORMATS} files."
            )
    folder = data_set.fill(files)
    parts = [(each, [folder / file for file in splits[each.split]]) for each in slices]
    return FoundSource(request, request.name, parts, commit=data_set.commit)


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
