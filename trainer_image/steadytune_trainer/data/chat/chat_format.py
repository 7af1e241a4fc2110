"""A model's chat template, with all that has been learnt of it by trying it."""

from collections.abc import Collection
from datetime import datetime
from functools import cached_property

from transformers import PreTrainedTokenizerBase

from steadytune.errors import BadInput, did_you_mean
from steadytune_trainer.data.chat import probes
from steadytune_trainer.data.chat.dialect import Dialect
from steadytune_trainer.data.chat.endings import Endings
from steadytune_trainer.data.chat.probes import RenderProbe
from steadytune_trainer.data.chat.templates import Args, RefusedRow, Template
from steadytune_trainer.data.chat.thinking import SWITCH_VARIABLES, Thinking
from steadytune_trainer.data.rows.tools import Tool
from steadytune_trainer.data.rows.turns import Message


class ChatFormat:
    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, now: datetime, args: Args, stop_tokens: Collection[int]
    ) -> None:
        """`args` are the job's, and `stop_tokens` those of the model's generation settings."""
        self._tokenizer, self._stop_tokens = tokenizer, stop_tokens
        self._template, self.args = Template(tokenizer, now), args
        self.limits = self._template.limits

    @property
    def variables(self) -> frozenset[str]:
        return self._template.variables

    def check_args(self, args: Args) -> None:
        if name := next((each for each in args if each not in self.variables), None):
            hint = (
                did_you_mean(name, self.variables) if self.variables else "It has none, so remove the field."
            )
            raise BadInput(f"spec.model.chatTemplateArgs: the chat template has no variable {name}. {hint}")

    def render(self, messages: list[Message], tools: list[Tool], args: Args, *, prompt: bool = False) -> str:
        return self._template.render(self.dialect.write(messages), tools, args, prompt=prompt)

    @cached_property
    def dialect(self) -> Dialect:
        return Dialect.learn(self._probe_in)

    @cached_property
    def thinking(self) -> Thinking:
        return Thinking.learn(self._probe_in(self.dialect), self.variables)

    @cached_property
    def endings(self) -> Endings:
        return Endings.learn(self._probe_in(self.dialect), self._tokenizer, self._stop_tokens)

    @cached_property
    def prints_arguments(self) -> bool:
        return probes.ARGUMENT in self._probe_in(self.dialect)(probes.QUESTION, probes.CALL)

    @cached_property
    def added_tokens(self) -> frozenset[str]:
        return frozenset(token.content for token in self._tokenizer.added_tokens_decoder.values())

    @cached_property
    def prompt_ends(self) -> list[str]:
        """What may follow a question in a prompt, the longest first. Ordinary text does not count."""
        probe = self._probe_in(self.dialect)
        settings = [{}, *(self.thinking.turned({}, on=state) for state in (True, False))]
        ends = {
            probe(probes.QUESTION, args=each, prompt=True).partition(probes.ASKED)[2] for each in settings
        }
        marked = (end for end in ends if any(token in end for token in self.added_tokens))
        return sorted(marked, key=lambda end: (-len(end), end))

    def _probe_in(self, dialect: Dialect) -> RenderProbe:
        def probe(*messages: Message, args: Args | None = None, prompt: bool = False) -> str:
            tools = probes.TOOLS if any("tool_calls" in each for each in messages) else []
            usual = {name: value for name, value in self.args.items() if name not in SWITCH_VARIABLES}
            try:
                return self._template.render(
                    dialect.write(list(messages)), tools, {**usual, **(args or {})}, prompt=prompt
                )
            except RefusedRow:
                return ""

        return probe
