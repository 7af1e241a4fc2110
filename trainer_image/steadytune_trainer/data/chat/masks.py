"""Finds the stretches of a rendered conversation that the model must learn to write."""

import re
from dataclasses import replace
from itertools import groupby

from steadytune.errors import BadInput
from steadytune_trainer.data.chat.marks import Marked, Piece, Rendering, Span
from steadytune_trainer.data.chat.templates import MERGE_SYSTEM, OTHER_TEMPLATE, Template, shared_length
from steadytune_trainer.data.rows.messages import Conversation

_UNFINISHED_TAG = re.compile(r"[<\[][^\s<>\[\]]*\Z")


class Chat:
    """A conversation as text, checked to have lost nothing on its way through the template."""

    def __init__(self, conversation: Conversation, template: Template) -> None:
        self.conversation, self.template = _without_end_marks(conversation, template), template
        self.text = template.render(self.conversation.messages, conversation.tools)
        self.marked = Marked(self.conversation, faithful=False)
        self.bare = _render(self.marked, template)
        self.omitted = [piece for piece in self.marked.pieces if piece not in self.bare.spans]
        """Reasoning that the template prints only while its turn is the last, as Qwen3's does."""
        if self.omitted:
            self._refuse_losses()

    def responses(self, until: int) -> list[Span]:
        """The trained stretches, in order. Turns that lie wholly past `until` may be left out."""
        return _Responses(self).spans(until)

    def _refuse_losses(self) -> None:
        lost = next((piece for piece in self.omitted if piece.kind != "reasoning"), None)
        if lost is None:
            last = self.omitted[-1]
            if last in _render(self.marked, self.template, last.message + 1).spans:
                return
            lost = last
        what, fix = "the row's tools", f"Change the row, or {OTHER_TEMPLATE} keeps it."
        if lost.message >= 0:
            role = self.conversation.messages[lost.message]["role"]
            what = f"the {lost.kind} of message {lost.message + 1} ({role})"
            fix += f" {MERGE_SYSTEM}" if lost.message == 0 and role in ("system", "developer") else ""
        raise BadInput(f"the chat template leaves out {what}. {fix}")


def _render(
    marked: Marked, template: Template, count: int | None = None, *, prompt: bool = False
) -> Rendering:
    return marked.find(template.render(marked.messages[:count], marked.tools, prompt=prompt))


def _without_end_marks(conversation: Conversation, template: Template) -> Conversation:
    """Data prepared for another tool may end its responses with the token that the template adds."""
    marks = [mark for mark in template.end_marks if mark in template.special_tokens]
    if not any(mark in message["content"] for message in conversation.messages for mark in marks):
        return conversation
    messages = [dict(message) for message in conversation.messages]
    for message in messages:
        for mark in marks if message["role"] == "assistant" else ():
            if message["content"].rstrip().endswith(mark):
                message["content"] = message["content"].rstrip().removesuffix(mark)
    return replace(conversation, messages=messages)


class _Responses:
    """Text is trained from its first character. A turn with reasoning or tool calls is trained from the
    end of the generation prompt, since the model has to write the syntax around them too.
    """

    def __init__(self, chat: Chat) -> None:
        self._conversation, self._template = chat.conversation, chat.template
        self._text, self._bare = chat.text, chat.bare
        self._marked, whole = chat.marked, chat.bare
        # Most rows come out the same with every mark in them, which spares a rendering.
        if whole.text != chat.text or any("tool_calls" in message for message in chat.conversation.messages):
            self._marked = Marked(chat.conversation, faithful=True)
            whole = _render(self._marked, chat.template)
        self._spans = whole.spans
        if whole.text != chat.text or len(whole.spans) + len(chat.omitted) != len(self._marked.pieces):
            raise BadInput(
                "the chat template rewrites this row's text, so its responses cannot be told from the rest. "
                f"Set spec.data.trainOn to all, or {OTHER_TEMPLATE} prints messages as they are."
            )

    def spans(self, until: int) -> list[Span]:
        # A template may print a turn's text after its calls' results, which splits the turn in two.
        runs = [list(run) for _, run in groupby(self._spans, key=lambda piece: piece.message)]
        found = []
        floor = 0
        for position, run in enumerate(runs):
            index = run[0].message
            if floor > until:
                break
            if index < 0 or self._conversation.messages[index]["role"] != "assistant":
                continue
            limit = self._spans[runs[position + 1][0]].start if position + 1 < len(runs) else len(self._text)
            if all(piece.kind == "text" for piece in run):
                start, end = self._text_start(run[0]), self._text_end(run[-1], limit)
            else:
                start = self._prompt_end(run[0], runs[position - 1][-1] if position else None)
                end = self._turn_end(run[-1], limit)
            if self._conversation.trains(index):
                found.append(Span(max(start, floor), end))
            floor = end
        return found

    def _text_start(self, piece: Piece) -> int:
        """Takes in the leading space that came from the response, but not the template's own."""
        start = self._spans[piece].start
        own = _space_before(self._bare.text, self._bare.spans[piece].start)
        return start - max(0, _space_before(self._text, start) - own)

    def _text_end(self, piece: Piece, limit: int) -> int:
        end = self._spans[piece].end
        if mark := self._template.end_of_turn.match(self._text, end, limit):
            return mark.end()
        return end

    def _prompt_end(self, first: Piece, previous: Piece | None) -> int:
        start = self._spans[first].start
        if first.message == 0:
            return start
        prompt = _render(self._marked, self._template, first.message, prompt=True)
        # Compare from the nearest mark on: earlier turns may be printed differently once more follow.
        if previous and previous not in prompt.spans:
            return start
        anchor = self._spans[previous].end if previous else 0
        header = prompt.text[prompt.spans[previous].end :] if previous else prompt.text
        shared = shared_length(header, self._text[anchor:start])
        if shared < len(header):  # A prompt that ends in <think> does not supply the < of <tool_call>.
            shared = len(_UNFINISHED_TAG.sub("", header[:shared]))
        return anchor + shared

    def _turn_end(self, last: Piece, limit: int) -> int:
        """A tool call may have an end token of its own, so see how the turn ends when nothing follows."""
        anchor = self._spans[last].end
        cut = _render(self._marked, self._template, last.message + 1)
        tail = cut.text[cut.spans[last].end :].rstrip() if last in cut.spans else ""
        shared = anchor + shared_length(tail, self._text[anchor:limit])
        ends = [mark.end() for mark in self._template.end_of_turn.finditer(self._text, anchor, limit)]
        if inside := [end for end in ends if end <= shared]:
            return inside[-1]
        return ends[0] if ends and (not tail or shared < anchor + len(tail)) else shared


def _space_before(text: str, position: int) -> int:
    start = position
    while start and text[start - 1].isspace():
        start -= 1
    return position - start
