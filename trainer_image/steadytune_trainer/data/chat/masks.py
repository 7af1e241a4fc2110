"""Makes of a conversation as few texts as hold each of its responses behind the prompt that inference gives.

The last response's exchange is the first text. It takes in each earlier response that it holds, and the last
of those that are left gives the next text. Most conversations need only one.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

from steadytune_trainer.data.chat.exchanges import Chat, Exchange
from steadytune_trainer.data.chat.marks import Span
from steadytune_trainer.data.chat.templates import RefusedRow


@dataclass
class Masked:
    text: str
    responses: list[Span]
    """Those that this text trains, in order."""
    elsewhere: dict[int, Span] = field(default_factory=dict)
    """By their index, the responses that a later text trains, with the template's text around them."""


class Texts:
    """Gives the longest first."""

    def __init__(self, chat: Chat) -> None:
        self._chat = chat
        count = len(chat.conversation.messages)
        self._left = list(filter(chat.conversation.trains, range(count)))

    def __iter__(self) -> Iterator[Masked]:
        chat, is_first = self._chat, True
        if not self._left:
            chat.refuse_losses(chat.locate(None, chat.args), before=len(chat.conversation.messages))
            yield Masked(chat.render(None, chat.args), [])
        while self._left:
            with chat.form.limits:
                masked = self._next(is_first)
            yield masked
            is_first = False

    def _next(self, is_first: bool) -> Masked:
        last = self._left.pop()
        exchange = self._chat.exchange(last)
        text, host = exchange.prompt + exchange.response, _Host(self._chat, last, exchange)
        places = {index: host.place(index) for index in self._left}
        self._left = [index for index, place in places.items() if not place]
        responses = [*filter(None, places.values()), Span(len(exchange.prompt), len(text))]
        elsewhere = {index: span for index in self._left if (span := host.surroundings(index))}
        whole = self._with_trailing_turns(last, text) if is_first else None
        return Masked(whole or text + exchange.trailer, responses, elsewhere)

    def skip(self, responses: set[int]) -> None:
        """Spares the work on responses that would be cut off."""
        self._left = [index for index in self._left if index not in responses]

    def _with_trailing_turns(self, last: int, text: str) -> str | None:
        if last + 1 == len(self._chat.conversation.messages):
            return None
        whole = self._chat.render(None, self._chat.args_for(last))
        return whole if whole.startswith(text) else None


class _Sighting(NamedTuple):
    """Where the marks have found a response."""

    start: int
    end: int
    surroundings: Span
    """From the piece before it to the piece after it."""


class _Host:
    """Finds earlier responses in the prompt of a later one.

    Rendering the prompt of each would take time in the square of the turns. So the template judges the first
    response of each sort, and the others of that sort are found by their marks.
    """

    def __init__(self, chat: Chat, index: int, exchange: Exchange) -> None:
        self._chat, self._index, self._text, self._history = chat, index, exchange.prompt, exchange.history
        self._openings: dict[object, str | None] = {}
        """By sort, what a response has before its first piece. None if such a response is not held."""

    def place(self, index: int) -> Span | None:
        """Where the response is, if the text has all of it between its own prompt and a stop."""
        if any(each not in self._history.spans for each in self._chat.pieces.get(index, [])):
            return None
        sighting = self._sightings.get(index)
        if not sighting:
            return self._place_by_rendering(index)
        end, sort = self._end(index, sighting), self._sort(index)
        if sort in self._openings:
            opening = self._openings[sort]
            if opening is None:
                return None
            if end and self._text.endswith(opening, 0, sighting.start):
                return Span(sighting.start - len(opening), end)
        place = self._place_before(index, sighting, end) if end else self._place_by_rendering(index)
        self._openings.setdefault(sort, self._text[place.start : sighting.start] if place else None)
        return place

    def surroundings(self, index: int) -> Span | None:
        sighting = self._sightings.get(index)
        return sighting.surroundings if sighting else None

    @cached_property
    def _sightings(self) -> dict[int, _Sighting]:
        """Of the messages that are printed in one stretch and in their turn."""
        spans = self._history.spans
        if not self._history.text.startswith(self._text):  # The marks have changed what the template does.
            return {}
        by_message = groupby(spans, lambda piece: piece.message)
        runs = [(index, [spans[each] for each in run]) for index, run in by_message]
        runs = [(-1, [Span(0, 0)]), *runs, (self._index + 1, [Span(len(self._text), len(self._text))])]
        found: dict[int, _Sighting | None] = {}
        for (before, earlier), (index, own), (after, later) in zip(runs, runs[1:], runs[2:], strict=False):
            around = Span(earlier[-1].end, min(later[0].start, len(self._text)))
            is_plain = before < index < after and index not in found
            found[index] = _Sighting(own[0].start, own[-1].end, around) if is_plain else None
        return {index: sighting for index, sighting in found.items() if sighting}

    @cached_property
    def _first_losses(self) -> dict[int, int]:
        """By task, the first message that the text does not have whole."""
        lost = (
            each.message for each in reversed(self._chat.marked.pieces) if each not in self._history.spans
        )
        return {self._chat.tasks[index]: index for index in lost}

    def _sort(self, index: int) -> object:
        """All that a template is known to go by, when it prints a response or the turns before it."""
        chat, task = self._chat, self._chat.tasks[index]
        pieces = dict.fromkeys((each.kind, min(each.part, 2), each.space) for each in chat.pieces[index])
        return (
            tuple(pieces),
            tuple(each["role"] for each in chat.conversation.messages[max(0, index - 1) : index + 2]),
            chat.thinks(index),
            task == chat.tasks[self._index],
            task == chat.tasks[min(index, self._first_response)],
            self._first_losses.get(task, index) < index,
        )

    @cached_property
    def _first_response(self) -> int:
        return [each["role"] for each in self._chat.conversation.messages].index("assistant")

    def _end(self, index: int, sighting: _Sighting) -> int | None:
        """Behind the token at which generation stops, if that is plain to see."""
        endings, limit = self._chat.form.endings, sighting.surroundings.end
        if not (calls := self._chat.conversation.messages[index].get("tool_calls")):
            found = endings.after_text.match(self._text, sighting.end, limit)
            return found.end() if found else None
        stop = endings.of_earlier_call
        if not stop or stop in str(calls):
            return None
        position = self._text.find(stop, sighting.end, limit)
        return position + len(stop) if position >= 0 else None

    def _place_before(self, index: int, sighting: _Sighting, end: int) -> Span | None:
        chat = self._chat
        choices = [chat.args_for(index)]
        if not chat.reasoned and choices[0] != chat.args:
            # Where nobody thinks, the prompt that a server gives by default will do too.
            tags, header = chat.form.thinking.tags, self._text[sighting.surroundings.start : sighting.start]
            choices.insert(1 if tags and tags.closing in header else 0, chat.args)
        for args in choices:
            prompt = chat.prompt(index, args)
            if prompt is None:
                return Span(sighting.start, end)
            follows = len(prompt) <= sighting.start and self._text.startswith(prompt)
            if follows and not chat.form.thinking.stays_open(prompt, self._text[len(prompt) : end]):
                return Span(len(prompt), end)
        return None

    def _place_by_rendering(self, index: int) -> Span | None:
        with suppress(RefusedRow):  # If it matters, it is raised when the response gets a text of its own.
            exchange = self._chat.exchange(index)
            text = exchange.prompt + exchange.response
            if self._text.startswith(text):
                return Span(len(exchange.prompt), len(text))
        return None
