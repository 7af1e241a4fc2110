"""Shapes, long rows, bad rows and the summary."""

import json
from pathlib import Path

import pytest

from steadytune import spec
from steadytune.errors import BadInput
from steadytune_trainer.data.examples import DataSummary, read_examples
from tests.data.reading import assistant, chat, read, read_file, show, shown, user
from tests.tiny import build_tokenizer

CHAT = chat(user("red"), assistant("42"))
PAIR = {"prompt": "red", "completion": "42"}
EXPECTED = "<|start|>user\nred<|end|>\n<|start|>assistant\n⟦42<|end|>⟧\n"


@pytest.fixture(scope="module")
def tokenizer():
    return build_tokenizer()


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        (CHAT, None),
        (PAIR, None),
        ({"question": "red", "answer": 42}, None),
        ({"q": "red", "a": "42", "prompt": "x", "completion": "y"}, {"prompt": "q", "completion": "a"}),
        ({"turns": CHAT["messages"]}, {"messages": "turns"}),
        (chat({"role": "User", "content": "red"}, {"role": " ASSISTANT", "content": "42"}), None),
        (chat(user([{"type": "text", "text": "red"}]), assistant("42", tool_calls=None), tools=None), None),
    ],
)
def test_every_shape_gives_the_same_example(tmp_path, tokenizer, row, columns):
    assert shown(tmp_path, row, tokenizer, columns=columns) == EXPECTED


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"conversations": []}, "ShareGPT data, which is not supported"),
        ({"instruction": "a", "output": "b"}, "Alpaca data, which is not supported"),
        ({"text": "a"}, "plain-text data, which is not supported"),
        ({"q": "a", "a": "b"}, r"\(q, a\) are not a known shape.*spec\.data\.columns"),
        (CHAT | PAIR, r"messages and prompt/completion\. Choose in spec\.data\.columns"),
    ],
)
def test_other_shapes_are_refused(tmp_path, tokenizer, row, message):
    with pytest.raises(BadInput, match=message):
        read(tmp_path, [row], tokenizer)


@pytest.mark.parametrize(
    ("good", "bad", "message"),
    [
        (PAIR, "red", 'the row is "red"'),
        (PAIR, {"prompt": "a", "Completion": "b"}, "no field completion.*Did you mean Completion"),
        (PAIR, {"prompt": "a", "completion": None}, "completion is null, not text"),
        (PAIR, {"prompt": "a", "completion": 1.5}, "completion is 1.5, not text"),
        (PAIR, {"prompt": [user("a")], "completion": "b"}, "one list named messages"),
        (PAIR, {"prompt": "\ud83d", "completion": "b"}, "half of a character"),
        (PAIR, PAIR | {"context": "the story"}, "context looks like part of the prompt"),
        (CHAT, CHAT | {"system": "Be brief."}, "system looks like part of the prompt"),
        (CHAT, CHAT | {"tools": ["weather"]}, "tools is"),
        (CHAT, chat(), r"the messages are \[\]"),
        (CHAT, chat(user("a"), "b"), 'message 2 is "b"'),
        (CHAT, chat({"role": "bot", "content": "a"}), 'message 1 has the role "bot"'),
        (CHAT, chat({"from": "human", "value": "a"}), "ShareGPT"),
        (CHAT, chat(user("a"), assistant(None)), "message 2 has no content"),
        (CHAT, chat(user([{"type": "image_url", "image_url": "a.png"}])), "only text"),
        (CHAT, chat(assistant("a", function_call={"name": "f"})), "Write it as tool_calls"),
        (CHAT, chat(assistant("a", weight=0.5)), "the weight 0.5"),
        (CHAT, chat(assistant("", tool_calls=[{"name": "f", "arguments": "{"}])), "JSON object as arguments"),
        (CHAT, chat(assistant("", tool_calls=[{"name": "f", "args": {"a": 1}}])), "JSON object as arguments"),
    ],
)
def test_a_bad_row_is_named_by_field_file_and_line(tmp_path, tokenizer, good, bad, message):
    with pytest.raises(BadInput, match=rf"^spec\.data\.train: .*train\.jsonl, line 2: .*{message}"):
        read(tmp_path, [good, bad], tokenizer)


def test_naming_an_alpaca_instruction_does_not_lose_its_input(tmp_path, tokenizer):
    rows = [{"instruction": "Sort.", "input": text, "output": "a b"} for text in ("", "b a")]
    with pytest.raises(BadInput, match="line 2: the field input belongs to the instruction"):
        read(tmp_path, rows, tokenizer, columns={"prompt": "instruction", "completion": "output"})


def test_unused_fields_of_any_row_are_reported(tmp_path, tokenizer):
    summary = DataSummary()
    rows = [CHAT | {"id": 1}, chat(user("a"), assistant("b", score=3), context="left out on purpose")]
    read(tmp_path, rows, tokenizer, summary=summary, columns={"messages": "messages"})
    assert summary.unused_fields == ["id", "context", "messages[].score"]
    assert summary.describe().endswith("Note: fields not used: id, context, messages[].score.")


def test_long_rows_are_cut_and_those_left_without_a_target_are_dropped(tmp_path):
    tokenizer, summary = build_tokenizer(None), DataSummary()
    rows = [
        {"prompt": "red", "completion": " cat dog"},
        {"prompt": "red", "completion": " cat dog fox runs"},
        {"prompt": "red green blue cat", "completion": " dog fox runs here"},
    ]
    examples = read(tmp_path, rows, tokenizer, max_length=4, summary=summary)
    assert [show(example, tokenizer) for example in examples] == ["red⟦ cat dog<|end|>⟧", "red⟦ cat dog fox⟧"]
    assert summary.rows == 3
    assert summary.describe() == (
        "2 examples (prompt/completion) with 8 tokens, 6 of them trained; the longest row has 9. "
        "Note: 1 example cut to spec.data.maxLength; 1 row dropped with nothing to train on."
    )


@pytest.mark.parametrize(
    ("rows", "message"),
    [([], "has no rows"), ([chat(user("a"))], "has a response"), ([CHAT], r"Raise spec\.data\.maxLength")],
)
def test_nothing_left_is_an_error_with_its_cause(tmp_path, tokenizer, rows, message):
    with pytest.raises(BadInput, match=rf"^spec\.data\.train: .*{message}"):
        read(tmp_path, rows, tokenizer, max_length=4)


def test_rows_are_read_only_as_they_are_asked_for(tmp_path, tokenizer):
    path, summary = tmp_path / "eval.jsonl", DataSummary()
    path.write_text(json.dumps(CHAT) + "\nbroken\n")
    examples = read_examples(path, "spec.data.eval", spec.Data(train="other"), tokenizer, 64, summary)
    assert show(next(examples), tokenizer) == EXPECTED
    assert summary.rows == 1
    with pytest.raises(BadInput, match=r"^spec\.data\.eval: .*line 2"):
        next(examples)


def test_the_example_data_is_whole_and_its_evaluation_is_held_out(tokenizer):
    folder = Path(__file__).parents[2] / "examples" / "data"
    train, held_out = (
        read_file(folder / name, tokenizer) for name in ("support.jsonl", "support-eval.jsonl")
    )
    assert (len(train), len(held_out)) == (64, 6)
    assert not any(example in train for example in held_out)
