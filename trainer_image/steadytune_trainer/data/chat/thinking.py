"""How a template turns thinking on and off, and between which tags its model thinks."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple, Self

from steadytune_trainer.data.chat import probes
from steadytune_trainer.data.chat.probes import RenderProbe
from steadytune_trainer.data.chat.templates import Args
from steadytune_trainer.data.rows.turns import Message


class Tags(NamedTuple):
    opening: str
    closing: str
    spaced: tuple[str, str, str] = ("", "", "")
    """The space that models write after the opening, before the closing, and after it."""


class Switch(NamedTuple):
    variable: str
    on: object
    off: object


TAGS = (
    Tags("<think>", "</think>", ("\n", "\n", "\n\n")),
    Tags("<|channel>thought", "<channel|>", ("\n", "\n", "")),
    Tags("[THINK]", "[/THINK]"),
)
_FLAGS = (Switch("enable_thinking", True, False), Switch("thinking", True, False))
# It is a switch only where its default is off. Elsewhere it says how long to think.
_EFFORT = Switch("reasoning_effort", "high", "none")
SWITCH_VARIABLES = {each.variable for each in (*_FLAGS, _EFFORT)}


@dataclass(frozen=True)
class Thinking:
    switch: Switch | None
    default: bool | None
    """Where the switch stands if nobody sets it. None if that differs from both."""
    opens_by_default: bool
    """Whether the prompt then ends with the opening tag."""
    rewrites_history: bool
    """Whether the switch changes more than the end of the prompt, as by a word in the system message."""
    tags: Tags | None
    keeps_inline: bool
    """Whether the template prints reasoning only where it is part of a message's text."""

    @classmethod
    def learn(cls, probe: RenderProbe, variables: Collection[str]) -> Self:
        switch, usual = _switch_of(probe, variables), probe(probes.QUESTION, prompt=True)
        on, off = ({switch.variable: value} for value in switch[1:]) if switch else ({}, {})
        prompts = {
            state: probe(probes.QUESTION, args=args, prompt=True)
            for state, args in ((True, on), (False, off))
        }
        history = probes.QUESTION, probes.ANSWER, probes.NEXT_QUESTION
        answer = probe(probes.QUESTION, probes.REASONED_ANSWER, args=on)
        call = probe(probes.QUESTION, probes.REASONED_CALL, args=on)
        # Only what follows the question counts, as a system message may speak of tags.
        seen = "".join(each.partition(probes.ASKED)[2] for each in (*prompts.values(), answer, call))
        tags = next((each for each in TAGS if each.opening in seen or each.closing in seen), None)
        inline = f"{tags.opening}{probes.THOUGHT}{tags.closing}{probes.ANSWERED}" if tags else ""
        prints_inline = probes.THOUGHT in probe(probes.QUESTION, probes.ANSWER | {"content": inline}, args=on)
        return cls(
            switch=switch,
            default=next((state for state, text in prompts.items() if text == usual), None),
            opens_by_default=bool(tags and usual.rstrip().endswith(tags.opening)),
            rewrites_history=probe(*history, args=on) != probe(*history, args=off),
            tags=tags,
            keeps_inline=prints_inline and probes.THOUGHT not in answer,
        )

    def is_set_by(self, args: Args) -> bool:
        return any(each.variable in args for each in (*_FLAGS, self.switch) if each)

    def turned(self, args: Args, *, on: bool) -> Args:
        """Sets the switch, unless the job or the row has."""
        if not self.switch or self.is_set_by(args) or on == self.default:
            return args
        return {**args, self.switch.variable: self.switch.on if on else self.switch.off}

    def with_reasoning_apart(self, message: Message) -> Message:
        """Moves the reasoning that a response begins with to the key where the template looks for it."""
        if not self.tags or self.keeps_inline or "reasoning_content" in message:
            return message
        reasoning, closed, text = message["content"].partition(self.tags.closing)
        reasoning = reasoning.lstrip().removeprefix(self.tags.opening)
        if not closed or self.tags.opening in reasoning:
            return message
        apart = {"reasoning_content": reasoning.strip("\n")} if reasoning.strip() else {}
        return message | apart | {"content": text.lstrip("\n")}

    def is_open(self, prompt: str) -> bool:
        """Whether the prompt has begun the model's reasoning for it."""
        return bool(self.tags and prompt.rstrip().endswith(self.tags.opening))

    def stays_open(self, prompt: str, response: str) -> bool:
        """Whether the response would be taken for reasoning."""
        return bool(self.tags and self.is_open(prompt) and self.tags.closing not in response)

    def is_closed(self, prompt: str) -> bool:
        return bool(self.tags and prompt.rstrip().endswith(self.tags.closing))

    def before(self, response: str, reasoning: str, prompt: str) -> str:
        """Puts reasoning that the template has not printed where the model would write it."""
        assert self.tags
        opening, closing, (after_opening, before_closing, after_closing) = self.tags
        text = response.lstrip().removeprefix(opening).lstrip()
        text = text.removeprefix(closing).lstrip() if text.startswith(closing) else response
        if self.is_open(prompt):
            opening = after_opening = ""
            if not prompt.endswith("\n"):
                before_closing = after_closing = ""
        return f"{opening}{after_opening}{reasoning.strip()}{before_closing}{closing}{after_closing}{text}"


def reasons(message: Message) -> bool:
    """Whether a response has reasoning, under its own key or at the start of its text."""
    if message.get("reasoning_content", "").strip():
        return True
    for tags in TAGS:
        inside, closed, _ = message["content"].partition(tags.closing)
        if closed and inside.replace(tags.opening, "").strip():
            return True
    return False


def _switch_of(probe: RenderProbe, variables: Collection[str]) -> Switch | None:
    for switch in (each for each in (*_FLAGS, _EFFORT) if each.variable in variables):
        on, off = (probe(probes.QUESTION, args={switch.variable: each}, prompt=True) for each in switch[1:])
        if on and off and on != off and (switch != _EFFORT or off == probe(probes.QUESTION, prompt=True)):
            return switch
    return None
