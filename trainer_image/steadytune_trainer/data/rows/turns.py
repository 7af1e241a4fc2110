"""Brings one message, as other trainers and APIs write it, to the keys that `messages` reads."""

from typing import Any

from steadytune.errors import BadInput
from steadytune_trainer.data.readers.values import brief, decoded, folded

Message = dict[str, Any]

CALL = "function_call"
"""The older form of tool calls: a key of a response, or the role of a turn that holds only calls."""
ROLES = {
    **{role: role for role in ("system", "developer")},
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bard", "bing"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
    **dict.fromkeys(("tool_response", "function_response"), "tool"),
    **dict.fromkeys((CALL, "tool_call"), CALL),
}
_USUAL_KEYS = {"from": "role", "value": "content", "parts": "content"}
# Each of these is 1 or true if the message is trained, but for `masked`, which then is not.
_FLAGS = (
    *("weight", "train", "training", "trainable", "loss", "masked"),
    *("loss_weight", "loss_mask", "loss_scale", "step_loss_mask"),
)
_PARTIAL_FLAGS = ("train_detail", "training_detail")
_TEXT_PARTS = (None, "text", "input_text", "output_text", "reasoning_text", "summary_text")
_SPLIT_IT = "Only a whole message can be masked, so split it or remove that."
_RESULTS = "tool_responses"


def usual_turns(written: object) -> list[Message]:
    """Mostly one, as only a tool's results become turns of their own. `weight` tells what is trained."""
    turn = with_usual_keys(written)
    if not (results := turn.pop(_RESULTS, None)):
        return [turn]
    if not isinstance(results, list) or not all(isinstance(each, dict) for each in results):
        raise BadInput(f"has the {_RESULTS} {brief(results)}. Write a list of {{name, response}}.")
    answers = [
        with_usual_keys({"role": "tool", "content": each.get("response")} | _without(each, "response"))
        for each in results
    ]
    has_calls = bool(turn.keys() & {"tool_calls", CALL})
    turns = [turn | {"content": ""}, *answers] if has_calls else answers
    if not turn.get("content"):
        return turns
    if has_calls:  # Gemma's form has the calls, their results and the answer in one message.
        turn = {key: turn[key] for key in ("role", "content", "weight")}
    return [*turns, turn]


def with_usual_keys(written: object) -> Message:
    turn, found = {}, decoded(written)
    if isinstance(found, dict):
        turn = {folded(str(key)): value for key, value in found.items() if value is not None}
    for key, usual in _USUAL_KEYS.items():
        if key in turn and usual not in turn:
            turn[usual] = turn.pop(key)
    if "role" not in turn:
        raise BadInput(f"is {brief(written)}. Write an object with role and content, or from and value.")
    if partial := next((key for key in _PARTIAL_FLAGS if turn.get(key)), None):
        raise BadInput(f"has {partial}. {_SPLIT_IT}")
    trained = _is_trained(turn)
    if isinstance(turn.get("content"), list):
        turn |= _sorted_parts(turn)
    return _without(turn, *_FLAGS) | {"weight": trained}


def _without(mapping: Message, *keys: str) -> Message:
    return {key: value for key, value in mapping.items() if key not in keys}


def _is_trained(turn: Message) -> bool:
    said = {}
    for key in (each for each in _FLAGS if turn.get(each) is not None):
        if (value := decoded(turn[key])) not in (0, 1):
            meanings = "0 (trained) or 1" if key == "masked" else "0 (not trained) or 1"
            raise BadInput(f"has the {key} {brief(turn[key])}. Use {meanings}.")
        said[bool(value) != (key == "masked")] = key
    if len(said) > 1:
        raise BadInput(f"is trained by its {said[True]}, but not by its {said[False]}. Remove one of them.")
    return False not in said


def _sorted_parts(turn: Message) -> Message:
    """Parts that hold reasoning, a call or a result go under the keys for those."""
    found: Message = {"content": []}
    for part in turn["content"]:
        key, value = _place_of(part) or ("content", part)
        if key in turn and key != "content":
            key, value = "content", part  # It is there twice, and is refused as no text.
        found.setdefault(key, []).append(value)
        is_read = key != "content" or text_of_parts([part]) is not None
        if is_read and not _is_trained(part) and _is_trained(turn):
            raise BadInput(f"has a part that is not to be trained. {_SPLIT_IT}")
    return found


def _place_of(part: object) -> tuple[str, object] | None:
    """The key of a message under which a part belongs, and its value there. None for text."""
    if not isinstance(part, dict):
        return None
    return _typed_part(part) or _anthropic_block(part) or _bedrock_block(part) or _gemini_part(part)


def _typed_part(part: Message) -> tuple[str, object] | None:
    kind = part.get("type")
    if kind not in ("reasoning", "thinking", "tool_call") or (value := _value_of(part, kind)) is None:
        return None
    if kind == "tool_call":
        return "tool_calls", value
    return "reasoning_content", {"text": text_of_parts(value) or value}  # Mistral's holds parts again.


def _anthropic_block(part: Message) -> tuple[str, object] | None:
    match part:
        case {"type": "tool_use"}:
            return CALL, {"id": part.get("id"), "name": part.get("name"), "arguments": part.get("input")}
        case {"type": "tool_result"}:
            return _RESULTS, {"tool_call_id": part.get("tool_use_id"), "response": part.get("content") or ""}
    return None


def _bedrock_block(part: Message) -> tuple[str, object] | None:
    match part:
        case {"reasoningContent": {"reasoningText": {"text": text}}}:
            return "reasoning_content", {"text": text}
        case {"toolUse": dict(call)}:
            return CALL, {
                "id": call.get("toolUseId"),
                "name": call.get("name"),
                "arguments": call.get("input"),
            }
        case {"toolResult": {"toolUseId": call_id, "content": [{"json": dict() | list() as response}]}}:
            return _RESULTS, {"tool_call_id": call_id, "response": response}
        case {"toolResult": {"toolUseId": call_id, "content": response}}:
            return _RESULTS, {"tool_call_id": call_id, "response": response}
    return None


def _gemini_part(part: Message) -> tuple[str, object] | None:
    match part:
        case {"thought": True, "text": text}:
            return "reasoning_content", {"text": text}
        case {"functionCall": dict(call)} | {"function_call": dict(call)}:
            return CALL, {"id": call.get("id"), "name": call.get("name"), "arguments": call.get("args")}
        case {"functionResponse": dict(result)} | {"function_response": dict(result)}:
            return _RESULTS, _without(result, "id") | {"tool_call_id": result.get("id")}
    return None


def _value_of(part: Message, kind: str) -> object:
    return next((part[key] for key in (kind, "text", "value", "content") if part.get(key) is not None), None)


def text_of_parts(content: object) -> str | None:
    """None unless it is a list of text parts."""
    if not isinstance(content, list):
        return None
    texts = []
    for part in content:
        if not (isinstance(part, dict) and part.get("type") in _TEXT_PARTS):
            return None
        if not isinstance(text := _value_of(part, "text") if part.get("type") else part.get("text"), str):
            return None
        texts.append(text)
    return "".join(texts)
