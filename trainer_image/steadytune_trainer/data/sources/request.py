"""What the spec asks of a source, and the files that answer it."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self
from urllib.parse import unquote

from steadytune import spec
from steadytune.errors import BadInput
from steadytune_trainer.data.sources.splits import Slice, choose_slices
from steadytune_trainer.hub import buckets

TEXT_SUFFIXES = (".jsonl", ".json", ".ndjson", ".csv", ".tsv", ".txt")
BINARY_SUFFIXES = (".parquet", ".arrow", ".xlsx")
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
ENDINGS = (*(suffix + more for suffix in TEXT_SUFFIXES for more in ("", *COMPRESSIONS)), *BINARY_SUFFIXES)
FORMATS = f"{', '.join(TEXT_SUFFIXES)} (each also as .gz, .bz2 or .zst), .parquet, .arrow or .xlsx"

_HUB = re.compile(r"hf://(?:datasets/)?(\w[\w.-]*/\w[\w.-]*)(?:@([^/]+))?(?:/(.*))?")


class HubName(NamedTuple):
    repository: str
    revision: str
    path: str
    """Of a file, a folder or a glob in the repository; or empty."""


@dataclass(frozen=True)
class Request:
    """What the spec says about one source."""

    for_eval: bool
    name: str
    subset: str | None
    split: str | None
    pairs: bool = False
    """Whether its rows are for preference training."""
    columns: spec.Columns | None = None
    """Its own, in a mix."""
    place: int | None = None
    """In `spec.data.sources`."""
    encoding: str | None = None
    """Its own, in a mix."""
    endings: tuple[str, ...] = ENDINGS
    """Of the files in a folder that count as data. A run keeps those that it began with."""

    @classmethod
    def train(cls, data: spec.Data, pairs: bool = False) -> list[Self]:
        if data.train:
            return [cls(False, data.train, data.subset, data.split, pairs)]
        sources = enumerate(data.sources or [])
        return [
            cls(False, s.path, s.subset, s.split, pairs, s.columns, place, s.encoding) for place, s in sources
        ]

    @classmethod
    def eval(cls, data: spec.Data, pairs: bool = False) -> list[Self]:
        inherited = data.subset if data.eval == data.train else None
        subset = data.eval_subset or inherited
        return [cls(True, data.eval, subset, data.eval_split, pairs)] if data.eval else []

    @property
    def field(self) -> str:
        return "spec.data.eval" if self.for_eval else self.option("train" if self.place is None else "path")

    def option(self, name: str) -> str:
        """The field that holds this source's `split`, `subset`, `columns` or `encoding`."""
        if self.place is not None:
            return f"spec.data.sources.{self.place}.{name}"
        if name in ("columns", "encoding"):
            return f"spec.data.{name}"
        return f"spec.data.eval{name.title()}" if self.for_eval else f"spec.data.{name}"

    @property
    def in_s3(self) -> bool:
        return self.name.startswith(buckets.SCHEME)

    @property
    def hub(self) -> HubName | None:
        if "://" not in self.name or self.in_s3:
            return None
        if not (match := _HUB.fullmatch(self.name)):
            raise BadInput(
                f"{self.field}: {self.name} is neither a path nor a hub data set. Download it to the volume, "
                "or write s3://bucket/path or hf://owner/name, which may go on with @revision and /path."
            )
        return HubName(match[1], unquote(match[2] or "main"), match[3] or "")

    def slices(self, splits: Iterable[str]) -> list[Slice]:
        return choose_slices(self.split, list(splits), self.option("split"), for_eval=self.for_eval)


@dataclass(frozen=True)
class FoundSource:
    """The files of a request, all on this machine."""

    request: Request
    label: str
    """The source as messages name it."""
    parts: list[tuple[Slice, list[Path]]]
    unused_files: Sequence[str] = ()
    commit: str | None = None
    other_split_files: Sequence[str] = ()
    """Of the unused ones, those that only their names have kept out."""
    question: str | None = None
    """What the user must settle before its rows are read, as a file of it might be left out by mistake."""

    @property
    def files(self) -> list[Path]:
        return [path for _, paths in self.parts for path in paths]


def suffix_of(path: Path) -> str | None:
    """The suffix that tells a file's format, if it is one that can be read."""
    name = Path(path.name.lower())
    if not name.name.endswith(ENDINGS):
        return None
    return Path(name.stem).suffix if name.suffix in COMPRESSIONS else name.suffix


def unreadable(field: str, path: object, error: OSError) -> BadInput:
    return BadInput(f"{field}: cannot read {path} ({error.strerror}). Check the path and its permissions.")
