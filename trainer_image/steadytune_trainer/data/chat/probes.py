"""Small conversations that show a template's habits. Their words occur in no template."""

from typing import Protocol

from steadytune_trainer.data.chat.templates import Args
from steadytune_trainer.data.rows.tools import Tool
from steadytune_trainer.data.rows.turns import Message

ASKED, ANSWERED, THOUGHT, ARGUMENT, RETURNED = "Asked-1", "Answered-2", "Thought-3", "Argued-4", "Returned-5"
ASKED_AGAIN = "Asked-6"

QUESTION: Message = {"role": "user", "content": ASKED}
NEXT_QUESTION: Message = {"role": "user", "content": ASKED_AGAIN}
ANSWER: Message = {"role": "assistant", "content": ANSWERED}
REASONED_ANSWER: Message = ANSWER | {"reasoning_content": THOUGHT}

_FUNCTION = {"name": "probe", "arguments": {"key": ARGUMENT}}
CALL: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "probe0001", "type": "function", "function": _FUNCTION}],
}
REASONED_CALL: Message = CALL | {"reasoning_content": THOUGHT}
RESULT: Message = {"role": "tool", "name": "probe", "tool_call_id": "probe0001", "content": RETURNED}

_KEY = {"type": "string", "description": "A key."}
_PARAMETERS = {"type": "object", "properties": {"key": _KEY}, "required": ["key"]}
TOOLS: list[Tool] = [
    {"type": "function", "function": {"name": "probe", "description": "A probe.", "parameters": _PARAMETERS}}
]


class RenderProbe(Protocol):
    def __call__(self, *messages: Message, args: Args | None = None, prompt: bool = False) -> str:
        """Renders them, with the tool if one of them calls it. It is empty if the template refuses."""
        ...


def shared_length(a: str | list[int], b: str | list[int]) -> int:
    """How far two sequences agree from their start."""
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
