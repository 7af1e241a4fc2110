"""Decides which fields of a row hold its text, and reads them."""

from dataclasses import dataclass
from typing import Any

from steadytune import spec
from steadytune.errors import BadInput, did_you_mean
from steadytune_trainer.data.messages import Conversation, brief, read_conversation, unused_keys

Row = dict[str, Any]

_DETECTED = (("messages",), ("prompt", "completion"), ("question", "answer"))
_UNSUPPORTED = {
    "conversations": "ShareGPT",
    "instruction": "Alpaca",
    "chosen": "preference",
    "text": "plain-text",
}
# A response that depends on one of these would be trained as if it followed from the prompt alone.
_PART_OF_THE_PROMPT = {
    *("system", "system_prompt", "instruction", "input", "context", "passage", "history"),
    *("choices", "options", "documents", "functions", "image", "images", "chat_template_kwargs"),
}
_NAME_THEM = "spec.data.columns, as {messages: FIELD} or {prompt: FIELD, completion: FIELD}"


@dataclass(frozen=True)
class Shape:
    fields: tuple[str, ...]
    """The field with the messages, or those with the prompt and the completion."""
    detected: bool

    @property
    def is_chat(self) -> bool:
        return len(self.fields) == 1

    def describe(self) -> str:
        kind = "chat messages" if self.is_chat else "prompt/completion"
        return kind if self.fields in _DETECTED[:2] else f"{kind} from {' and '.join(self.fields)}"

    def read(self, row: Row) -> Conversation:
        for name in self.fields:
            if name not in row:
                raise BadInput(
                    f"the row has no field {name}. Give all rows the same fields, or correct "
                    f"spec.data.columns. {did_you_mean(name, row) if row else ''}".rstrip()
                )
        self._refuse_lost_text(row)
        if self.is_chat:
            return read_conversation(row[self.fields[0]], row.get("tools"))
        turns = [
            {"role": role, "content": _text(row, name)}
            for role, name in zip(("user", "assistant"), self.fields, strict=True)
        ]
        return read_conversation(turns, row.get("tools"))

    def unused(self, row: Row) -> list[str]:
        """The fields that `read` passed over."""
        names = [name for name in row if name not in (*self.fields, "tools")]
        if self.is_chat:
            names += [f"{self.fields[0]}[].{key}" for key in unused_keys(row[self.fields[0]])]
        return names

    def _refuse_lost_text(self, row: Row) -> None:
        for name, value in row.items():
            if name in self.fields or not value:
                continue
            if self.detected and name.lower() in _PART_OF_THE_PROMPT:
                raise BadInput(
                    f"the field {name} looks like part of the prompt, but would not be read. Move it into "
                    f"{self.fields[0]}; or, to train without it, name the fields in {_NAME_THEM}."
                )
            if name == "input" and self.fields[0] == "instruction":
                raise BadInput(
                    "the field input belongs to the instruction, but Alpaca rows are not supported. "
                    "Join the two in one field, and name it in spec.data.columns.prompt."
                )


def choose_shape(first: Row, columns: spec.Columns | None) -> Shape:
    if columns:
        named = (columns.messages, columns.prompt, columns.completion)
        return Shape(tuple(name for name in named if name), detected=False)
    found = [fields for fields in _DETECTED if all(name in first for name in fields)]
    if len(found) == 1:
        return Shape(found[0], detected=True)
    if found:
        choices = " and ".join("/".join(fields) for fields in found)
        raise BadInput(f"the row has {choices}. Choose in {_NAME_THEM}.")
    kind = next((kind for name, kind in _UNSUPPORTED.items() if name in first), None)
    problem = f"look like {kind} data, which is not supported" if kind else "are not a known shape"
    raise BadInput(
        f"the fields ({', '.join(first) or 'none'}) {problem}. Write rows with messages, prompt/completion "
        f"or question/answer, or name the fields in {_NAME_THEM}."
    )


def _text(row: Row, name: str) -> str:
    value = row[name]
    # A whole number has one spelling. 1.50 and true have lost theirs by now.
    if isinstance(value, str) or type(value) is int:
        return str(value)
    fix = "Put chat turns in one list named messages." if isinstance(value, list) else "Write a string."
    raise BadInput(f"the field {name} is {brief(value)}, not text. {fix}")
