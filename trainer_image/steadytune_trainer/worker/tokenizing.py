"""The leader turns the job's data into tokens in the run folder, once for the whole run."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from steadytune.errors import BadInput
from steadytune.store import files
from steadytune.store.contents import FileId, TokenizedData
from steadytune.store.record import RunRecord, other_recipe
from steadytune_trainer.data.examples import DataSummary, Example, read_examples
from steadytune_trainer.data.sources import locate
from steadytune_trainer.data.tokens import write_tokens
from steadytune_trainer.link import Link
from steadytune_trainer.wire import Assignment


class Tokenizing:
    def __init__(
        self,
        assignment: Assignment,
        load_tokenizer: Callable[[], PreTrainedTokenizerBase],
        max_length: int,
        link: Link,
    ) -> None:
        self._spec, self._root = assignment.launch.spec, assignment.root
        self._claim, self._link = assignment.claim, link
        self._load_tokenizer, self._max_length = load_tokenizer, max_length

    def prepare(self, stored: RunRecord | None) -> tuple[TokenizedData, TokenizedData | None]:
        """The tokens to train on, and those to evaluate on."""
        data = self._spec.data
        train = locate(self._root, data.train, "spec.data.train")
        held_out = locate(self._root, data.eval, "spec.data.eval") if data.eval else None
        return (
            self._tokenized("train", train, stored.train if stored else None),
            held_out and self._tokenized("eval", held_out, stored.eval if stored else None),
        )

    def _tokenized(self, name: str, path: Path, known: TokenizedData | None) -> TokenizedData:
        """Tokens are made once, so that a template that prints the date cannot shift a resumed run."""
        field, folder = f"spec.data.{name}", self._claim.folder
        self._link.enter("preparing", f"Reading {path.name}.")
        origin = FileId.of(path, known.source if known else None, self._link.tick)
        if known and origin.xxh3 != known.source.xxh3:
            raise other_recipe([f"the content of {field} ({path}) has changed"])
        if known:
            with suppress(FileNotFoundError):
                file = FileId.of(folder.path / known.path, known.file, self._link.tick)
                if file.xxh3 == known.file.xxh3:
                    return known.model_copy(update={"source": origin, "file": file})

        destination = folder.tokens / f"{name}-{self._claim.number:04}.arrow"
        folder.tokens.mkdir(exist_ok=True)
        summary, data = DataSummary(), self._spec.data
        examples = read_examples(path, field, data, self._load_tokenizer(), self._max_length, summary)
        fingerprint = write_tokens(self._with_progress(examples, path), destination)
        files.sync(folder.tokens)
        if known and fingerprint != known.fingerprint:
            raise BadInput(
                f"{folder.path / known.path} is damaged, and {field} no longer gives the same tokens. "
                "Restore that file from a copy, or choose a new folder."
            )
        self._link.event("data", f"{path.name}: {summary.describe()}", field=field, **summary.plain())
        return TokenizedData(
            source=origin,
            path=str(destination.relative_to(folder.path)),
            file=FileId.of(destination, None, self._link.tick),
            fingerprint=fingerprint,
        )

    def _with_progress(self, examples: Iterable[Example], path: Path) -> Iterator[Example]:
        for count, example in enumerate(examples):
            if count % 500 == 499:
                self._link.enter("preparing", f"Tokenizing {path.name}: {count + 1:,} examples so far.")
            yield example
