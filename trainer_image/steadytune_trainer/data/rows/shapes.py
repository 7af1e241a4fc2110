"""Reads a row as a conversation or as plain text, and knows which of its fields that leaves unused."""

import json
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from typing import Any, Literal

from steadytune import spec
from steadytune.data_summary import LISTED_NAMES
from steadytune.errors import BadInput, did_you_mean
from steadytune.text import printable
from steadytune_trainer.data.readers.values import as_text, brief, decoded, folded
from steadytune_trainer.data.rows.messages import (
    Conversation,
    begins_with_response,
    looks_like_turns,
    read_conversation,
)
from steadytune_trainer.data.rows.pairs import Pair

Row = dict[str, Any]
Fields = dict[str, str]
"""A field's name by what it holds, as in `spec.data.columns`."""
Kind = Literal["chat messages", "ShareGPT", "Alpaca", "prompt/completion", "plain text", "preference pairs"]
Content = Conversation | Pair | str

_MOST_OFFERS, _LONGEST_OFFERED = 4, 100
_REQUIRED = ("messages", "prompt", "completion", "text", "chosen", "rejected")
# A response that depends on one of these would be trained as if it followed from the prompt alone.
_PART_OF_THE_PROMPT = {
    *("system", "system_prompt", "instruction", "input", "context", "passage", "history"),
    *("choices", "options", "documents", "functions", "image", "images", "chat_template_kwargs"),
}


@dataclass(frozen=True)
class Shape:
    kind: Kind
    fields: tuple[tuple[str, str], ...]
    detected: bool
    extra: tuple[str, ...] = ()
    """`spec.data.extraFields`."""

    def describe(self) -> str:
        names = [name for _, name in self.fields]
        if all(role == folded(name) for role, name in self.fields):
            return self.kind
        return f"{self.kind} from {' and '.join(names)}"

    def read(self, row: Row) -> Content:
        found, unused = _lay_out(self, tuple(row))
        for name in unused if self.detected else ():
            if row[name] and folded(name) in _PART_OF_THE_PROMPT:
                raise self._lost_text(row, name)
        if "text" in found:
            return _text(row, found["text"])
        system, tools, functions = (row.get(found.get(role, "")) for role in ("system", "tools", "functions"))
        system = _text(row, found["system"]) if "system" in found and system is not None else ""

        def conversation(turns: object, context: int) -> Conversation:
            return read_conversation(turns, tools, functions, system=system, context=context)

        if found.keys() == {"chosen", "rejected"} and self.is_bare(row):
            return Pair.of_texts(_text(row, found["chosen"]), _text(row, found["rejected"]))
        if "chosen" in found:
            return Pair.of(*(conversation(*_side(row, found, side)) for side in ("chosen", "rejected")))
        if "messages" in found:
            return conversation(decoded(row[found["messages"]]), 0)
        return conversation(*_exchange(row, found))

    def read_extra(self, row: Row) -> dict[str, object]:
        """A text that is JSON, such as a number, gives its value. So a table gives what JSON does."""
        found: dict[str, object] = {}
        for name in self.extra:
            if (actual := field_named(name, row)) is None or row[actual] in (None, ""):
                raise BadInput(f"the row has no {name}, which spec.data.extraFields names. Give it a value.")
            found[name] = decoded(row[actual])
        return found

    def is_bare(self, row: Row) -> bool:
        """Whether the row is just two texts, which a model without a chat template takes as they are."""
        found, _ = _lay_out(self, tuple(row))
        values = [row[name] for name in found.values()]
        if "chosen" in found and any(isinstance(each, dict) or looks_like_turns(each) for each in values):
            return False
        return (
            self.kind in ("prompt/completion", "preference pairs")
            and found.keys() <= {"prompt", "completion", "chosen", "rejected", "input"}
            and not any(isinstance(each, list) for each in values)
        )

    def unused(self, row: Row, content: Content) -> Iterable[str]:
        """The fields that `read` passed over when it made `content`."""
        found, unused = _lay_out(self, tuple(row))
        if not isinstance(content, Conversation) or not content.unused_keys:
            return unused
        return [*unused, *(f"{found.get('messages', 'messages')}[].{key}" for key in content.unused_keys)]

    def _lost_text(self, row: Row, name: str) -> BadInput:
        """The lines keep what was detected beside the main fields, such as a system message."""
        found, _ = _lay_out(self, tuple(row))
        fields = {role: each for role, each in found.items() if role in spec.Columns.model_fields}
        fix = f"Write it into the {'prompt' if 'prompt' in fields else 'messages'} as text"
        role = "system" if folded(name).startswith("system") else "input"
        if role not in fields and (line := offer(row, [fields | {role: name}])):
            fix = f"To add it to the prompt, write {line}"
        if line := offer(row, [fields]):
            fix += f"; or, to train without it, confirm that in spec.data.columns: {line}"
        return BadInput(f"the field {name} looks like part of the prompt, but would not be read. {fix}")


def offer(row: Row, candidates: Iterable[Fields]) -> str:
    """The lines for those of the first candidates that read this row. It is empty if none does."""

    def reads(fields: Fields) -> bool:
        try:
            spec.Columns.model_validate(fields)
            kind: Kind = "preference pairs" if "chosen" in fields else "prompt/completion"
            Shape(kind, tuple(fields.items()), detected=False).read(row)
        except (ValueError, BadInput):
            return False
        return all(len(name) <= _LONGEST_OFFERED and name.isprintable() for name in fields.values())

    return " or ".join(map(columns_line, islice(filter(reads, candidates), _MOST_OFFERS)))


def field_named(name: str, names: Collection[str]) -> str | None:
    """The field as this row spells it."""
    return name if name in names else next((each for each in names if folded(each) == folded(name)), None)


def listed(names: Iterable[str]) -> str:
    return ", ".join(printable(name, 60) for name in islice(names, LISTED_NAMES)) or "none"


def columns_line(fields: Fields) -> str:
    """The YAML that names these fields."""

    def scalar(name: str) -> str:
        plain = re.fullmatch(r"(?!(?i:y|n|yes|no|on|off|true|false|null)$)[A-Za-z_]\w*", name)
        return name if plain else json.dumps(name, ensure_ascii=False)

    return f"`columns: {{{', '.join(f'{role}: {scalar(name)}' for role, name in fields.items())}}}`"


@lru_cache(maxsize=256)
def _lay_out(shape: Shape, names: tuple[str, ...]) -> tuple[Fields, list[str]]:
    """Where a row with these fields has each thing, and which fields are left."""
    fields = dict(shape.fields)
    found = {}
    for role, name in shape.fields:
        if (actual := field_named(name, names)) is not None:
            found[role] = actual
        elif role in _REQUIRED:
            hint = did_you_mean(name, names[:LISTED_NAMES]) if names else ""
            raise BadInput(f"the row has no field {name}. Give all rows of a file the same fields. {hint}")

    beside = [] if "text" in fields else [("tools", "tools"), ("functions", "functions")]
    if is_alpaca := folded(fields.get("prompt", "")) == "instruction":
        beside.append(("input", "input"))
    if shape.detected and "text" not in fields:
        beside += [("system", "system"), ("system", "system_prompt")]
        beside += [("history", "history")] * ("prompt" in fields) + [("input", "context")] * is_alpaca
    for role, name in beside:
        actual = field_named(name, names)
        if actual and role not in found | fields and actual not in found.values():
            found[role] = actual
    used = {*found.values(), *(field_named(name, names) for name in shape.extra)}
    return found, [name for name in names if name not in used]


def _side(row: Row, found: Fields, side: str) -> tuple[list[Any], int]:
    """One side of a pair as turns, and how many of those are surely its prompt."""
    turns = decoded(row[found[side]])
    turns = [turns] if isinstance(turns, dict) else turns
    if not (isinstance(turns, list) and looks_like_turns(turns)):
        turns = [{"role": "assistant", "content": _text(row, found[side])}]
    if not begins_with_response(turns) or not found.keys() & {"prompt", "messages"}:
        return turns, 0  # It brings its own prompt.
    name = found.get("prompt") or found["messages"]
    prompt = decoded(row[name]) if looks_like_turns(row[name]) else row[name]
    whole, _ = _exchange(
        row | {name: prompt, found[side]: turns}, found | {"prompt": name, "completion": found[side]}
    )
    return whole, len(whole) - len(turns)


def _exchange(row: Row, found: Fields) -> tuple[list[Any], int]:
    """A prompt and its completion as turns, and how many of those are only context."""
    turns = _history(row, found["history"]) if "history" in found else []
    prompt, completion = row[found["prompt"]], row[found["completion"]]
    addition = _text(row, found["input"]) if "input" in found and row[found["input"]] is not None else ""
    context = 0
    if isinstance(prompt, list) and looks_like_turns(prompt) and not addition:
        turns += prompt
        context = len(turns)
    else:
        text = _text(row, found["prompt"])
        if addition.strip():
            text = f"{text}\n\n{addition}" if text.strip() else addition
        turns.append({"role": "user", "content": text})
    if isinstance(completion, list) and looks_like_turns(completion):
        return turns + completion, context
    return [*turns, {"role": "assistant", "content": _text(row, found["completion"])}], context


def _history(row: Row, name: str) -> list[Any]:
    history = decoded(row[name]) or []
    if isinstance(history, list):
        if looks_like_turns(history):
            return list(history)
        if all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            return [
                {"role": role, "content": content}
                for pair in history
                for role, content in zip(("user", "assistant"), pair, strict=True)
            ]
    raise BadInput(f"the field {name} is {brief(history)}. Write a list of [prompt, response] pairs.")


def _text(row: Row, name: str) -> str:
    if (text := as_text(row[name])) is None:
        raise BadInput(f"the field {name} is {brief(row[name])}, not text. Write a string.")
    return text
