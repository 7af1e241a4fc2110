"""Brings one message, as other trainers' formats write it, to the keys that `messages` reads."""

from typing import Any

from steadytune.errors import BadInput
from steadytune_trainer.data.readers.values import brief, decoded, folded

Message = dict[str, Any]

_SHAREGPT_KEYS = {"from": "role", "value": "content"}
# Each of these is 1 or true if the message is trained, but for `masked`, which then is not.
_FLAGS = (
    *("weight", "train", "training", "loss", "masked"),
    *("loss_weight", "loss_mask", "loss_scale", "step_loss_mask"),
)
_PARTIAL_FLAGS = ("train_detail", "training_detail")
_TEXT_PARTS = (None, "text", "input_text", "output_text")
_OTHER_PARTS = {"reasoning": "reasoning_content", "thinking": "reasoning_content", "tool_call": "tool_calls"}
_SPLIT_IT = "Only a whole message can be masked, so split it or remove that."


def with_usual_keys(written: object) -> Message:
    """Its `weight` is whether it is trained."""
    turn, found = {}, decoded(written)
    if isinstance(found, dict):
        turn = {folded(str(key)): value for key, value in found.items() if value is not None}
    for key, usual in _SHAREGPT_KEYS.items():
        if key in turn and usual not in turn:
            turn[usual] = turn.pop(key)
    if "role" not in turn:
        raise BadInput(f"is {brief(written)}. Write an object with role and content, or from and value.")
    if partial := next((key for key in _PARTIAL_FLAGS if turn.get(key)), None):
        raise BadInput(f"has {partial}. {_SPLIT_IT}")
    trained = _is_trained(turn)
    if isinstance(turn.get("content"), list):
        turn |= _sorted_parts(turn)
    return {key: value for key, value in turn.items() if key not in _FLAGS} | {"weight": trained}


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
    """Parts that hold reasoning or a tool call go where OpenAI's form has those."""
    found: Message = {"content": []}
    for part in turn["content"]:
        kind = part.get("type") if isinstance(part, dict) else None
        key = _OTHER_PARTS.get(kind) if isinstance(kind, str) else None
        if key and key not in turn and (value := _value_of(part, str(kind))) is not None:
            found.setdefault(key, []).append(value if key == "tool_calls" else {"text": value})
        else:
            found["content"].append(part)
        if (key or text_of_parts([part]) is not None) and not _is_trained(part) and _is_trained(turn):
            raise BadInput(f"has a part that is not to be trained. {_SPLIT_IT}")
    return found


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
