"""How a run knows its input files, and the tokens made from them, by their content."""

from collections.abc import Callable
from pathlib import Path
from typing import Self

from steadytune.records import Record, digest
from steadytune.store import files


class FileId(Record):
    xxh3: str
    stamp: str
    """Of the file's size, inode and change times. While it stays the same, the file is not read again."""

    @classmethod
    def of(cls, path: Path, known: Self | None, on_block: Callable[[], None]) -> Self:
        stat = path.stat()
        stamp = digest([stat.st_size, stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns])
        if known and known.stamp == stamp:
            return known
        return cls(xxh3=files.hash_file(path, on_block), stamp=stamp)


class TokenizedData(Record):
    source: FileId
    path: str
    """The Arrow file, from the run folder."""
    file: FileId
    fingerprint: str
    """Of the tokens and their masks."""
