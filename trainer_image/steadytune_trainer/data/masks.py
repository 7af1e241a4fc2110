"""Finds the stretches of a rendered conversation that the model must learn to write."""

from dataclasses import dataclass, replace
from itertools import groupby

from steadytune.errors import BadInput
from steadytune_trainer.data.marks import Marked, Piece, Rendering, Span
from steadytune_trainer.data.messages import Conversation
from steadytune_trainer.data.templates import OTHER_TEMPLATE, Template, shared_length


@dataclass(frozen=True)
class Chat:
    text: str
    trained: list[Span]
    """In order, and not overlapping."""


def render_chat(conversation: Conversation, template: Template, *, responses_only: bool) -> Chat:
    conversation = _without_end_marks(conversation, template)
    text = template.render(conversation.messages, conversation.tools)
    bare = _check_nothing_is_dropped(conversation, template)
    if not responses_only:
        return Chat(text, [Span(0, len(text))])
    return Chat(text, _Responses(conversation, template, text, bare).spans())


def _without_end_marks(conversation: Conversation, template: Template) -> Conversation:
    """Data prepared for another tool may end its responses with the token that the template adds."""
    messages = [dict(message) for message in conversation.messages]
    for message in messages:
        for mark in template.end_marks if message["role"] == "assistant" else ():
            if mark in template.special_tokens and message["content"].rstrip().endswith(mark):
                message["content"] = message["content"].rstrip().removesuffix(mark)
    return replace(conversation, messages=messages)


def _check_nothing_is_dropped(conversation: Conversation, template: Template) -> Rendering:
    marked = Marked(conversation, faithful=False)
    rendering = marked.find(template.render(marked.messages, marked.tools))
    for index, kind, _ in (piece for piece in marked.pieces if piece not in rendering.spans):
        what = "the row's tools"
        if index >= 0:
            part = "reasoning or other tagged text" if kind == "tagged text" else kind
            what = f"the {part} of message {index + 1} ({conversation.messages[index]['role']})"
        raise BadInput(f"the chat template leaves out {what}. Change the row, or {OTHER_TEMPLATE} keeps it.")
    return rendering


class _Responses:
    """Text is trained from its first character. A turn with reasoning or tool calls is trained from the
    end of the generation prompt, since the model has to write the syntax around them too.
    """

    def __init__(self, conversation: Conversation, template: Template, text: str, bare: Rendering) -> None:
        self._conversation, self._template, self._text, self._bare = conversation, template, text, bare
        self._marked = Marked(conversation, faithful=True)
        whole = self._render(len(conversation.messages))
        self._spans = whole.spans
        if whole.text != text or len(whole.spans) != len(self._marked.pieces):
            raise BadInput(
                "the chat template rewrites this row's text, so its responses cannot be told from the rest. "
                f"Set spec.data.trainOn to all, or {OTHER_TEMPLATE} prints messages as they are."
            )

    def spans(self) -> list[Span]:
        # A template may print a turn's text after its calls' results, which splits the turn in two.
        runs = [list(run) for _, run in groupby(self._spans, key=lambda piece: piece.message)]
        found = []
        floor = 0
        for position, run in enumerate(runs):
            index = run[0].message
            if self._conversation.messages[index]["role"] != "assistant":
                continue
            limit = self._spans[runs[position + 1][0]].start if runs[position + 1 :] else len(self._text)
            if all(piece.kind == "text" for piece in run):
                start, end = self._text_start(run[0]), self._text_end(run[-1], limit)
            else:
                start = self._prompt_end(run[0], runs[position - 1][-1] if position else None)
                end = self._turn_end(run[-1], limit)
            if index not in self._conversation.untrained:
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
        prompt = self._render(first.message, prompt=True)
        # Compare from the nearest mark on: earlier turns may be printed differently once more follow.
        if previous is None:
            return min(start, shared_length(prompt.text, self._text))
        if previous not in prompt.spans:
            return start
        anchor = self._spans[previous].end
        return anchor + shared_length(prompt.text[prompt.spans[previous].end :], self._text[anchor:start])

    def _turn_end(self, last: Piece, limit: int) -> int:
        """A tool call may have an end token of its own, so see how the turn ends when nothing follows."""
        anchor = self._spans[last].end
        cut = self._render(last.message + 1)
        tail = cut.text[cut.spans[last].end :].rstrip() if last in cut.spans else ""
        shared = anchor + shared_length(tail, self._text[anchor:limit])
        ends = [mark.end() for mark in self._template.end_of_turn.finditer(self._text, anchor, limit)]
        if inside := [end for end in ends if end <= shared]:
            return inside[-1]
        return ends[0] if ends and (not tail or shared < anchor + len(tail)) else shared

    def _render(self, count: int, *, prompt: bool = False) -> Rendering:
        marked = self._marked
        return marked.find(self._template.render(marked.messages[:count], marked.tools, prompt=prompt))


def _space_before(text: str, position: int) -> int:
    return position - len(text[:position].rstrip())
