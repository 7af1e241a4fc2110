"""Checks chat messages in OpenAI's or ShareGPT's form, and brings them to the one that templates expect."""

import json
from dataclasses import dataclass, field, replace
from typing import Any

from steadytune.errors import BadInput
from steadytune_trainer.data.readers.values import (
    MAX_MESSAGES,
    as_text,
    brief,
    decoded,
    folded,
    without_nulls,
)
from steadytune_trainer.data.rows.turns import Message as Message
from steadytune_trainer.data.rows.turns import text_of_parts, with_usual_keys

_CALL = "function_call"
_ROLES = {
    **{role: role for role in ("system", "developer")},
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bard", "bing"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
    **dict.fromkeys(("tool_response", "function_response"), "tool"),
    **dict.fromkeys((_CALL, "tool_call"), _CALL),
}
_REASONING = ("reasoning_content", "thinking", "reasoning")
_PASSED_ON = ("name", "tool_call_id")
_READ = {"role", "content", "tool_calls", _CALL, "weight", *_REASONING, *_PASSED_ON}


@dataclass(frozen=True)
class Conversation:
    """A row as the chat template will see it. Tool calls hold their arguments as objects."""

    messages: list[Message]
    tools: list[dict[str, Any]] = field(default_factory=list)
    untrained: frozenset[int] = frozenset()
    """Indices of the messages that a flag, such as `weight: 0`, masks."""
    context: int = 0
    """How many first messages are the prompt, whoever speaks in them."""
    unused_keys: tuple[str, ...] = ()

    def trains(self, index: int) -> bool:
        is_response = self.messages[index]["role"] == "assistant"
        return is_response and index >= self.context and index not in self.untrained

    @property
    def has_response(self) -> bool:
        return any(
            self.trains(index) and (m["content"].strip() or "tool_calls" in m or "reasoning_content" in m)
            for index, m in enumerate(self.messages)
        )

    @property
    def has_empty_prompt(self) -> bool:
        """It has a user's messages, and all are blank."""
        texts = [each["content"] for each in self.messages if each["role"] == "user"]
        return bool(texts) and not any(map(str.strip, texts))

    def without_nulls(self) -> "Conversation":
        """In its tool calls and its tools."""
        return replace(self, messages=without_nulls(self.messages), tools=without_nulls(self.tools))

    def with_system_merged(self) -> "Conversation":
        first, *rest = self.messages
        if first["role"] not in ("system", "developer") or not rest:
            return self
        if rest[0]["role"] != "user":
            return replace(self, messages=[first | {"role": "user"}, *rest])
        text = "\n\n".join(filter(None, (first["content"], rest[0]["content"])))
        return replace(
            self,
            messages=[rest[0] | {"content": text}, *rest[1:]],
            untrained=frozenset(index - 1 for index in self.untrained),
            context=max(0, self.context - 1),
        )


def looks_like_turns(value: object) -> bool:
    return not _first_keys(value).isdisjoint(("role", "from"))


def begins_with_response(turns: list[Any]) -> bool:
    return _ROLES.get(folded(str(with_usual_keys(turns[0])["role"]))) in ("assistant", _CALL)


def is_sharegpt(value: object) -> bool:
    return _first_keys(value) & {"role", "from"} == {"from"}


def read_conversation(
    turns: object, tools: object = None, functions: object = None, *, system: str = "", context: int = 0
) -> Conversation:
    """`functions` is the older form of `tools`. The first `context` turns are not trained."""
    if not isinstance(turns, list) or not turns:
        raise BadInput(f"the messages are {brief(turns)}. Write a list of {{role, content}} objects.")
    if len(turns) > MAX_MESSAGES:
        raise BadInput(f"the row has more than the limit of {MAX_MESSAGES:,} messages. Split it.")
    reading = _Reading(system)
    prompt_messages = 0
    for number, turn in enumerate(turns, 1):
        try:
            reading.add(turn, is_first=number == 1, may_join=number != context + 1)
        except BadInput as error:
            raise BadInput(f"message {number} {error}") from None
        if number == context:
            prompt_messages = len(reading.messages)
    definitions = _tools(tools, wrap=is_sharegpt(turns)) if tools else []
    definitions += _tools(functions, wrap=True) if functions else []
    return Conversation(
        reading.messages, definitions, frozenset(reading.untrained), prompt_messages, tuple(reading.unused)
    )


class _Reading:
    """The older forms have no call ids. Some templates need them, so each call and its result get one."""

    def __init__(self, system: str) -> None:
        self.messages: list[Message] = [{"role": "system", "content": system}] if system.strip() else []
        self.untrained: set[int] = set()
        self.unused: dict[str, None] = {}
        self._unanswered: list[dict[str, Any]] = []

    def add(self, written: object, *, is_first: bool, may_join: bool) -> None:
        turn = with_usual_keys(written)
        self.unused |= {key: None for key in turn if key not in _READ}
        role = _ROLES.get(folded(str(turn["role"])))
        if role is None:
            raise BadInput(f"has the role {brief(turn['role'])}. Use system, user, assistant or tool.")
        trained, message = turn["weight"], self._message(turn, role)
        if is_first and self.messages and role == "system":
            if message["content"] != self.messages[0]["content"]:
                raise BadInput("is a system message, but the row's system field holds another. Keep one.")
        elif role == _CALL and may_join and self._continues_response(trained):
            self.messages[-1]["tool_calls"] = self.messages[-1].get("tool_calls", []) + message["tool_calls"]
        else:
            if not trained:
                self.untrained.add(len(self.messages))
            self.messages.append(message)

    def _continues_response(self, trained: bool) -> bool:
        last = len(self.messages) - 1
        return (
            last >= 0 and self.messages[last]["role"] == "assistant" and (last in self.untrained) != trained
        )

    def _message(self, turn: Message, role: str) -> Message:
        content, calls, older = turn.get("content"), decoded(turn.get("tool_calls")), turn.get(_CALL)
        if role == _CALL:
            role, content, older = "assistant", None, content
        message: Message = {"role": role} | {key: turn[key] for key in _PASSED_ON if key in turn}
        if calls or older:
            if role != "assistant" or not isinstance(calls or [], list):
                raise BadInput("has misplaced tool_calls. Write them as a list, in an assistant message.")
            message["tool_calls"] = list(map(_call, calls)) if isinstance(calls, list) else []
            older = decoded(older) or []
            message["tool_calls"] += map(self._numbered, older if isinstance(older, list) else [older])
        if role == "user":
            self._unanswered.clear()
        if role == "tool":
            if self._unanswered:
                call = self._unanswered.pop(0)
                message = {"name": call["function"]["name"], "tool_call_id": call["id"]} | message
            if isinstance(content, dict | list) and text_of_parts(content) is None:
                content = json.dumps(content, ensure_ascii=False, default=str)
        if reasoning := next((turn[key] for key in _REASONING if turn.get(key)), None):
            message["reasoning_content"] = _text(reasoning)
        if content is None and not message.get("tool_calls"):
            raise BadInput("has no content. Add its text, or remove the message.")
        message["content"] = "" if content is None else _text(content)
        return message

    def _numbered(self, written: object) -> dict[str, Any]:
        # Nine letters and digits, as Mistral's templates insist.
        call = {"id": f"c{len(self.messages):05}{len(self._unanswered):03}"} | _call(written)
        self._unanswered.append(call)
        return call


def _first_keys(value: object) -> set[str]:
    turns = decoded(value) if isinstance(value, str) and value.lstrip().startswith("[") else value
    first = decoded(turns[0]) if isinstance(turns, list) and turns else None
    return {folded(str(key)) for key in first} if isinstance(first, dict) else set()


def _text(content: Any) -> str:
    if (text := as_text(content)) is not None or (text := text_of_parts(content)) is not None:
        return text
    raise BadInput(f"holds {brief(content)}, but only text can be trained on. Write a string.")


def _call(written: object) -> dict[str, Any]:
    call = decoded(written)
    if not isinstance(call, dict) or not _named(function := call.get("function", call)):
        raise BadInput(f"has the tool call {brief(call)}. Write {{function: {{name, arguments}}}}.")
    # OpenAI stores arguments as JSON text, which a template's `tojson` would encode a second time.
    arguments = decoded(function.get("arguments") or {})
    if not isinstance(arguments, dict) or function.keys() - {"name", "arguments", "id", "type", "index"}:
        raise BadInput(
            f"has the tool call {brief(function)}. Give it a name, and a JSON object as arguments."
        )
    identity = {"id": call["id"]} if call.get("id") is not None else {}
    return identity | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _tools(value: object, *, wrap: bool) -> list[dict[str, Any]]:
    tools = decoded(value) or []
    if isinstance(tools, list):
        each: list[Any] = list(map(decoded, tools))
        if all(isinstance(tool, dict) and _named(tool.get("function", tool)) for tool in each):
            return [{"type": "function", "function": t} if wrap and "function" not in t else t for t in each]
    raise BadInput(f"tools is {brief(value)}. Write a list of {{type: function, function: {{name, ...}}}}.")


def _named(function: object) -> bool:
    return isinstance(function, dict) and isinstance(name := function.get("name"), str) and bool(name.strip())
