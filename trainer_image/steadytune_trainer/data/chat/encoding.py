"""Turns a conversation or a plain text into token ids, and says for each whether it is trained."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from datetime import datetime
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from steadytune import spec
from steadytune.errors import BadInput
from steadytune_trainer.data.chat.marks import Span
from steadytune_trainer.data.chat.masks import Chat
from steadytune_trainer.data.chat.templates import Template, first_tokens
from steadytune_trainer.data.readers.values import brief
from steadytune_trainer.data.rows.messages import Conversation


class Encoded(NamedTuple):
    tokens: list[int]
    trained: list[bool]
    """Of a conversation, only the first `max_length` are sure to be marked."""
    has_response: bool = True
    omits_reasoning: bool = False


class Encoder:
    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, data: spec.Data, max_length: int, now: datetime
    ) -> None:
        if not tokenizer.is_fast:
            raise BadInput(
                "the tokenizer of spec.model.name cannot map tokens to text. "
                "Use a model with a tokenizer.json."
            )
        self._tokenizer, self._data, self._max_length = tokenizer, data, max_length
        self._responses_only = data.train_on == "responses"
        self.template = Template(tokenizer, now)
        self.has_template = bool(tokenizer.chat_template)
        # This call also clears any truncation or padding that the tokenizer was saved with.
        self.bos = first_tokens(tokenizer)
        self._eos: int | None = tokenizer.eos_token_id
        self.frame: tuple[str, list[str]] = tokenizer.bos_token or "", [tokenizer.eos_token or ""]
        """The texts of BOS and EOS."""

    def chat(self, conversation: Conversation) -> Encoded:
        """The whole conversation in one piece, as at inference. The template writes any BOS itself."""
        if conversation.untrained and not self._responses_only:
            raise BadInput("a message is masked, but spec.data.trainOn is all. Remove one of the two.")
        if not self.has_template:
            self._require_eos()
        if self._data.merge_system:
            conversation = conversation.with_system_merged()
        chat = Chat(conversation, self.template)
        encoding = self._tokenize(chat.text)
        tokens = encoding.ids
        if not self._responses_only:
            return Encoded(tokens, [True] * len(tokens), omits_reasoning=bool(chat.omitted))
        is_long = len(tokens) > self._max_length
        until = encoding.token_to_chars(self._max_length)[1] if is_long else len(chat.text)
        trained = _within(chat.responses(until), encoding, chat.text)
        return Encoded(tokens, trained, conversation.has_response, bool(chat.omitted))

    def pair(self, conversation: Conversation) -> Encoded:
        """Prompt, completion and EOS with nothing between them, for a model that has no chat template."""
        if conversation.tools or len(conversation.messages) != 2 or conversation.context:
            raise BadInput(
                "this row has tools or further turns, which need a chat template, and the file's first row "
                "has none. Give all rows the same fields, or set spec.model.chatTemplate to a Jinja file."
            )
        prompt, completion = (message["content"] for message in conversation.messages)
        tokens, trained = self._join(prompt, completion)
        if not self._responses_only:
            trained = [True] * len(tokens)
        return self._framed(
            tokens, trained, completion, conversation.has_response or not self._responses_only
        )

    def text(self, text: str) -> Encoded:
        """BOS, the text and EOS. No template has a part in it."""
        marker = self._data.response_marker
        spans = self._marked_responses(text, marker) if marker else [Span(0, len(text))]
        encoding = self._tokenize(text)
        trained = _within(spans, encoding, text) if marker else [True] * len(encoding)
        has_response = any(text[start:end].strip() for start, end in spans)
        framed = self._framed(encoding.ids, trained, text.rstrip(), has_response)
        if not (spans and spans[-1].end == len(text)):
            framed.trained[-1] = False  # The text ends in a prompt, and that is no place to learn to stop.
        return framed

    def _marked_responses(self, text: str, marker: str) -> list[Span]:
        spans: list[Span] = []
        closing = self._data.prompt_marker
        for found in re.finditer(re.escape(marker), text):
            if spans and not closing:
                raise BadInput(
                    f"the text has {brief(marker)} more than once, so a prompt may lie between them. "
                    "Set spec.data.promptMarker to the text with which a prompt begins."
                )
            if not spans or found.start() >= spans[-1].end:
                end = text.find(closing, found.end()) if closing else -1
                spans.append(Span(found.end(), len(text) if end < 0 else end))
        return spans

    def _framed(self, tokens: list[int], trained: list[bool], ending: str, has_response: bool) -> Encoded:
        """Adds BOS and EOS, unless the text brought its own."""
        eos = self._require_eos()
        if tokens[: len(self.bos)] != self.bos:
            tokens, trained = self.bos + tokens, [False] * len(self.bos) + trained
        if not ending.rstrip().endswith(self._tokenizer.eos_token):
            tokens, trained = [*tokens, eos], [*trained, True]
        return Encoded(tokens, trained, has_response)

    def _require_eos(self) -> int:
        if self._eos is None:
            raise BadInput(
                "the tokenizer of spec.model.name has no end token. Give it one; "
                "or train on conversations, and set spec.model.chatTemplate to a Jinja file."
            )
        return self._eos

    def _join(self, prompt: str, completion: str) -> tuple[list[int], list[bool]]:
        text = prompt + completion
        encoding, head = self._tokenize(text), self._tokenize(prompt).ids
        tokens = encoding.ids
        if tokens[: len(head)] != head:
            # A token spans the seam. At inference the prompt is tokenized alone, so keep it that way,
            # unless the tokenizer would put a space before the completion.
            apart = head + self._tokenize(completion).ids
            if self._tokenizer.decode(apart) != self._tokenizer.decode(tokens):
                return tokens, _within([Span(len(prompt), len(text))], encoding, text)
            tokens = apart
        return tokens, [False] * len(head) + [True] * (len(tokens) - len(head))

    def _tokenize(self, text: str) -> Any:
        """Straight to the Rust tokenizer: the Python layer around it costs as much again on a short row."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            half = ascii(text[error.start])
            raise BadInput(
                f"the text holds {half}, which is half of a character. Remove or complete it."
            ) from None
        return self._tokenizer.backend_tokenizer.encode(text, add_special_tokens=False)


def _within(spans: Iterable[Span], encoding: Any, text: str) -> list[bool]:
    """Which tokens overlap a span."""
    positions, characters = range(len(encoding)), encoding.token_to_chars
    trained = [False] * len(positions)
    for span in spans:
        first = bisect_right(positions, span.start, key=lambda token: characters(token)[1])
        stop = bisect_left(positions, span.end, key=lambda token: characters(token)[0])
        if first < stop:
            start, end = characters(first)
            # A role token that swallows the space after it is still the header.
            first += bool(text[start : span.start].strip() and text[span.start : end].isspace())
            trained[first:stop] = [True] * (stop - first)
    return trained
