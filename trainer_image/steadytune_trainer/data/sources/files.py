"""Finds the files that a job's data is in. It imports nothing heavy, so paths can be checked at once."""

import difflib
import glob
import re
from collections import defaultdict
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from steadytune import spec
from steadytune.errors import BadInput
from steadytune.text import printable
from steadytune_trainer.data.sources.request import FORMATS, FoundSource, Request, suffix_of, unreadable
from steadytune_trainer.data.sources.splits import TRAIN, is_plain_split, split_of
from steadytune_trainer.hub import Tell, buckets

_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e)\b.*|(dataset_infos?|dataset_dict|state)\.json|~\$.*", re.I)
_OTHER_DATA = re.compile(
    r".*\.(xls[mb]?|ods|numbers|feather|avro|orc|pkl|pickle|h5|hdf5|tfrecords?|sqlite|db|xml|jsonlines|jl|json5"
    r"|zip|tar|tgz|7z|rar|gz|bz2|zstd?|xz|lz4|br)",
    re.I,
)
"""Formats that hold rows, but that we cannot read."""


def check_paths(root: Path, data: spec.Data) -> None:
    """The checks that take no time."""
    for request in Request.train(data) + Request.eval(data):
        if request.in_s3:
            buckets.Place.of(request.field, request.name)
        elif not request.hub:
            find(root, data, request)


def find(
    root: Path,
    data: spec.Data,
    request: Request,
    commit: str | None = None,
    on_download: Tell = lambda _: None,
) -> FoundSource:
    """Relative names start at `root`. A hub data set is downloaded, at `commit` if that is given."""
    if hub_name := request.hub:
        from steadytune_trainer.data.sources import hub  # It imports `datasets`, which takes a second or two.

        return hub.download(request, hub_name, commit, on_download)
    if request.subset:
        raise BadInput(
            f"{request.option('subset')}: only hub data sets have subsets. "
            f"Remove the field, and name the subset's files in {request.field}."
        )
    if request.in_s3:
        copy, name, others = _copy_from_s3(request, on_download)
        found = _find_local(root, data, replace(request, name=name), copy)
        question = found.question or _ask_about_formats(request, others)
        return replace(found, request=request, label=request.name, question=question)
    try:
        return _find_local(root, data, request, root)
    except OSError as error:
        raise unreadable(request.field, error.filename or root / request.name, error) from None


def _copy_from_s3(request: Request, tell: Tell) -> tuple[Path, str, list[str]]:
    """A folder that stands for the bucket, with the files that the request may mean; its name there; and the
    files that are not copied.
    """
    from steadytune_trainer.hub import bucket_cache  # It imports the hub's library.

    place = buckets.Place.of(request.field, request.name)
    listing = bucket_cache.survey(place, re.split(r"[*?[]", place.key)[0], tell)
    as_written = [glob.escape(place.key), f"{glob.escape(place.prefix)}*"]
    as_glob = [place.key, place.key.replace("**/", "")]
    matched = [key for key in listing if any(fnmatchcase(key, each) for each in as_written + as_glob)]
    state = {key: listing[key] for key in matched if suffix_of(Path(key))}
    if not state:
        raise BadInput(f"{request.field}: {place} has no file that ends in {FORMATS}. Correct the path.")
    folder = bucket_cache.fill(place, state, list(state), tell)
    return folder, place.key or ".", sorted(set(matched) - set(state))


def _identity(path: Path, data: spec.Data) -> Path:
    if not (data.eval or "").startswith(buckets.SCHEME):
        return path.resolve()
    from steadytune_trainer.hub import bucket_cache

    return bucket_cache.identity(path)


def _find_local(root: Path, data: spec.Data, request: Request, top: Path) -> FoundSource:
    """The request's name starts at `top`."""
    path, field = top / request.name, request.field
    if path.is_dir():
        base, names = path, _matches(path, "**")
    elif path.exists():
        if not (suffix_of(path) and path.is_file()):
            raise BadInput(f"{field}: the format of {path} is not supported. Save it as {FORMATS}.")
        path.open("rb").close()
        return FoundSource(request, str(path), [(each, [path]) for each in request.slices([TRAIN])])
    else:
        base, names = top, _matches(top, request.name)
        if not names:
            raise _missing(top, request)

    splits: dict[str, list[Path]] = defaultdict(list)
    for name in names:
        if name.lower().endswith(request.endings) and not _ABOUT_THE_DATA.fullmatch(Path(name).name):
            splits[split_of(name) if base == path else TRAIN].append(base / name)
    if not splits:
        raise BadInput(f"{field}: {path} has no data file. Add files that end in {FORMATS}.")
    held_out = set() if request.for_eval else _evaluation_files(root, data, request, top != root)
    parts = [
        (each, [file for file in splits[each.split] if _identity(file, data) not in held_out])
        for each in request.slices(splits)
    ]
    used = {file for _, files in parts for file in files}
    if not used:
        raise BadInput(
            f"{field}: every file of {path} is also in spec.data.eval. "
            "Name other files there, or set spec.data.evalFraction in its place."
        )
    for file in used:
        file.open("rb").close()
    unused = [name for name in names if base / name not in used]
    others = {file for each in splits.values() for file in each if _identity(file, data) not in held_out}
    by_name = [name for name in unused if base / name in others and not (request.split or request.for_eval)]
    trained = [name for name in names if base / name in used]
    question = _ask_about_formats(request, unused) or _ask_about_splits(request, by_name, trained)
    return FoundSource(request, str(path), parts, unused, other_split_files=by_name, question=question)


def _ask_about_formats(request: Request, unused: list[str]) -> str | None:
    others = [name for name in unused if _OTHER_DATA.fullmatch(name) and not suffix_of(Path(name))]
    if not others:
        return None
    return (
        f"{request.field}: {printable(others[0], 200)} in {request.name} seems to hold data, in a format "
        f"that cannot be read. Save it as {FORMATS}; or move it away, or name the other files with a glob."
    )


def _ask_about_splits(request: Request, left_out: list[str], trained: list[str]) -> str | None:
    unclear = [name for name in left_out if not is_plain_split(name, trained)]
    if not unclear:
        return None
    every = "+".join([TRAIN, *sorted(set(map(split_of, left_out)))])
    section = request.option("split").removesuffix(".split")
    return (
        f"{request.field}: a word in the path of {printable(', '.join(unclear), 200)} suggests the "
        f"{split_of(unclear[0])} split, but {request.name} is not plainly laid out in splits. Write under "
        f"{section} `split: {every}` to train on all of its files, or `split: {TRAIN}` to leave those out."
    )


def _evaluation_files(root: Path, data: spec.Data, train: Request, in_s3: bool) -> set[Path]:
    """They are no training files, even if they lie among them; unless slices divide the one source."""
    written = data.train if train.place is None else (data.sources or [])[train.place].path
    near = (each for each in Request.eval(data) if not each.hub and each.in_s3 == in_s3)
    requests = (each for each in near if not (each.split and each.name == written))
    return {_identity(path, data) for request in requests for path in find(root, data, request).files}


def _matches(folder: Path, pattern: str) -> list[str]:
    """Without hidden files, and in an order that is the same on every file system."""
    names = glob.glob(pattern, root_dir=folder, recursive=True)  # noqa: PTH207 (Path.glob lists hidden files)
    return sorted(name for name in names if not (folder / name).is_dir())


def _missing(root: Path, request: Request) -> BadInput:
    path = root / request.name
    problem = "matches no file" if glob.escape(request.name) != request.name else "does not exist"
    near = difflib.get_close_matches(path.name, [other.name for other in path.parent.glob("*")], n=1)
    if re.search(r"\[[^]]*:[^]]*]$", request.name):
        hint = f"A slice goes in {request.option('split')}, as train[:25%]."
    elif near and near[0] != path.name:
        hint = f"Did you mean {near[0]}?"
    else:
        hint = f"Correct the path; a relative one starts at {root.absolute()}."
    return BadInput(f"{request.field}: {path} {problem}. {hint}")
