"""Makes of each row the examples that the model will see, and keeps count of what became of the rows."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from itertools import accumulate

from transformers import PreTrainedTokenizerBase

from steadytune import spec
from steadytune.data_summary import LISTED_NAMES, DataSummary, Lengths
from steadytune.errors import BadInput
from steadytune_trainer.data.chat.encoding import Encoded, Encoder
from steadytune_trainer.data.readers.values import brief
from steadytune_trainer.data.rows.items import File, Holdout, Item
from steadytune_trainer.data.rows.messages import Conversation
from steadytune_trainer.data.rows.pairs import Pair
from steadytune_trainer.data.sources.request import Source
from steadytune_trainer.data.tokens.oddities import Oddities, SpecialTokens


@dataclass(frozen=True)
class Example:
    tokens: list[int]
    trained: list[bool]
    """For each token, whether predicting it counts in the loss. Never the first: nothing predicts it."""
    rejected_at: int = 0
    """A pair is its chosen sequence and then, from here on, its rejected one."""
    fields: str = ""
    """`spec.data.extraFields`, as JSON."""
    reference: tuple[float, float] | None = None
    """The log-probabilities of a pair's responses at the run's starting point."""
    origin: str = field(default="", compare=False)
    """Its file and its place there, with a NUL between them. It is written, and read only on request."""

    @property
    def sequences(self) -> list["Example"]:
        if not self.rejected_at:
            return [self]
        parts = slice(self.rejected_at), slice(self.rejected_at, None)
        return [Example(self.tokens[part], self.trained[part]) for part in parts]


@dataclass
class Tally:
    """Counts that can be added up across processes. Their size does not grow with the rows."""

    counts: Counter[str] = field(default_factory=Counter)
    """By the names of `DataSummary`'s fields, and `responses` for the rows that had one."""
    lengths: Counter[int] = field(default_factory=Counter)
    longest: int = 0
    files: dict[str, File] = field(default_factory=dict)
    unused_fields: dict[str, None] = field(default_factory=dict)
    oddities: Oddities = field(default_factory=Oddities)

    def add(self, other: "Tally") -> None:
        self.counts.update(other.counts)
        self.lengths.update(other.lengths)
        self.longest = max(self.longest, other.longest)
        self.files |= other.files
        self.oddities.add(other.oddities)
        if len(self.unused_fields) < LISTED_NAMES:
            self.unused_fields |= other.unused_fields

    def percentile(self, percent: int) -> int:
        lengths, wanted = sorted(self.lengths), self.lengths.total() * percent / 100
        reached = accumulate(self.lengths[length] for length in lengths)
        return next((length for length, count in zip(lengths, reached, strict=True) if count >= wanted), 0)


@dataclass
class ExampleMaker:
    """All that decides a row's examples. Each tokenizing process has a copy."""

    tokenizer: PreTrainedTokenizerBase
    data: spec.Data
    max_length: int
    now: datetime
    holdout: Holdout | None = None

    @cached_property
    def _encoder(self) -> Encoder:
        return Encoder(self.tokenizer, self.data, self.max_length, self.now)

    @cached_property
    def _specials(self) -> SpecialTokens:
        added = self.tokenizer.added_tokens_decoder.values()
        return SpecialTokens(each.content for each in added if each.special)

    def _frame(self, file: File) -> tuple[str, list[str]]:
        """What the trainer itself would put before a text, and after a response."""
        if self._is_templated(file):
            return "", self._encoder.template.end_marks
        return self._encoder.frame

    def __getstate__(self) -> dict[str, object]:
        """A copy makes its own encoder, which sets up the parts of the tokenizer that are not pickled."""
        return {name: value for name, value in vars(self).items() if name != "_encoder"}

    def make(self, item: Item, tallies: tuple[Tally, Tally]) -> tuple[bool, list[Example]]:
        """Whether the row is held out, and its examples. It is counted in the first tally, or the second."""
        try:
            content = item.file.shape.read(item.row)
            held_out = bool(self.holdout and self.holdout.takes(content))
            tally = tallies[held_out]
            if self.data.drop_nulls and not isinstance(content, str):
                content = content.without_nulls()
            if isinstance(content, Pair):
                examples = self._fit_pair(self._encode_pair(content, item), tally)
            else:
                examples = self._fit(self._encode(content, item.file), isinstance(content, str), tally)
            extra = item.file.shape.read_extra(item.row)
            fields, origin = (
                json.dumps(extra, default=str) if extra else "",
                f"{item.file.name}\0{item.place}",
            )
            examples = [replace(each, fields=fields, origin=origin) for each in examples]
        except BadInput as error:
            raise item.blame(error) from None
        tally.files[item.file.path] = item.file
        tally.oddities.see(content, self._specials, *self._frame(item.file))
        if len(tally.unused_fields) < LISTED_NAMES:
            tally.unused_fields |= dict.fromkeys(item.file.shape.unused(item.row, content))
        for example in examples:
            tally.lengths[len(example.tokens)] += 1
            tally.counts["trained_tokens"] += example.trained.count(True)
        return held_out, examples

    def _encode(self, content: Conversation | str, file: File) -> Encoded:
        if isinstance(content, str):
            return self._encoder.text(content)
        return self._encoder.chat(content) if self._is_templated(file) else self._encoder.pair(content)

    def _encode_pair(self, pair: Pair, item: Item) -> list[Encoded]:
        sides = pair.chosen, pair.rejected
        if self._is_templated(item.file):
            return list(map(self._encoder.chat, sides))
        return [self._encoder.pair(replace(each, context=0)) for each in sides]

    def _is_templated(self, file: File) -> bool:
        whole_texts = file.bare and "prompt" not in dict(file.shape.fields)
        if file.shape.kind == "plain text" or whole_texts:
            return False
        return self._encoder.has_template or not file.bare

    def _admits(self, row: Encoded, length: int, tally: Tally) -> bool:
        """Counts the row, and applies `longRows` but for the cut."""
        limit, counts = self.max_length, tally.counts
        counts["rows"] += 1
        counts["responses"] += row.has_response
        counts["reasoning_omitted"] += row.omits_reasoning
        tally.longest = max(tally.longest, length)
        if row.has_response and length > limit:
            if self.data.long_rows == "fail":
                raise BadInput(
                    f"the row has {length:,} tokens, and spec.data.maxLength is {limit:,}. "
                    "Raise that, or set spec.data.longRows to truncate or drop."
                )
            if self.data.long_rows == "drop":
                counts["too_long"] += 1
                return False
        return True

    def _cut(self, row: Encoded) -> Example:
        return Example(row.tokens[: self.max_length], [False, *row.trained[1 : self.max_length]])

    def _fit_pair(self, sides: list[Encoded], tally: Tally) -> list[Example]:
        length = max(len(each.tokens) for each in sides)
        if not self._admits(sides[0], length, tally):
            return []
        chosen, rejected = map(self._cut, sides)
        if not (sides[0].has_response and any(chosen.trained) and any(rejected.trained)):
            tally.counts["dropped"] += 1
        elif chosen == rejected:
            tally.counts["identical" if sides[0].tokens == sides[1].tokens else "identical_when_cut"] += 1
        else:
            tally.counts["truncated"] += length > self.max_length
            tokens, trained = chosen.tokens + rejected.tokens, chosen.trained + rejected.trained
            return [Example(tokens, trained, len(chosen.tokens))]
        return []

    def _fit(self, row: Encoded, is_text: bool, tally: Tally) -> list[Example]:
        length, limit, counts = len(row.tokens), self.max_length, tally.counts
        if not self._admits(row, length, tally):
            return []
        is_split = is_text and length > limit
        examples = self._pieces(row) if is_split else [self._cut(row)]
        kept = [example for example in examples if row.has_response and any(example.trained)]
        if not kept:
            counts["dropped"] += 1
        elif length > limit:
            counts["split" if is_split else "truncated"] += 1
        return kept

    def _pieces(self, row: Encoded) -> Iterator[Example]:
        """Each begins with BOS, or else with the token before it, so that no token misses its prediction."""
        for start in range(1, len(row.tokens), self.max_length - 1):
            body = slice(start, start + self.max_length - 1)
            first = self._encoder.bos or [row.tokens[start - 1]]
            yield Example(first + row.tokens[body], [False, *row.trained[body]])

    def summarize(self, tally: Tally, *sources: Source) -> DataSummary:
        files = tally.files.values()
        templated = any(map(self._is_templated, files))
        least, median, p90, p99, most = map(tally.percentile, (0, 50, 90, 99, 100))
        counts = {name: count for name, count in tally.counts.items() if name != "responses"}
        return DataSummary.model_validate(
            {
                **counts,
                **tally.oddities.summarize(),
                "shape": "; ".join(dict.fromkeys(file.shape.describe() for file in files)),
                "unused_fields": list(tally.unused_fields),
                "files": len(files),
                "unused_files": [name for source in sources for name in source.unused_files],
                "other_split_files": [name for source in sources for name in source.other_split_files],
                "examples": tally.lengths.total(),
                "tokens": sum(length * count for length, count in tally.lengths.items()),
                "title_rows": sum(file.title_rows for file in files),
                "longest": tally.longest,
                "lengths": Lengths(min=least, median=median, p90=p90, p99=p99, max=most),
                "ends_turns": not templated or bool(self._encoder.template.end_marks),
                "built_in_template": templated and not self._encoder.has_template,
            }
        )

    def require_examples(self, tally: Tally, source: Source, *, held_out: bool = False) -> None:
        """Nothing left is an error, with its cause."""
        if tally.lengths:
            return
        request, limit = source.request, self.max_length
        where = f"the held-out part of {source.label}" if held_out else source.label
        raise_it = f"Raise spec.data.maxLength (the longest has {tally.longest:,})"
        if not tally.counts["rows"] and request.split:
            problem = f"{where} has no rows in {request.split}. Widen {request.option('split')}."
        elif not tally.counts["rows"]:
            problem = f"{where} has no rows. Add some, or name another file."
        elif not tally.counts["responses"] and self.data.response_marker:
            problem = (
                f"no row of {where} has a response after {brief(self.data.response_marker)}. Correct "
                "spec.data.responseMarker; if an example spans lines of a .txt file, set spec.data.textRows."
            )
        elif not tally.counts["responses"]:
            problem = (
                f"no row of {where} has a response to train on. "
                "Add assistant messages or completions that are not empty, or set spec.data.trainOn to all."
            )
        elif tally.counts["identical"] + tally.counts["identical_when_cut"]:
            fix = raise_it if tally.counts["identical_when_cut"] else f"Check {request.option('columns')}"
            problem = f"no pair of {where} has responses that differ within {limit:,} tokens. {fix}."
        elif tally.counts["too_long"]:
            problem = (
                f"every row of {where} has more than {limit:,} tokens, and is dropped. "
                f"{raise_it}, or set spec.data.longRows to truncate."
            )
        else:
            problem = (
                f"every response in {where} begins after the first {limit:,} tokens, where rows are cut. "
                f"{raise_it}, or shorten the prompts."
            )
        raise BadInput(f"{'spec.data.evalFraction' if held_out else request.field}: {problem}")
