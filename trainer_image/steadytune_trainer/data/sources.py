"""Finds a data file and reads its rows. It imports nothing heavy, so paths can be checked at once."""

import difflib
import json
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

from steadytune import spec
from steadytune.errors import BadInput

SUFFIXES = (".jsonl", ".json", ".ndjson")
_ONE_FILE = "Name one .jsonl or .json file."


def check_paths(root: Path, data: spec.Data) -> None:
    """The checks that take no time."""
    locate(root, data.train, "spec.data.train")
    if data.eval:
        locate(root, data.eval, "spec.data.eval")


def locate(root: Path, name: str, field: str) -> Path:
    """The readable data file that the spec's `field` names, with relative names starting at `root`."""
    if "://" in name:
        raise BadInput(
            f"{field}: {name} is not a file; hub data sets and URLs are not supported. {_ONE_FILE}"
        )
    path = root / name
    try:
        if path.is_dir():
            raise BadInput(f"{field}: {path} is a folder, and folders are not supported. {_ONE_FILE}")
        if not path.exists():
            if any(character in name for character in "*?["):
                raise BadInput(
                    f"{field}: {name} is not a file; globs and splits are not supported. {_ONE_FILE}"
                )
            raise BadInput(f"{field}: {path} does not exist. {_hint(root, path)}")
        if path.suffix.lower() not in SUFFIXES or not path.is_file():
            raise BadInput(
                f"{field}: the format of {path} is not supported. "
                "Convert it to a .jsonl file, with one JSON object on each line."
            )
        path.open("rb").close()
    except OSError as error:
        raise _unreadable(path, field, error) from None
    return path


def read_rows(path: Path, field: str) -> Iterator[tuple[str, object]]:
    """Each row with its place, such as `line 3`. The content, not the name, tells an array from JSONL."""
    try:
        # Bad bytes are kept until their line is known.
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            lines = _checked_lines(file, f"{field}: {path}")
            for index, (number, line) in enumerate(pair for pair in lines if pair[1].strip()):
                if index == 0 and line.lstrip().startswith("["):
                    text = "".join(chain([line], (rest for _, rest in lines)))
                    rows = _parse(text, number, f"{field}: {path}")
                    assert isinstance(rows, list)
                    yield from ((f"row {n}", row) for n, row in enumerate(rows, 1))
                else:
                    yield f"line {number}", _parse(line.rstrip(), number, f"{field}: {path}")
    except OSError as error:
        raise _unreadable(path, field, error) from None


def _checked_lines(file: Iterable[str], source: str) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(file, 1):
        try:
            line.encode()
        except UnicodeEncodeError:
            raise BadInput(
                f"{source}, line {number}: this is not UTF-8 text. Save the file as UTF-8."
            ) from None
        yield number, line


def _parse(text: str, first_line: int, source: str) -> object:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise BadInput(
            f"{source}, line {first_line + error.lineno - 1}: not valid JSON at column {error.colno} "
            f"({error.msg.removesuffix(' at')}). Write one whole object per line, or one array of them."
        ) from None


def _hint(root: Path, path: Path) -> str:
    near = difflib.get_close_matches(path.name, [other.name for other in path.parent.glob("*")], n=1)
    if near and near[0] != path.name:
        return f"Did you mean {near[0]}?"
    return f"Correct the path; a relative one starts at {root.absolute()}."


def _unreadable(path: Path, field: str, error: OSError) -> BadInput:
    return BadInput(f"{field}: cannot read {path} ({error.strerror}). Check the path and its permissions.")
