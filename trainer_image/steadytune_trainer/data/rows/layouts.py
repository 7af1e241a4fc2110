"""Published layouts of a whole row. Each function turns one into fields that hold our messages.

A field keeps its name where it can, so that `spec.data.columns` may name it as the file does.
"""

import ast
import re
from typing import Any

from steadytune.errors import BadInput
from steadytune_trainer.data.readers.values import brief, decoded, folded, measure
from steadytune_trainer.data.rows.turns import ROLES, text_of_parts

Row = dict[str, Any]

SYSTEM_FIELDS = (
    *("system", "system_prompt", "system_message"),
    *("instructions", "systeminstruction", "system_instruction"),
)
_IN_PYTHON = re.compile(r"\s*(\[\s*)?{\s*'(role|content|from|value)':")
_NAMES_A_ROLE = re.compile(rf"""["'](role|from)["']: ?["']({"|".join(ROLES)})["']""", re.IGNORECASE)
_STRING_OR_GAP = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")|}\s+{""")
_IN_JSON = re.compile(r'\s*\[\s*{\s*"')


def in_usual_layout(row: Row, as_text: str | None = None) -> Row:
    """The field `as_text` is plain text, whatever it looks like."""
    row = {name: value if folded(name) == as_text else _read_cell(name, value) for name, value in row.items()}
    for layout in (_openai_pair, _responses_api, _bedrock_tools, _system_in_parts):
        row = layout(row)
    return row


def _read_cell(name: str, value: object) -> object:
    """A table holds messages as JSON or, if `to_csv` has written it, in Python's notation."""
    if not isinstance(value, str) or not (_IN_JSON.match(value) or _IN_PYTHON.match(value)):
        return value
    if not _NAMES_A_ROLE.search(value):
        return value
    if _IN_JSON.match(value):
        return decoded(value)
    try:
        # NumPy puts no comma between the items of an array.
        messages = ast.literal_eval(_STRING_OR_GAP.sub(lambda found: found[1] or "}, {", value.strip()))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise BadInput(
            f"the field {name} holds messages in Python's notation ({brief(value)}), which cannot be read "
            "back. Save the data with to_json or to_parquet in place of to_csv."
        ) from None
    measure(messages)
    return messages


def _openai_pair(row: Row) -> Row:
    """OpenAI's preference rows have a whole request as their `input`."""
    request = row.get("input")
    if not (isinstance(request, dict) and "messages" in request):
        return row
    others = {name: value for name, value in request.items() if name != "messages"}
    return others | row | {"input": request["messages"]}


def _responses_api(row: Row) -> Row:
    """OpenAI's Responses API lists reasoning, calls and their results as items beside the messages."""
    lists = {name: row[name] for name in ("input", "output") if isinstance(row.get(name), list)}
    return row | {name: _items_as_messages(items) for name, items in lists.items()} if lists else row


def _items_as_messages(items: list[Any]) -> list[Any]:
    messages: list[Any] = []
    reasoning: Row = {}
    for item in items:
        match item:
            case {"type": "reasoning"}:
                parts = item.get("content") or item.get("summary") or []
                texts = (text_of_parts([part]) for part in parts) if isinstance(parts, list) else ()
                reasoning = {"reasoning_content": "\n\n".join(filter(None, texts))}
                continue
            case {"type": "function_call"}:
                call = {
                    "id": item.get("call_id"),
                    "name": item.get("name"),
                    "arguments": item.get("arguments"),
                }
                item = {"role": "function_call", "content": call}
            case {"type": "function_call_output"}:
                item = {"role": "tool", "tool_call_id": item.get("call_id"), "content": item.get("output")}
        messages.append(item | reasoning if isinstance(item, dict) else item)
        reasoning = {}
    return messages


def _bedrock_tools(row: Row) -> Row:
    match row:
        case {"toolConfig": {"tools": tools}, **others} if not others.get("tools"):
            return others | {"tools": tools}
    return row


def _system_in_parts(row: Row) -> Row:
    """Anthropic and Bedrock write the system message as a list of parts, and Gemini as a message."""
    for name, value in row.items():
        if isinstance(value, list | dict) and folded(name) in SYSTEM_FIELDS:
            text = text_of_parts(value.get("parts") if isinstance(value, dict) else value)
            row = row if text is None else row | {name: text}
    return row
