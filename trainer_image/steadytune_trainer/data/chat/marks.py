"""Follows each piece of a conversation through a chat template, by putting marks around it.

Searching the rendered text for a response fails when the response also occurs in the prompt, or
when the template trims or escapes it. Rendering turn by turn fails when a turn depends on what
follows it. Marks survive both, and a missing one shows that the template dropped something.
"""

import re
from bisect import bisect_left
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

from steadytune_trainer.data.rows.messages import Conversation, Message

# No letters and nothing that JSON or HTML escapes, so that no filter of a template changes a mark.
_STEM = "^~73915~"
_MARK = re.compile(re.escape(_STEM) + r"(\d+)([()])")
# Templates look for these and take messages apart at them, so they stay outside the marks.
_TAGS = re.compile(r"(</?think>|</?tool_response>)")

Kind = Literal["text", "tagged text", "reasoning", "tool call", "tool call's arguments", "tools"]


class Piece(NamedTuple):
    message: int
    """Index of its message; -1 for the tool definitions."""
    kind: Kind
    part: int


class Span(NamedTuple):
    start: int
    end: int


@dataclass(frozen=True)
class Rendering:
    text: str
    """Without the marks."""
    spans: dict[Piece, Span]
    """Where each piece first appears, in the order of the text."""


class Marked:
    """A copy of a conversation with marks in it.

    With `faithful`, marks go only where they should not change what the template does. Without,
    they go on all that must not be lost, and the space around each text is left out.
    """

    def __init__(self, conversation: Conversation, *, faithful: bool) -> None:
        self._faithful = faithful
        self.pieces: list[Piece] = []
        self.messages = [self._message(index, message) for index, message in enumerate(conversation.messages)]
        self.tools = [tool if faithful else self._tool(i, tool) for i, tool in enumerate(conversation.tools)]

    @cached_property
    def _asked(self) -> list[Piece]:
        return [p for p in self.pieces if p.message >= 0 and self.messages[p.message]["role"] == "user"]

    def find(self, rendered: str) -> Rendering:
        starts: dict[Piece, int] = {}
        spans: dict[Piece, Span] = {}
        removed = 0
        for mark in _MARK.finditer(rendered):
            position = mark.start() - removed
            removed += len(mark[0])
            if int(mark[1]) >= len(self.pieces):
                continue
            piece = self.pieces[int(mark[1])]
            if mark[2] == "(":
                if not self._is_echo(piece, spans):
                    starts.setdefault(piece, position)
            elif piece in starts:
                spans.setdefault(piece, Span(starts[piece], position))
        return Rendering(_MARK.sub("", rendered), spans)

    def _is_echo(self, piece: Piece, seen: dict[Piece, Span]) -> bool:
        """Templates name a result by its call's id. Where ids are reused, that can be a later call."""
        if not self._faithful or piece.kind != "tool call":
            return False
        asked = bisect_left(self._asked, piece.message, key=lambda other: other.message)
        return asked > 0 and self._asked[asked - 1] not in seen

    def _message(self, index: int, message: Message) -> Message:
        # Some templates read switches such as /no_think out of the system message.
        if self._faithful and message["role"] == "system":
            return message
        marked = dict(message)
        if message.get("reasoning_content", "").strip():
            marked["reasoning_content"] = self._wrap(
                message["reasoning_content"], Piece(index, "reasoning", 0)
            )
        if calls := message.get("tool_calls"):
            marked["tool_calls"] = [self._call(index, part, call) for part, call in enumerate(calls)]
        parts = _TAGS.split(message["content"])
        kind: Kind = "text" if len(parts) == 1 else "tagged text"
        filled = [part for part in range(0, len(parts), 2) if parts[part].strip()]
        if not filled and not calls and message["role"] == "assistant":
            filled = [len(parts) - 1]  # An empty response still has an end token to find.
        thoughts = range(0)
        if message["role"] == "assistant" and "</think>" in parts:
            thoughts = range(parts.index("<think>") if "<think>" in parts else 0, parts.index("</think>"))
        for part in filled:
            # Parts count from 1 here, as 0 is the message's own field for reasoning.
            piece = Piece(index, "reasoning", part + 1) if part in thoughts else Piece(index, kind, part)
            parts[part] = self._wrap(parts[part], piece)
        return marked | {"content": "".join(parts)}

    def _call(self, index: int, part: int, call: dict[str, Any]) -> dict[str, Any]:
        name = self._wrap(call["function"]["name"], Piece(index, "tool call", part))
        arguments = call["function"]["arguments"]
        if arguments and not self._faithful:
            arguments = arguments | {"marked": self._wrap("", Piece(index, "tool call's arguments", part))}
        return call | {"function": {"name": name, "arguments": arguments}}

    def _tool(self, part: int, tool: dict[str, Any]) -> dict[str, Any]:
        function = tool.get("function", tool)
        marked: dict[str, Any] = function | {"name": self._wrap(function["name"], Piece(-1, "tools", part))}
        return tool | {"function": marked} if "function" in tool else marked

    def _wrap(self, text: str, piece: Piece) -> str:
        """The marks go inside the text's outer space, which the template may want to trim."""
        number = len(self.pieces)
        self.pieces.append(piece)
        core = text.strip()
        marked = f"{_STEM}{number}({core}{_STEM}{number})"
        return text.replace(core, marked, 1) if self._faithful else marked
