"""What a server would give the model before a response, and what the model must then write.

The template is the judge of both. It renders the turns before the response as a prompt, and then renders
them with the response. The difference is the response, up to the token at which generation stops.
"""

import json
import re
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import Self

from steadytune.errors import BadInput
from steadytune_trainer.data.chat.chat_format import ChatFormat
from steadytune_trainer.data.chat.marks import Marked, Piece, Rendering
from steadytune_trainer.data.chat.probes import shared_length
from steadytune_trainer.data.chat.templates import MERGE_SYSTEM, OTHER_TEMPLATE, Args, RefusedRow
from steadytune_trainer.data.chat.thinking import reasons
from steadytune_trainer.data.rows.messages import Conversation
from steadytune_trainer.data.rows.pairs import Pair
from steadytune_trainer.data.rows.turns import Message

_UNFINISHED_TAG = re.compile(r"[<\[][^\s<>\[\]]*\Z")


@dataclass(frozen=True)
class Exchange:
    prompt: str
    response: str
    """Through the token at which generation stops."""
    trailer: str
    history: Rendering
    """Where the earlier messages are, if its text agrees with the prompt."""


class Chat:
    """A conversation, ready for the template."""

    def __init__(self, conversation: Conversation, form: ChatFormat, *, thinks: bool | None = None) -> None:
        """`thinks` is for all of its responses. By default, each thinks if it has reasoning."""
        messages = [
            _tidied(each, form) if each["role"] == "assistant" else each for each in conversation.messages
        ]
        self.conversation, self.form, self._thinks = replace(conversation, messages=messages), form, thinks
        self.args: Args = {**form.args, **conversation.args}
        self.marked = Marked(self.conversation, form.dialect)

    @classmethod
    def of_pair(cls, pair: Pair, form: ChatFormat) -> list[Self]:
        """Both sides get one prompt: the template's usual one, unless that does not suit them."""
        sides, thinking = (pair.chosen, pair.rejected), form.thinking
        responses = (each for side in sides for each in side.messages[side.context :])
        has_reasoning = any(each["role"] == "assistant" and reasons(each) for each in responses)
        thinks = has_reasoning or (thinking.default is True and not thinking.opens_by_default)
        return [cls(each, form, thinks=thinks) for each in sides]

    @property
    def switched(self) -> list[str]:
        """The values that were chosen for the thinking switch, where they are not the template's default."""
        if not self.form.thinking.switch:
            return []
        responses = filter(self.conversation.trains, range(len(self.conversation.messages)))
        settings = (
            self.form.thinking.turned(self.args, on=state) for state in set(map(self.thinks, responses))
        )
        return [
            f"{name}: {json.dumps(each[name])}"
            for each in settings
            for name in each.keys() - self.args.keys()
        ]

    @cached_property
    def tasks(self) -> list[int]:
        """For each message, the index of the last user's message up to it; or -1."""
        found = [-1]
        for index, message in enumerate(self.conversation.messages):
            found.append(index if message["role"] == "user" else found[-1])
        return found[1:]

    @cached_property
    def reasoned(self) -> set[int]:
        """The responses that have reasoning."""
        messages = enumerate(self.conversation.messages)
        return {index for index, each in messages if each["role"] == "assistant" and reasons(each)}

    @cached_property
    def _reasoned_tasks(self) -> set[int]:
        return {self.tasks[index] for index in self.reasoned}

    @cached_property
    def pieces(self) -> dict[int, list[Piece]]:
        """By their message."""
        return {index: list(own) for index, own in groupby(self.marked.pieces, lambda each: each.message)}

    def thinks(self, index: int) -> bool:
        """A switch that rewrites the history stays as it is while the model works on a task."""
        if self._thinks is not None:
            return self._thinks
        if self.form.thinking.rewrites_history:
            return self.tasks[index] in self._reasoned_tasks
        return index in self.reasoned

    def args_for(self, index: int) -> Args:
        return self.form.thinking.turned(self.args, on=self.thinks(index))

    def render(self, count: int | None, args: Args, *, prompt: bool = False) -> str:
        """The first `count` messages."""
        messages, tools = self.conversation.messages[:count], self.conversation.tools
        return self.form.render(messages, tools, args, prompt=prompt)

    def locate(self, count: int | None, args: Args, *, prompt: bool = False) -> Rendering:
        marked = self.marked
        return marked.find(self.form.render(marked.messages[:count], marked.tools, args, prompt=prompt))

    def prompt(self, index: int, args: Args) -> str | None:
        """None for a greeting, if the template has no prompt without a question."""
        try:
            return self.render(index, args, prompt=True) if index else None
        except RefusedRow:
            if self.tasks[index] >= 0:
                raise
            return None

    def exchange(self, index: int) -> Exchange:
        """Refuses one of which the template would lose a part."""
        args, message = self.args_for(index), self.conversation.messages[index]
        whole, located = self.render(index + 1, args), self.locate(index + 1, args)
        own_start = _start_of(index, located)
        prompt, history = self.prompt(index, args), located
        if prompt is None:
            prompt = located.text[:own_start]
        if whole.startswith(prompt):
            response = whole[len(prompt) :]
        else:
            history = self.locate(index, args, prompt=True)
            response = _after_header(history, located, own_start)
            if not whole.endswith(response):
                raise BadInput(
                    "the chat template rewrites this row's text, so its responses cannot be told from the "
                    f"rest. Change the row, or {OTHER_TEMPLATE} prints messages as they are."
                )
        self.refuse_losses(history, before=index)
        response = self._with_reasoning(index, prompt, response, located)
        endings = self.form.endings
        ending = endings.of_call if "tool_calls" in message else endings.of_answer
        if not ending.stop:
            raise BadInput(
                "neither the chat template nor the tokenizer has a token that ends a response. "
                f"Give the tokenizer an EOS token, or {OTHER_TEMPLATE} ends responses."
            )
        return Exchange(prompt, *ending.cut(response), history)

    def refuse_losses(self, rendering: Rendering, before: int) -> None:
        """A template may drop only the reasoning of earlier turns, and the words beside their calls."""
        messages = self.conversation.messages
        for piece in self.marked.pieces:
            if piece.message >= before:
                return
            is_aside = piece.kind.endswith("text") and "tool_calls" in messages[piece.message]
            if piece not in rendering.spans and piece.kind != "reasoning" and not is_aside:
                raise self._loss(piece)

    def _with_reasoning(self, index: int, prompt: str, response: str, located: Rendering) -> str:
        """Some templates print no response's reasoning, although their prompt asks for it."""
        thinking, message = self.form.thinking, self.conversation.messages[index]
        if index in self.reasoned and thinking.is_closed(prompt):
            raise BadInput(
                f"message {index + 1} has reasoning, but the template's variables turn thinking off. "
                "Remove the reasoning, or that variable from the row or from spec.model.chatTemplateArgs."
            )
        lost = [each for each in self.pieces.get(index, []) if each not in located.spans]
        for piece in lost:
            if (piece.kind, piece.part) != ("reasoning", 0) or not thinking.tags:
                raise self._loss(piece)
        if "tool_calls" in message and not self.form.prints_arguments:
            raise self._loss(self.pieces[index][-1], "tool call's arguments")
        if lost or thinking.stays_open(prompt, response):
            return thinking.before(response, message.get("reasoning_content", ""), prompt)
        return response

    def _loss(self, piece: Piece, kind: str | None = None) -> BadInput:
        what, fix = "the row's tools", f"Change the row, or {OTHER_TEMPLATE} keeps it."
        if piece.message >= 0:
            role = self.conversation.messages[piece.message]["role"]
            what = f"the {kind or piece.kind} of message {piece.message + 1} ({role})"
            if piece.message == 0 and role in ("system", "developer"):
                fix += f" {MERGE_SYSTEM}"
        return BadInput(f"the chat template leaves out {what}. {fix}")


def without_stop(text: str, form: ChatFormat) -> str:
    """Data prepared for another tool may end its responses with the token that the template adds."""
    endings = form.endings
    for mark in (endings.of_answer.closing.strip(), endings.of_answer.stop, endings.of_earlier_answer):
        if mark and text.rstrip().endswith(mark) and any(map(mark.endswith, form.added_tokens)):
            return text.rstrip().removesuffix(mark)
    return text


def _tidied(response: Message, form: ChatFormat) -> Message:
    return form.thinking.with_reasoning_apart(response | {"content": without_stop(response["content"], form)})


def _start_of(index: int, rendering: Rendering) -> int:
    """Of the last message's first piece. Where ids are reused, a result may name its call before that."""
    start = len(rendering.text)
    for piece in reversed(rendering.spans):
        if piece.message != index:
            break
        start = rendering.spans[piece].start
    return start


def _after_header(prompt: Rendering, whole: Rendering, own_start: int) -> str:
    """The response, where the template prints the earlier turns or its header differently once it follows."""
    both = (each for each in reversed(prompt.spans) if each in whole.spans)
    anchor = next((each for each in both if whole.spans[each].end <= own_start), None)
    header = prompt.text[prompt.spans[anchor].end :] if anchor else prompt.text
    start = whole.spans[anchor].end if anchor else 0
    shared = shared_length(header, whole.text[start:own_start])
    if shared < len(header):  # A prompt that ends in <think> does not supply the < of <tool_call>.
        shared = len(_UNFINISHED_TAG.sub("", header[:shared]))
    return whole.text[start + shared :]
