"""Reads a data file as the examples that the model will see."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pydantic import Field
from transformers import PreTrainedTokenizerBase

from steadytune import spec
from steadytune.errors import BadInput
from steadytune.records import Record
from steadytune_trainer.data.encoding import choose_encoder
from steadytune_trainer.data.messages import brief
from steadytune_trainer.data.shapes import choose_shape
from steadytune_trainer.data.sources import read_rows

_UNUSED_FIELDS_LISTED = 20


@dataclass(frozen=True)
class Example:
    tokens: list[int]
    trained: list[bool]
    """For each token, whether predicting it counts in the loss. Never the first: nothing predicts it."""


class DataSummary(Record):
    """What became of a file's rows."""

    shape: str = ""
    unused_fields: list[str] = Field(default_factory=list)
    rows: int = 0
    examples: int = 0
    tokens: int = 0
    trained_tokens: int = 0
    truncated: int = 0
    """Examples that were cut, and kept."""
    dropped: int = 0
    """Rows with no token to train, after any cut."""
    longest: int = 0
    """Tokens in the longest row, before any cut."""
    ends_turns: bool = True
    """Whether responses have an end token to learn. Some chat templates write none."""

    def describe(self) -> str:
        notes = []
        if self.truncated:
            notes.append(f"{_count(self.truncated, 'example')} cut to spec.data.maxLength")
        if self.dropped:
            notes.append(f"{_count(self.dropped, 'row')} dropped with nothing to train on")
        if self.unused_fields:
            notes.append(f"fields not used: {', '.join(self.unused_fields)}")
        if not self.ends_turns:
            notes.append(
                "the chat template ends responses with no token, so the model will not learn to stop"
            )
        return (
            f"{_count(self.examples, 'example')} ({self.shape}) with {self.tokens:,} tokens, "
            f"{self.trained_tokens:,} of them trained; the longest row has {self.longest:,}."
        ) + (f" Note: {'; '.join(notes)}." if notes else "")


def read_examples(
    path: Path,
    field: str,
    data: spec.Data,
    tokenizer: PreTrainedTokenizerBase,
    max_length: int,
    summary: DataSummary | None = None,
) -> Iterator[Example]:
    """The examples in file order, read as they are asked for. `summary` covers the rows read so far."""
    summary = DataSummary() if summary is None else summary
    shape = encoder = None
    any_kept = any_response = False
    for place, row in read_rows(path, field):
        try:
            if not isinstance(row, dict):
                raise BadInput(f'the row is {brief(row)}. Write an object, such as {{"messages": [...]}}.')
            if shape is None or encoder is None:
                shape = choose_shape(row, data.columns)
                responses_only = data.train_on == "responses"
                encoder = choose_encoder(tokenizer, is_chat=shape.is_chat, responses_only=responses_only)
                summary.shape, summary.ends_turns = shape.describe(), encoder.ends_turns
            tokens, trained = encoder.encode(shape.read(row))
        except BadInput as error:
            raise BadInput(f"{field}: {path}, {place}: {error}") from None

        example = Example(tokens[:max_length], [False, *trained[1:max_length]])
        _tally(summary, example, len(tokens), shape.unused(row))
        any_response |= any(trained[1:])
        if any(example.trained):
            any_kept = True
            yield example

    if shape is None:
        raise BadInput(f"{field}: {path} has no rows. Add some, or name another file.")
    if not any_response:
        raise BadInput(
            f"{field}: no row of {path} has a response to train on. "
            "Add assistant messages, or set spec.data.trainOn to all."
        )
    if not any_kept:
        raise BadInput(
            f"{field}: every response in {path} begins after the first {max_length:,} tokens, where rows are "
            f"cut. Raise spec.data.maxLength (the longest has {summary.longest:,}), or shorten the prompts."
        )


def _tally(summary: DataSummary, example: Example, full_length: int, unused: list[str]) -> None:
    summary.rows += 1
    summary.longest = max(summary.longest, full_length)
    summary.unused_fields = list(dict.fromkeys([*summary.unused_fields, *unused]))[:_UNUSED_FIELDS_LISTED]
    if not any(example.trained):
        summary.dropped += 1
        return
    summary.examples += 1
    summary.tokens += len(example.tokens)
    summary.trained_tokens += sum(example.trained)
    summary.truncated += full_length > len(example.tokens)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
