"""Reads `spec.data.split`, such as `train[:25%]+test`, with the meaning that `datasets` gives it."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cache
from pathlib import PurePath

from steadytune.errors import BadInput, did_you_mean

TRAIN = "train"
_HELD_OUT = ("validation", "test")
_SPLIT_OF_WORD = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}


@dataclass(frozen=True)
class Slice:
    split: str
    start: str = ""
    stop: str = ""

    def bounds(self, count_rows: Callable[[], int]) -> tuple[int, int | None]:
        """The rows are counted only for a bound that needs it."""
        count = cache(count_rows)

        def position(bound: str) -> int:
            number = round(float(bound[:-1]) * count() / 100) if bound.endswith("%") else int(bound)
            return max(0, count() + number) if bound.startswith("-") else number

        return position(self.start or "0"), position(self.stop) if self.stop else None


def choose_slices(written: str | None, splits: Collection[str], field: str, *, for_eval: bool) -> list[Slice]:
    """The slices that `field` asks for, of a source that has these `splits`."""
    if written is None:
        written = next((name for name in _HELD_OUT if for_eval and name in splits), TRAIN)
    slices = [Slice(*re.split(r"[\[:\]]", part.strip())[:3]) for part in written.split("+")]
    for name in (each.split for each in slices):
        if name not in splits:
            raise BadInput(f"{field}: the source has no split {name}. {did_you_mean(name, splits)}")
    return slices


def split_of(path_in_folder: str) -> str:
    """A file is training data, unless a word in its path, such as `test`, says otherwise."""
    words = _words(path_in_folder)
    return next((_SPLIT_OF_WORD[word] for word in reversed(words) if word in _SPLIT_OF_WORD), TRAIN)


def is_plain_split(name: str, train: Collection[str]) -> bool:
    """Whether a file's path plainly puts it in another split than the `train` files, as dev.jsonl beside
    train.jsonl does, or qa_dev.jsonl beside qa_train.jsonl. dev-support.jsonl may be about developers.
    """
    if not all(_SPLIT_OF_WORD.keys() & set(_words(each)) for each in train):
        return False
    path = PurePath(name.lower())
    in_split_folder = any(folder in _SPLIT_OF_WORD for folder in path.parent.parts)
    return in_split_folder or any(_topic(name) <= _topic(each) for each in train)


def _words(path: str) -> list[str]:
    return re.findall("[a-z]+", path.lower())


def _topic(path: str) -> set[str]:
    """The words of a file's name, but for its split, its shard and its format."""
    stem = re.sub(r"-\d+-of-\d+.*|\.[a-z]+(\.(gz|bz2|zst))?$", "", PurePath(path.lower()).name)
    return set(_words(stem)) - _SPLIT_OF_WORD.keys()
