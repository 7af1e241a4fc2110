"""The leader turns the job's data into tokens in the run folder, once for the whole run."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from datetime import datetime
from pathlib import PurePath

from transformers import PreTrainedTokenizerBase

from steadytune.data_summary import DataSummary
from steadytune.errors import BadInput
from steadytune.store import files
from steadytune.store.contents import FileId, TokenizedData
from steadytune.store.record import RunRecord, other_recipe
from steadytune.text import printable
from steadytune_trainer.data.chat.templates import built_in_template
from steadytune_trainer.data.sources.files import find
from steadytune_trainer.data.sources.request import Request, Source
from steadytune_trainer.data.tokens.arrow_file import Tokens, writing_tokens
from steadytune_trainer.data.tokens.examples import ExampleMaker
from steadytune_trainer.data.tokens.preparation import prepare, with_holdout
from steadytune_trainer.data.tokens.showing import CLOSE, OPEN, for_the_log
from steadytune_trainer.runtime.link import Link
from steadytune_trainer.runtime.wire import Assignment

Known = dict[str, TokenizedData | None]
"""What the run has recorded of one source: its `train` tokens, its `eval` tokens, or both."""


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
        self._now = datetime.now().astimezone()

    def prepare(self, stored: RunRecord | None) -> tuple[TokenizedData, TokenizedData | None]:
        """The tokens to train on, and those to evaluate on."""
        data = self._spec.data
        train: Known = {"train": stored.train if stored else None}
        held_out: Known = {"eval": stored.eval if stored else None}
        made = self._tokenized(
            Request.train(data),
            train | held_out if data.eval_fraction else train,
            stored.spec.data.train if stored else None,
        )
        if request := Request.eval(data):
            made += self._tokenized(request, held_out, stored.spec.data.eval if stored else None)
        return made[0], made[1] if made[1:] else None

    def _tokenized(self, request: Request, known: Known, known_name: str | None) -> list[TokenizedData]:
        """Tokens are made once, so that nothing outside the run folder can shift a resumed run."""
        self._say(f"Reading {request.field}.")
        first = next(iter(known.values()))
        intact = [each for each in map(self._if_intact, known.values()) if each]
        pinned = first.commit if first and request.name == known_name else None
        if pinned and len(intact) == len(known):
            return intact
        source = find(self._root, self._spec.data, request, pinned, self._say)
        origin = FileId.of_all(source.files, first.source if first else None, self._link.tick)
        if first and origin.xxh3 != first.source.xxh3:
            raise other_recipe([f"the content of {request.field} ({source.label}) has changed"])
        if len(intact) == len(known):
            return [each.model_copy(update={"source": origin, "commit": source.commit}) for each in intact]
        return self._make(source, origin, known, (first and first.rendered_at) or self._now)

    def _if_intact(self, known: TokenizedData | None) -> TokenizedData | None:
        if known:
            with suppress(FileNotFoundError):
                file = FileId.of(self._claim.folder.path / known.path, known.file, self._link.tick)
                if file.xxh3 == known.file.xxh3:
                    return known.model_copy(update={"file": file})
        return None

    def _make(self, source: Source, origin: FileId, known: Known, now: datetime) -> list[TokenizedData]:
        folder, tokenizer = self._claim.folder, self._load_tokenizer()
        maker = ExampleMaker(tokenizer, self._spec.data, self._max_length, now)
        maker = with_holdout(maker, source, self._spec.training.seed, self._say)
        folder.tokens.mkdir(exist_ok=True)
        paths = [folder.tokens / f"{name}-{self._claim.number:04}.arrow" for name in known]
        with ExitStack() as stack:
            writers = [stack.enter_context(writing_tokens(path)) for path in paths]
            summaries = prepare(source, maker, [writer.add for writer in writers], self._say)
        files.sync(folder.tokens)

        made = []
        for (name, before), path, writer, summary in zip(
            known.items(), paths, writers, summaries, strict=True
        ):
            if before and writer.fingerprint != before.fingerprint:
                raise BadInput(
                    f"{folder.path / before.path} is damaged, and {source.request.field} no longer gives the "
                    "same tokens. Restore that file from a copy, or choose a new folder."
                )
            self._report(source, name, summary)
            if name == "train":
                shown = for_the_log(Tokens(path)[0], tokenizer)
                self._link.event("example", f"The first example, with {OPEN}trained{CLOSE} tokens: {shown}")
            made.append(
                TokenizedData(
                    source=origin,
                    commit=source.commit,
                    path=str(path.relative_to(folder.path)),
                    file=FileId.of(path, None, self._link.tick),
                    fingerprint=writer.fingerprint,
                    rendered_at=now,
                    chat_template=built_in_template(tokenizer) if summary.built_in_template else None,
                    summary=summary,
                )
            )
        return made

    def _report(self, source: Source, name: str, summary: DataSummary) -> None:
        request = source.request
        label = f"{request.name} at {source.commit:.12}" if source.commit else PurePath(source.label).name
        field = request.field
        if name == "eval" and not request.for_eval:
            label, field = f"Held out of {label}", "spec.data.evalFraction"
        self._link.event("data", f"{printable(label)}: {summary.describe()}", field=field, **summary.plain())

    def _say(self, activity: str) -> None:
        self._link.enter("preparing", activity)
