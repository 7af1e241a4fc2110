"""Renders conversations with the tokenizer's chat template, and learns its habits by trying it."""

import json
import re
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from typing import Any

from transformers import PreTrainedTokenizerBase

from steadytune.errors import BadInput
from steadytune.text import shorten
from steadytune_trainer.data.chat.limits import Runaway, bounded
from steadytune_trainer.data.rows.messages import Message

OTHER_TEMPLATE = "set spec.model.chatTemplate to a template that"
MERGE_SYSTEM = "If it has no system turn, set spec.data.mergeSystem to true."
# A rendering may be this long, or so many times as long as its row.
MOST_ADDED_CHARACTERS, MOST_GROWTH = 200_000, 10

# It needs no token that a base model has not seen: roles are ordinary words, and a response ends with EOS.
_BUILT_IN = """\
{%- if tools %}{{ '### Tools:\\n' + tools | map('tojson') | join('\\n') + '\\n\\n' }}{% endif %}
{%- for message in messages %}
    {{- '### ' + message.role | capitalize + ':\\n' }}
    {%- if message.reasoning_content %}{{ '<think>' + message.reasoning_content + '</think>\\n' }}{% endif %}
    {{- message.content or '' }}
    {%- for call in message.tool_calls or [] %}
        {{- '<tool_call>' + call.function | tojson + '</tool_call>' }}
    {%- endfor %}
    {{- (eos_token if message.role == 'assistant' else '') + '\\n\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '### Assistant:\\n' }}{% endif %}"""


def first_tokens(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The BOS token, if the tokenizer adds it. Having one does not mean using it: GPT-2 adds none."""
    first = tokenizer.encode("a")[:1]
    return first if first == [tokenizer.bos_token_id] else []


def built_in_template(tokenizer: PreTrainedTokenizerBase) -> str:
    """The chat template for a model that has none."""
    return ("{{ bos_token }}" if first_tokens(tokenizer) else "") + _BUILT_IN


class Template:
    """A template that prints the date is told `now`, so that all processes and all rows agree on it."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, now: datetime) -> None:
        self._tokenizer, self._now = tokenizer, now
        self._sources: dict[bool, str] = {}
        self._runaway: Runaway | None = None
        self.special_tokens = {token.content for token in tokenizer.added_tokens_decoder.values()}

    def render(self, messages: list[Message], tools: list[dict[str, Any]], *, prompt: bool = False) -> str:
        """The conversation as text. With `prompt`, it ends where the model would begin to answer."""
        if any("tool_calls" in message for message in messages) and self._wants_arguments_as_text:
            messages = [_with_arguments_as_text(message) for message in messages]
        return self._apply(messages, tools, prompt)

    @cached_property
    def end_marks(self) -> list[str]:
        """What ends an assistant turn. Some templates end the last turn differently from the others."""
        exchange = [{"role": "user", "content": "Question"}, {"role": "assistant", "content": "Reply-1"}]
        try:
            last, inner = (
                self._apply(messages, [], False).partition("Reply-1")[2].strip()
                for messages in (exchange, exchange * 2)
            )
        except BadInput:
            return [str(self._tokenizer.eos_token)] if self._tokenizer.eos_token else []

        added = self._tokenizer.added_tokens_decoder
        encoded = self._tokenizer([last, inner], add_special_tokens=False, return_offsets_mapping=True)
        (last_ids, inner_ids), offsets = encoded["input_ids"], encoded["offset_mapping"][0]
        shared = last_ids[: shared_length(last_ids, inner_ids)]
        if not shared:
            firsts = [added[ids[0]].content for ids in (last_ids, inner_ids) if ids and ids[0] in added]
            return firsts if last else []
        stops = [index for index, token in enumerate(shared) if token == self._tokenizer.eos_token_id]
        stops += [index for index, token in enumerate(shared) if token in added]
        if stops:
            return [last[: offsets[stops[0]][1]].strip()]
        # The mark is ordinary text to this tokenizer, and may share its last token with what follows.
        return [line.strip() for line in last[: shared_length(last, inner)].splitlines()[:1]]

    @cached_property
    def end_of_turn(self) -> re.Pattern[str]:
        """Matches an end mark and the space before it; or nothing, if the template has none."""
        return re.compile(rf"\s*(?:{'|'.join(map(re.escape, self.end_marks)) or '(?!)'})")

    @cached_property
    def _wants_arguments_as_text(self) -> bool:
        """Most templates encode a call's arguments. A few paste them in, and fail on an object or repr it."""
        function = {"name": "probe", "arguments": {"key": "value"}}
        call = {"id": "probe0001", "type": "function", "function": function}
        question: Message = {"role": "user", "content": "Question"}
        answer: Message = {"role": "assistant", "content": "", "tool_calls": [call]}
        with suppress(BadInput):
            return repr(function["arguments"]) in self._apply([question, answer], [], False)
        with suppress(BadInput):
            return bool(self._apply([question, _with_arguments_as_text(answer)], [], False))
        return False

    def _source(self, tools: list[Any]) -> str:
        """Some models have a second template for rows with tools."""
        if bool(tools) not in self._sources:
            source = built_in_template(self._tokenizer)
            if self._tokenizer.chat_template:
                source = self._tokenizer.get_chat_template(tools=tools or None)
            self._sources[bool(tools)] = _with_clock_stopped(source, self._now)
        return self._sources[bool(tools)]

    def _apply(self, messages: list[Message], tools: list[Any], prompt: bool) -> str:
        try:
            if self._runaway:  # The callers that try a template out would each wait for it again.
                raise self._runaway
            with bounded():
                text = self._tokenizer.apply_chat_template(
                    messages,
                    tools=tools or None,
                    chat_template=self._source(tools),
                    add_generation_prompt=prompt,
                    tokenize=False,
                )
            if len(text) > MOST_ADDED_CHARACTERS and len(text) > MOST_GROWTH * len(str([messages, tools])):
                raise Runaway(f"it writes {len(text):,} characters")
        except Runaway as runaway:
            self._runaway = runaway
            raise BadInput(
                f"the chat template does not come to an end: {runaway}. Correct it, or {OTHER_TEMPLATE} does."
            ) from None
        except Exception as error:  # A template is a program, and can raise anything.
            fix = f"Change the row, or {OTHER_TEMPLATE} accepts it."
            if messages[0]["role"] in ("system", "developer"):
                fix += f" {MERGE_SYSTEM}"
            reason = shorten(str(error), 300)
            raise BadInput(f"the chat template fails on this row ({reason}). {fix}") from None
        return str(text)


def _with_clock_stopped(source: str, now: datetime) -> str:
    """transformers hands no function to a template, so a macro takes the place of `strftime_now`."""
    if "strftime_now" not in source:
        return source
    codes = sorted(set(re.findall("%[-_0^]?[A-Za-z]", source)))
    filters = "".join(f" | replace({code!r}, {now.strftime(code)!r})" for code in codes)
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n" + source


def shared_length(a: str | list[int], b: str | list[int]) -> int:
    """How far two sequences agree from their start."""
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def _with_arguments_as_text(message: Message) -> Message:
    def encoded(function: dict[str, Any]) -> dict[str, Any]:
        return function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}

    calls = [call | {"function": encoded(call["function"])} for call in message.get("tool_calls", [])]
    return message | {"tool_calls": calls} if calls else message
