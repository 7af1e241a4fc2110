"""How a run knows its input files, and the tokens made from them, by their content."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Self

from pydantic import AwareDatetime

from steadytune.records import Record, digest
from steadytune.status.data import DataSummary
from steadytune.store import files

_TEXTS = (".jsonl", ".json", ".ndjson", ".csv", ".tsv", ".txt")
_FIRST_ENDINGS = (*_TEXTS, *(f"{each}.gz" for each in _TEXTS), ".parquet", ".arrow")


class FileId(Record):
    xxh3: str
    stamp: str
    """Of the file's size, inode and change times. While it stays the same, the file is not read again."""

    @classmethod
    def of(cls, path: Path, known: Self | None, on_block: Callable[[], None]) -> Self:
        return cls.of_all([path], known, on_block)

    @classmethod
    def of_all(cls, paths: Sequence[Path], known: Self | None, on_block: Callable[[], None]) -> Self:
        """One identity for the contents of several files, in their order and whatever their names."""
        stats = (path.stat() for path in paths)
        stamp = _joined([digest([s.st_size, s.st_ino, s.st_mtime_ns, s.st_ctime_ns]) for s in stats])
        if known and known.stamp == stamp:
            return known
        return cls(xxh3=_joined([files.hash_file(path, on_block) for path in paths]), stamp=stamp)

    def matches(self, path: Path) -> bool:
        """Whether a file with this content is there."""
        return path.is_file() and self.of(path, self, lambda: None).xxh3 == self.xxh3


def _joined(hashes: list[str]) -> str:
    return hashes[0] if len(hashes) == 1 else digest(hashes)


class MixedSource(Record):
    """One of `spec.data.sources`. Its examples follow those of the one before it."""

    source: FileId
    commit: str | None = None
    summary: DataSummary


class TokenizedData(Record):
    source: FileId
    commit: str | None = None
    """What a hub data set's revision was at the first start."""
    path: str
    """The Arrow file, from the run folder."""
    file: FileId
    fingerprint: str
    """Of the tokens and their masks."""
    rendered_at: AwareDatetime | None = None
    """The time that the chat template was told. With it, damaged tokens can be made again on another day."""
    chat_template: str | None = None
    """The built-in template, if the model has none and it was used. Inference needs the same one."""
    endings: tuple[str, ...] = _FIRST_ENDINGS
    """Of the files that counted as data. A folder's other files stay out, even if they can be read now."""
    cuts_by_default: bool = True
    """Whether its conversations were cut where plain text is split, if the job set no `maxLength`."""
    summary: DataSummary | None = None
    mixed: list[MixedSource] | None = None

    @property
    def parts(self) -> Sequence["MixedSource | TokenizedData"]:
        """One for each source."""
        return self.mixed or [self]

    @property
    def sizes(self) -> list[int]:
        """The examples from each source of a mix."""
        return [each.summary.examples for each in self.mixed or []]
