"""Goes through a job's data as the trainer would, but keeps only the lengths."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from steadytune import spec
from steadytune.data_summary import DataSummary
from steadytune_trainer.data.sources.files import find
from steadytune_trainer.data.sources.request import Request, Source
from steadytune_trainer.data.tokens.arrow_file import Block
from steadytune_trainer.data.tokens.examples import ExampleMaker
from steadytune_trainer.data.tokens.preparation import prepare, with_holdout

_BARS = 8
_BAR_WIDTH = 30


@dataclass(frozen=True)
class Survey:
    summary: DataSummary
    lengths: NDArray[np.int64]


def survey(
    root: Path,
    data: spec.Data,
    tokenizer: PreTrainedTokenizerBase,
    max_length: int,
    seed: int,
    on_progress: Callable[[str], None],
    on_download: Callable[[str], None] = lambda _: None,
) -> tuple[Survey, Survey | None]:
    """Of the training data and of the evaluation data. Nothing is written, except to the hub's cache."""
    maker = ExampleMaker(tokenizer, data, max_length, datetime.now().astimezone())
    train = find(root, data, Request.train(data), on_download=on_download)
    request = Request.eval(data)
    held_out = find(root, data, request, on_download=on_download) if request else None
    surveys = _surveys(train, with_holdout(maker, train, seed, on_progress), on_progress)
    surveys += _surveys(held_out, maker, on_progress) if held_out else []
    return surveys[0], surveys[1] if surveys[1:] else None


class _Lengths(list[NDArray[np.int64]]):
    def __call__(self, block: Block) -> None:
        self.append(block.lengths)


def _surveys(source: Source, maker: ExampleMaker, on_progress: Callable[[str], None]) -> list[Survey]:
    sinks = [_Lengths() for _ in range(2 if maker.holdout else 1)]
    return [
        Survey(summary, np.concatenate(sink))
        for summary, sink in zip(prepare(source, maker, sinks, on_progress), sinks, strict=True)
    ]


def describe_lengths(survey: Survey) -> str:
    """The percentiles on one line, and under it a histogram of up to eight bars."""
    known = survey.summary.lengths
    step = (known.max - known.min) // _BARS + 1
    counts = np.bincount((survey.lengths - known.min) // step).tolist()
    starts = range(known.min, known.max + 1, step)
    labels = [f"{start:,}-{min(start + step - 1, known.max):,}" for start in starts]
    label_width, count_width = max(map(len, labels)), len(f"{max(counts):,}")
    lines = [
        f"Tokens per example: min {known.min:,}, median {known.median:,}, "
        f"90% up to {known.p90:,}, 99% up to {known.p99:,}, max {known.max:,}"
    ]
    for label, count in zip(labels, counts, strict=True):
        bar = "#" * -(-count * _BAR_WIDTH // max(counts))
        lines.append(f"  {label:>{label_width}}  {count:>{count_width},}  {bar}".rstrip())
    return "\n".join(lines)
