"""Runs a chat template, as a server would, within limits on its time and its output."""

import re
from collections.abc import Mapping
from datetime import datetime
from functools import cached_property, lru_cache
from typing import Any

import jinja2
from jinja2 import meta, nodes
from jinja2.sandbox import SandboxedEnvironment
from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_template_utils import _compile_jinja_template

from steadytune.errors import BadInput
from steadytune.text import shorten
from steadytune_trainer.data.chat.limits import Limits, Runaway
from steadytune_trainer.data.rows.tools import Tool
from steadytune_trainer.data.rows.turns import Message

Args = Mapping[str, Any]
"""A template's variables, beside the messages and the tools."""

OTHER_TEMPLATE = "set spec.model.chatTemplate to a template that"
MERGE_SYSTEM = "If it has no system turn, set spec.data.mergeSystem to true."
# A rendering may be this long, or so many times as long as its row.
MOST_ADDED_CHARACTERS, MOST_GROWTH = 200_000, 10
_GIVEN_BY_TRANSFORMERS = re.compile(
    r"messages|tools|add_generation_prompt|raise_exception|strftime_now|(bos|eos|pad|unk|sep|cls|mask)_token"
)
_GENERATION_TAG = re.compile(r"{%-?\s*(end)?generation\s*-?%}")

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


class RefusedRow(BadInput):
    """The template has raised an error."""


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
        self._usual = {**tokenizer.special_tokens_map, "documents": None}
        self.limits = Limits()

    @cached_property
    def variables(self) -> frozenset[str]:
        """The names of those that a caller may set."""
        names = (name for source in set(self._sources.values()) for name in _variables_of(source))
        return frozenset(name for name in names if not _GIVEN_BY_TRANSFORMERS.fullmatch(name))

    @cached_property
    def _sources(self) -> dict[bool, str]:
        """By whether a row has tools, for which some models have a second template."""
        sources = dict.fromkeys((False, True), built_in_template(self._tokenizer))
        if self._tokenizer.chat_template:
            sources[False] = self._tokenizer.get_chat_template()
            sources[True] = self._tokenizer.get_chat_template(tools=[{}])
        return {has_tools: _with_clock_stopped(source, self._now) for has_tools, source in sources.items()}

    def render(self, messages: list[Message], tools: list[Tool], args: Args, *, prompt: bool = False) -> str:
        """The conversation as text. With `prompt`, it ends where the model would begin to answer."""
        own = {name: value for name, value in args.items() if name in self.variables}
        given = {"messages": messages, "tools": tools or None, "add_generation_prompt": prompt}
        with self.limits:
            try:
                text = _compiled(self._sources[bool(tools)]).render(self._usual | own | given)
            except MemoryError:
                raise
            except Exception as error:  # A template is a program, and can raise anything.
                fix = f"Change the row, or {OTHER_TEMPLATE} accepts it."
                if messages and messages[0]["role"] in ("system", "developer"):
                    fix += f" {MERGE_SYSTEM}"
                reason = shorten(str(error), 300)
                raise RefusedRow(f"the chat template fails on this row ({reason}). {fix}") from None
            if len(text) > MOST_ADDED_CHARACTERS and len(text) > MOST_GROWTH * len(str([given, own])):
                raise Runaway(f"it writes {len(text):,} characters")
        return text


@lru_cache
def _compiled(source: str) -> jinja2.Template:
    """As `apply_chat_template` runs it, in a third of the time. That copies each conversation three times,
    and its sandbox judges an attribute anew at each use, although the verdict goes by the type alone.
    """
    environment: SandboxedEnvironment = _compile_jinja_template(source).environment.overlay()
    judge, verdicts = environment.is_safe_attribute, dict[tuple[type, str], bool]()

    def is_safe_attribute(owner: Any, name: str, value: Any) -> bool:
        if (key := (type(owner), name)) not in verdicts:
            verdicts[key] = judge(owner, name, value)
        return verdicts[key]

    environment.is_safe_attribute = is_safe_attribute  # type: ignore[method-assign,assignment]
    template = environment.from_string(source)
    template.globals = dict(template.globals)  # Each rendering copies them, which is slow for a ChainMap.
    return template


def _variables_of(source: str) -> set[str]:
    try:
        environment = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"])
        tree = environment.parse(_GENERATION_TAG.sub("", source))
        undeclared = meta.find_undeclared_variables(tree)
    except (jinja2.TemplateError, RecursionError):
        return set()  # Its first rendering says what is wrong.
    # Jinja also lists what a template sets for itself in a branch. A caller's variable has a default.
    own = {each.name for each in tree.find_all(nodes.Name) if each.ctx == "store"}
    for each in tree.find_all((nodes.Test, nodes.Filter)):
        if each.name in ("defined", "undefined", "default", "d") and isinstance(each.node, nodes.Name):
            own.discard(each.node.name)
    return undeclared - own


def _with_clock_stopped(source: str, now: datetime) -> str:
    """transformers hands no function to a template, so a macro takes the place of `strftime_now`."""
    if "strftime_now" not in source:
        return source
    codes = sorted(set(re.findall("%[-_0^]?[A-Za-z]", source)))
    filters = "".join(f" | replace({code!r}, {now.strftime(code)!r})" for code in codes)
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n" + source
