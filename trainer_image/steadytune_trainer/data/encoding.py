"""Turns a conversation into token ids, and says for each whether it is trained."""

from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase

from steadytune.errors import BadInput
from steadytune_trainer.data.marks import Span
from steadytune_trainer.data.masks import render_chat
from steadytune_trainer.data.messages import Conversation
from steadytune_trainer.data.templates import Template

Encoded = tuple[list[int], list[bool]]


class ChatEncoder:
    """The whole conversation in one piece, as at inference. The template writes any BOS itself."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, *, responses_only: bool) -> None:
        self._tokenizer, self._responses_only = tokenizer, responses_only
        self._template = Template(tokenizer)
        self.ends_turns = bool(self._template.end_marks)

    def encode(self, conversation: Conversation) -> Encoded:
        if conversation.untrained and not self._responses_only:
            raise BadInput("a message has weight 0, but spec.data.trainOn is all. Remove one of the two.")
        chat = render_chat(conversation, self._template, responses_only=self._responses_only)
        tokens, offsets = _tokenize(self._tokenizer, chat.text)
        return tokens, _within(chat.trained, offsets, chat.text) if self._responses_only else [True] * len(
            tokens
        )


class PlainEncoder:
    """Prompt, completion and EOS, for a model that has no chat template."""

    ends_turns = True

    def __init__(self, tokenizer: PreTrainedTokenizerBase, *, responses_only: bool) -> None:
        self._tokenizer, self._responses_only = tokenizer, responses_only
        if tokenizer.eos_token_id is None:
            raise BadInput(
                "the tokenizer of spec.model.name has neither a chat template nor an end token. "
                "Set spec.model.chatTemplate to a Jinja file."
            )
        # Having a BOS token does not mean using it: GPT-2 has one and adds none.
        first = tokenizer.encode("a")[:1]
        self._bos = first if first == [tokenizer.bos_token_id] else []

    def encode(self, conversation: Conversation) -> Encoded:
        if conversation.tools:
            raise BadInput("tools need a chat template. Set spec.model.chatTemplate to a Jinja file.")
        prompt, completion = (message["content"] for message in conversation.messages)
        tokens, trained = self._join(prompt, completion)
        if tokens[:1] != self._bos:
            tokens, trained = self._bos + tokens, [False] * len(self._bos) + trained
        if not completion.endswith(self._tokenizer.eos_token):
            tokens, trained = [*tokens, self._tokenizer.eos_token_id], [*trained, True]
        return tokens, trained if self._responses_only else [True] * len(tokens)

    def _join(self, prompt: str, completion: str) -> Encoded:
        text = prompt + completion
        tokens, offsets = _tokenize(self._tokenizer, text)
        head, _ = _tokenize(self._tokenizer, prompt)
        if tokens[: len(head)] != head:
            # A token spans the seam. At inference the prompt is tokenized alone, so keep it that way,
            # unless the tokenizer would put a space before the completion.
            apart = head + _tokenize(self._tokenizer, completion)[0]
            if self._tokenizer.decode(apart) != self._tokenizer.decode(tokens):
                return tokens, _within([Span(len(prompt), len(text))], offsets, text)
            tokens = apart
        return tokens, [position >= len(head) for position in range(len(tokens))]


def choose_encoder(
    tokenizer: PreTrainedTokenizerBase, *, is_chat: bool, responses_only: bool
) -> ChatEncoder | PlainEncoder:
    if not tokenizer.is_fast:
        raise BadInput(
            "the tokenizer of spec.model.name cannot map tokens to text. Use a model with a tokenizer.json."
        )
    if tokenizer.chat_template:
        return ChatEncoder(tokenizer, responses_only=responses_only)
    if is_chat:
        raise BadInput(
            "chat messages need a chat template, and the model has none. "
            "Set spec.model.chatTemplate to a Jinja file, or use an instruction-tuned model."
        )
    return PlainEncoder(tokenizer, responses_only=responses_only)


def _tokenize(tokenizer: PreTrainedTokenizerBase, text: str) -> tuple[list[int], list[tuple[int, int]]]:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        half = ascii(text[error.start])
        raise BadInput(
            f"the text holds {half}, which is half of a character. Remove or complete it."
        ) from None
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    return encoded["input_ids"], encoded["offset_mapping"]


def _within(spans: Sequence[Span], offsets: Sequence[tuple[int, int]], text: str) -> list[bool]:
    """Which tokens overlap a span."""
    trained = []
    remaining = iter(spans)
    span = next(remaining, None)
    for start, end in offsets:
        while span and start >= span.end:
            span = next(remaining, None)
        if span is None or end <= span.start:
            trained.append(False)
        else:
            # A role token that swallows the space after it is still the header.
            trained.append(not (text[start : span.start].strip() and text[span.start : end].isspace()))
    return trained
