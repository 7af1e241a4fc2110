"""What rows hold that is trained as written, and is seldom meant."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from steadytune.status.data import LISTED_NAMES
from steadytune_trainer.data.rows.messages import Conversation
from steadytune_trainer.data.rows.pairs import Pair
from steadytune_trainer.data.rows.shapes import Content


class SpecialTokens:
    """Finds them in a row's text. One is no oddity where the trainer would have put it too."""

    def __init__(self, tokens: Iterable[str]) -> None:
        self._pattern = re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")

    def within(self, text: str, first: str = "", last: Iterable[str] = ()) -> list[str]:
        text = text.removeprefix(first).rstrip()
        for mark in last:
            text = text.removesuffix(mark)
        return self._pattern.findall(text)


@dataclass
class Oddities:
    counts: Counter[str] = field(default_factory=Counter)
    special_tokens: dict[str, None] = field(default_factory=dict)

    def see(self, content: Content, specials: SpecialTokens, first: str, last: list[str]) -> None:
        """A text may begin with `first`, and a response end with one of `last`."""
        found = specials.within(content, first, last) if isinstance(content, str) else []
        sides = [content.chosen, content.rejected] if isinstance(content, Pair) else [content]
        for side in (each for each in sides if isinstance(each, Conversation)):
            for message in side.messages:
                found += specials.within(message["content"], last=last * (message["role"] == "assistant"))
        self.counts["empty_prompts"] += isinstance(sides[0], Conversation) and sides[0].has_empty_prompt
        self.counts["special_token_rows"] += bool(found)
        self._remember(found)

    def _remember(self, tokens: Iterable[str]) -> None:
        if len(self.special_tokens) < LISTED_NAMES:
            self.special_tokens |= dict.fromkeys(tokens)

    def add(self, other: "Oddities") -> None:
        self.counts.update(other.counts)
        self._remember(other.special_tokens)

    def summarize(self) -> dict[str, Any]:
        """By the names of `DataSummary`'s fields."""
        return dict(self.counts) | {"special_tokens": list(self.special_tokens)}
