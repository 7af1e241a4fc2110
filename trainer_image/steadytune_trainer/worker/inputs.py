"""The leader finds the model and the data, and holds them against what the run began with."""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from steadytune.errors import BadInput
from steadytune.store import files
from steadytune.store.record import (
    BaseModelId,
    FileId,
    Fingerprints,
    RunRecord,
    TokenizedData,
    other_recipe,
    read_record,
)
from steadytune_trainer.data.examples import DataSummary, Example, read_examples
from steadytune_trainer.data.sources import locate
from steadytune_trainer.data.tokens import write_tokens
from steadytune_trainer.link import Link
from steadytune_trainer.model import source, tokenizer
from steadytune_trainer.wire import Assignment


class Inputs:
    def __init__(self, assignment: Assignment, link: Link) -> None:
        self._spec, self._root = assignment.launch.spec, assignment.root
        self._claim, self._link = assignment.claim, link

    @cached_property
    def stored(self) -> RunRecord | None:
        return read_record(self._claim.folder)

    def prepare(self) -> RunRecord:
        """The record for this attempt. It is not yet written: the model has still to pass its checks."""
        spec, stored = self._spec, self.stored
        train = locate(self._root, spec.data.train, "spec.data.train")
        held_out = locate(self._root, spec.data.eval, "spec.data.eval") if spec.data.eval else None
        model = self._identify_model()
        tokens = self._tokenized("train", train, stored.train if stored else None)
        return RunRecord(
            spec=spec,
            fingerprints=stored.fingerprints if stored else Fingerprints.of(spec, model, tokens),
            model=model,
            train=tokens,
            eval=held_out and self._tokenized("eval", held_out, stored.eval if stored else None),
            rows=stored and stored.rows,
        )

    def _identify_model(self) -> BaseModelId:
        spec, stored = self._spec.model, self.stored
        known = stored.model if stored else BaseModelId(files={})
        same_name = stored and (stored.spec.model.name, stored.spec.model.revision) == (
            spec.name,
            spec.revision,
        )
        self._link.enter("preparing", f"Fetching {spec.name}.")
        self._folder, commit = source.fetch(spec, self._root, known.commit if same_name else None)
        template = source.locate_template(spec, self._root)
        self._link.enter("preparing", "Fingerprinting the base model.")
        model = BaseModelId(
            commit=commit,
            files={
                path.name: FileId.of(path, known.files.get(path.name), self._link.tick)
                for path in source.model_files(self._folder)
            },
            chat_template=template and FileId.of(template, known.chat_template, self._link.tick),
        )
        if stored and model.fingerprint != known.fingerprint:
            was, now = ({(name, file.xxh3) for name, file in each.files.items()} for each in (known, model))
            changed = ", ".join(sorted({name for name, _ in was ^ now})[:5])
            raise other_recipe([f"the content of spec.model.name ({spec.name}) differs in {changed}"])
        if (
            known.chat_template
            and model.chat_template
            and known.chat_template.xxh3 != model.chat_template.xxh3
        ):
            raise other_recipe([f"the content of spec.model.chatTemplate ({template}) has changed"])
        return model

    @cached_property
    def _tokenizer(self) -> PreTrainedTokenizerBase:
        return tokenizer.load(self._folder, source.locate_template(self._spec.model, self._root))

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
        max_length = tokenizer.max_length(self._folder, data)
        examples = read_examples(path, field, data, self._tokenizer, max_length, summary)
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

    def commit(self, record: RunRecord) -> None:
        """Writes the record, and removes what attempts that died while preparing or exporting have left."""
        claim = self._claim
        if record != self.stored:
            record.write(claim)
        used = {claim.folder.path / data.path for data in (record.train, record.eval) if data}
        leftovers = set(claim.folder.tokens.glob("*.arrow")) - used
        leftovers |= set(claim.folder.attempts.glob("*/scratch"))
        claim.check()
        for path in leftovers:
            with suppress(OSError):
                shutil.rmtree(path) if path.is_dir() else path.unlink()
