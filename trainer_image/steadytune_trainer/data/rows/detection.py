"""Decides from a file's first row which shape its rows have. Where it would have to guess, it asks."""

import re
from collections.abc import Iterable, Iterator
from itertools import product

from steadytune import spec
from steadytune.errors import BadInput, did_you_mean
from steadytune.text import printable
from steadytune_trainer.data.readers.values import as_text, decoded, folded
from steadytune_trainer.data.rows.layouts import Row
from steadytune_trainer.data.rows.messages import begins_with_response, is_sharegpt, looks_like_turns
from steadytune_trainer.data.rows.shapes import Fields, Kind, Shape, field_named, listed, offer
from steadytune_trainer.data.sources.request import Request

_CHATS = ("messages", "conversations")
_USUAL_PAIRS = (("prompt", "completion"), ("question", "answer"), ("instruction", "output"))
_PROMPTS = ("prompt", "question", "instruction", "query", "problem")
_COMPLETIONS = ("completion", "answer", "output", "response", "solution")
_SIDES = (
    ("chosen", "rejected"),
    ("chosen_response", "rejected_response"),
    ("preferred_output", "non_preferred_output"),  # OpenAI
    *(("messages", "rejected_messages"), ("messages", "rejected_response")),  # ms-swift
    ("response", "rejected_response"),
)
# Beside any other field, `text` may just as well be a prompt.
_BOOKKEEPING = re.compile(r"(.*_)?(id|idx|index|url)|meta(data)?|timestamp|date|column 1|__index_level_0__")
_TITLES = ("name", "task", "task_name", "source", "dataset", "split", "license")
_PREFERENCE = re.compile(r"(.*_)?rejected(_.*)?|non_preferred_output|kto_tag|response_k")


def names_to_look_for(columns: spec.Columns | None) -> set[str]:
    if columns:
        return set(map(folded, columns.plain().values()))
    return {*_CHATS, *_PROMPTS, *_COMPLETIONS, "input", "text", *(name for both in _SIDES for name in both)}


def choose_shape(first: Row, columns: spec.Columns | None, request: Request) -> Shape:
    columns_field = request.option("columns")
    if columns:
        fields: Fields = columns.plain()
        for role, name in fields.items():
            if field_named(name, first) is None:
                hint = did_you_mean(name, list(first)[:50]) if first else ""
                raise BadInput(f"the row has no field {name}, which {columns_field}.{role} names. {hint}")
    elif request.pairs:
        fields = _pair_fields(first, columns_field)
    else:
        fields = _supervised_fields(first, columns_field)
    detected = not columns
    return Shape(_kind(fields, first, detected=detected), tuple(fields.items()), detected, columns_field)


def _supervised_fields(first: Row, columns_field: str) -> Fields:
    _refuse_preferences(first, columns_field)
    found = _candidates(first)
    if len(found) == 1:
        return found[0]
    if found:
        choice = _choice(first, found, columns_field)
        raise BadInput(f"the fields ({listed(first)}) can be read in more than one way. {choice}")
    if len(first) == 1 and isinstance(rows := next(iter(first.values())), list) and rows[1:]:
        raise BadInput(
            f"the only field, {listed(first)}, is a list but not of messages. "
            "If it holds the rows, save them as the file's outermost array, or one on each line."
        )
    fix = _choice(first, _guesses(first), columns_field)
    has_answer = any(folded(name) in _COMPLETIONS and as_text(first[name]) for name in first)
    if not has_answer and (place := next(_nested_answers(first), None)):
        fix = (
            f"The answer seems to be in {printable(place, 100)}, but only a row's own fields can be read. "
            "Write one row for each answer, with the fields prompt and completion."
        )
    raise BadInput(f"the fields ({listed(first)}) are not a known shape. {fix}")


def _choice(first: Row, candidates: list[Fields], columns_field: str) -> str:
    if lines := offer(first, candidates):
        return f"Choose in {columns_field}, by writing {lines}"
    return "Give each row a prompt and a completion as text, or a list of messages."


def _nested_answers(value: object, place: str = "", depth: int = 0) -> Iterator[str]:
    if isinstance(value, list) and value:
        yield from _nested_answers(value[0], f"{place}[0]", depth + 1)
    for name, inner in value.items() if isinstance(value, dict) else ():
        path = f"{place}.{name}" if place else str(name)
        is_answer = folded(str(name)).removesuffix("s") in _COMPLETIONS or looks_like_turns(inner)
        if is_answer and inner and (depth or isinstance(inner, dict | list)):
            yield path
        yield from _nested_answers(inner, path, depth + 1)


def _pair_fields(first: Row, columns_field: str) -> Fields:
    actual = {folded(name): name for name in reversed(first)}
    sides = next(
        ({"chosen": actual[c], "rejected": actual[r]} for c, r in _SIDES if {c, r} <= actual.keys()), {}
    )
    if not sides:
        raise BadInput(
            f"the fields ({listed(first)}) hold no chosen and rejected response, which spec.preference "
            f"needs. Name their fields as chosen and rejected in {columns_field}, and any prompt's."
        )
    chosen = decoded(first[sides["chosen"]])
    if isinstance(chosen, list) and looks_like_turns(chosen) and not begins_with_response(chosen):
        return sides
    prompts = [
        {"messages": actual[name]} for name in _CHATS if actual.get(name, sides["chosen"]) != sides["chosen"]
    ]
    prompts += [{"prompt": actual[name]} for name in _PROMPTS if name in actual]
    prompts = prompts or [{"prompt": actual[name]} for name in ["input"] if name in actual]
    if prompts[1:]:
        choice = _choice(first, [each | sides for each in prompts], columns_field)
        raise BadInput(f"the fields ({listed(first)}) hold more than one prompt. {choice}")
    return next(iter(prompts), {}) | sides


def _candidates(first: Row) -> list[Fields]:
    actual = {folded(name): name for name in reversed(first)}

    def pairs(names: Iterable[tuple[str, str]]) -> list[Fields]:
        return [{"prompt": actual[p], "completion": actual[c]} for p, c in names if {p, c} <= actual.keys()]

    chats = [actual[name] for name in _CHATS if name in actual]
    usual = pairs(_USUAL_PAIRS)
    if not chats and not usual:
        usual = pairs(product(_PROMPTS, _COMPLETIONS)) or pairs(product(["input"], _COMPLETIONS))
    if not chats and not usual:
        chats = [name for name, value in first.items() if looks_like_turns(value)]
    if chats or usual:
        return [*({"messages": name} for name in chats), *usual]
    only_text = "text" in actual and all(name == "text" or _BOOKKEEPING.fullmatch(name) for name in actual)
    return [{"text": actual["text"]}] if only_text else []


def _guesses(first: Row) -> list[Fields]:
    """Lines for the user to choose among. None is ever applied unasked."""
    texts = [name for name, value in first.items() if as_text(value)]
    names = [name for name in texts if not (_BOOKKEEPING.fullmatch(folded(name)) or folded(name) in _TITLES)]
    names.sort(
        key=lambda name: (folded(name) not in ("text", "input", *_PROMPTS), folded(name) in _COMPLETIONS)
    )
    answers = [name for name in names[1:] if folded(name) in _COMPLETIONS] or names[1:]
    pair = [{"prompt": names[0], "completion": name} for name in answers[:1]]
    return [*pair, *({"text": name} for name in names[:1])]


def _kind(fields: Fields, first: Row, *, detected: bool) -> Kind:
    if "chosen" in fields:
        return "preference pairs"
    if "messages" in fields:
        turns = decoded(first[field_named(fields["messages"], first) or ""])
        return "ShareGPT" if is_sharegpt(turns) else "chat messages"
    if "prompt" in fields:
        return "Alpaca" if detected and folded(fields["prompt"]) == "instruction" else "prompt/completion"
    return "plain text"


def _refuse_preferences(first: Row, columns_field: str) -> None:
    names = {folded(name): value for name, value in first.items()}
    is_rated = "completion" in names and str(names.get("label")).lower() in ("true", "false")
    if not is_rated and not any(map(_PREFERENCE.fullmatch, names)):
        return
    fix = f"Keep only the good responses, and name their fields in {columns_field}."
    if not is_rated and "kto_tag" not in names:
        fix = f"To train on the pairs, add `preference: {{}}` to the spec. Otherwise: {fix}"
    if chosen := field_named("chosen", first):
        prompt = next(filter(None, (field_named(name, first) for name in (*_PROMPTS, "input"))), None)
        fields = {"prompt": prompt, "completion": chosen} if prompt else {"text": chosen}
        if looks_like_turns(first[chosen]) and len(first[chosen]) > 1:
            fields = {"messages": chosen}
        fix = "To train on the pairs, add preference: {} to the spec."
        if line := offer(first, [fields]):
            fix += f" To train on the chosen responses alone, set {columns_field}, by writing {line}"
    raise BadInput(
        f"the fields ({listed(first)}) are preference data, as for DPO or KTO, in a supervised job. {fix}"
    )
