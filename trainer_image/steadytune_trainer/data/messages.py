"""Checks chat messages in OpenAI's form, and brings them to the one form that templates expect."""

import json
from dataclasses import dataclass, field
from typing import Any

from steadytune.errors import BadInput

Message = dict[str, Any]

ROLES = ("system", "developer", "user", "assistant", "tool")
REASONING = ("reasoning_content", "thinking", "reasoning")
_PASSED_ON = ("name", "tool_call_id")
_READ = {"role", "content", "tool_calls", "weight", *REASONING, *_PASSED_ON}


@dataclass(frozen=True)
class Conversation:
    """A row as the chat template will see it. Tool calls hold their arguments as objects."""

    messages: list[Message]
    tools: list[dict[str, Any]] = field(default_factory=list)
    untrained: frozenset[int] = frozenset()
    """Indices of the messages with `weight: 0`."""


def read_conversation(turns: object, tools: object = None) -> Conversation:
    if not isinstance(turns, list) or not turns:
        raise BadInput(f"the messages are {brief(turns)}. Write a list of {{role, content}} objects.")
    messages = []
    for number, turn in enumerate(turns, 1):
        try:
            messages.append(_message(turn))
        except BadInput as error:
            raise BadInput(f"message {number} {error}") from None
    untrained = frozenset(index for index, turn in enumerate(turns) if turn.get("weight") == 0)
    return Conversation(messages, _tools(tools), untrained)


def unused_keys(turns: list[Message]) -> list[str]:
    return [key for turn in turns for key in turn if key not in _READ]


def brief(value: object) -> str:
    """A value as JSON, short enough for an error message."""
    text = json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace").decode()
    return text if len(text) <= 60 else text[:57] + "..."


def _message(turn: object) -> Message:
    if isinstance(turn, dict) and {"from", "value"} <= turn.keys() and "role" not in turn:
        raise BadInput(
            "is in ShareGPT's from/value form, which is not supported. Convert it to role/content."
        )
    if not isinstance(turn, dict) or "role" not in turn:
        raise BadInput(f"is {brief(turn)}. Write an object with role and content.")
    role = str(turn["role"]).strip().lower()
    if role not in ROLES:
        raise BadInput(f"has the role {brief(turn['role'])}. Use one of: {', '.join(ROLES)}.")
    if turn.get("function_call"):
        raise BadInput("has a function_call, which templates do not read. Write it as tool_calls.")
    if turn.get("weight") not in (None, 0, 1):
        raise BadInput(f"has the weight {brief(turn['weight'])}. Use 0 (not trained) or 1.")

    message: Message = {"role": role} | {key: turn[key] for key in _PASSED_ON if turn.get(key) is not None}
    if calls := turn.get("tool_calls"):
        if role != "assistant" or not isinstance(calls, list):
            raise BadInput("has misplaced tool_calls. Write them as a list, in an assistant message.")
        message["tool_calls"] = [_call(call) for call in calls]
    if reasoning := next((turn[key] for key in REASONING if turn.get(key)), None):
        message["reasoning_content"] = _text(reasoning)
    if turn.get("content") is None and not calls:
        raise BadInput("has no content. Add its text, or remove the message.")
    message["content"] = "" if turn.get("content") is None else _text(turn["content"])
    return message


def _text(content: object) -> str:
    match content:
        case str():
            return content
        case int() if not isinstance(content, bool):
            return str(content)
        case list() if all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            return "".join(part["text"] for part in content)
    raise BadInput(f"holds {brief(content)}, but only text can be trained on. Write a string.")


def _call(call: object) -> dict[str, Any]:
    if not isinstance(call, dict) or not _named(function := call.get("function", call)):
        raise BadInput(f"has the tool call {brief(call)}. Write {{function: {{name, arguments}}}}.")
    # OpenAI stores arguments as JSON text, which a template's `tojson` would encode a second time.
    arguments = _decoded(function.get("arguments") or {})
    if not isinstance(arguments, dict) or function.keys() - {"name", "arguments", "id", "type", "index"}:
        raise BadInput(
            f"has the tool call {brief(function)}. Give it a name, and a JSON object as arguments."
        )
    identity = {"id": call["id"]} if call.get("id") is not None else {}
    return identity | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _tools(value: object) -> list[dict[str, Any]]:
    tools = _decoded(value or [])
    if isinstance(tools, list) and all(isinstance(t, dict) and _named(t.get("function", t)) for t in tools):
        return tools
    raise BadInput(f"tools is {brief(value)}. Write a list of {{type: function, function: {{name, ...}}}}.")


def _named(function: object) -> bool:
    return isinstance(function, dict) and isinstance(name := function.get("name"), str) and bool(name.strip())


def _decoded(value: object) -> object:
    """What a string of JSON holds. Anything else is left for the caller to judge."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError:
        return value
