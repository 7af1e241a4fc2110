"""Plain text, long rows, and rows with nothing to train."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from steadytune import spec
from steadytune.errors import BadInput
from steadytune.status.data import Lengths
from steadytune_trainer.data.sources.files import find
from steadytune_trainer.data.sources.request import Request
from steadytune_trainer.data.tokens.examples import ExampleMaker
from steadytune_trainer.data.tokens.preparation import read_examples
from steadytune_trainer.data.tokens.tally import Tally
from tests.manual import REPOSITORY
from tests.tiny import WORDS, build_tokenizer
from tests.trainer.data.reading import NOW, assistant, chat, read, read_file, show, shown, user
from tests.trainer.data.templates import with_bos

CHAT = chat(user("red"), assistant("42"))
UNEVEN = [
    {"prompt": "red", "completion": " cat dog"},
    {"prompt": "red", "completion": " cat dog fox runs"},
    {"prompt": "red green blue cat", "completion": " dog fox runs here"},
    {"prompt": "red", "completion": " "},
]


@pytest.fixture(scope="module")
def tokenizer():
    return build_tokenizer()


@pytest.fixture(scope="module")
def base():
    return build_tokenizer(None)


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("red cat", {}, "red⟦ cat<|end|>⟧"),
        ("Q: red A: cat", {"responseMarker": "A:"}, "Q: red A:⟦ cat<|end|>⟧"),
        ("Q:a A:b Q:c A:d", {"responseMarker": "A:", "promptMarker": "Q:"}, "Q:a A:⟦b ⟧Q:c A:⟦d<|end|>⟧"),
        ("Q:a A:b Q:c", {"responseMarker": "A:", "promptMarker": "Q:"}, "Q:a A:⟦b ⟧Q:c<|end|>"),
    ],
)
def test_plain_text_takes_no_template(tmp_path, tokenizer, text, options, expected):
    assert shown(tmp_path, {"text": text, "id": 1}, tokenizer, **options) == expected


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "Q:a A:b Q:c A:d"}, r"more than once.*spec\.data\.promptMarker"),
        ({"text": "Q:a B:b"}, 'has a response after "A:"'),
        (CHAT, "responseMarker is for plain text"),
    ],
)
def test_a_marker_that_does_not_fit_the_rows_is_an_error(tmp_path, tokenizer, row, message):
    with pytest.raises(BadInput, match=message):
        read(tmp_path, [row], tokenizer, responseMarker="A:")


@pytest.mark.parametrize("build", [build_tokenizer, with_bos])
def test_long_text_is_split_and_each_token_is_trained_once(tmp_path, build):
    tokenizer = build(None)

    @settings(derandomize=True, max_examples=40, deadline=None, database=None)
    @given(st.lists(st.sampled_from(WORDS), min_size=1, max_size=30).map(" ".join), st.integers(2, 9))
    def check(text, limit):
        summaries, whole = [], [*tokenizer.encode(text), tokenizer.eos_token_id]
        pieces = read(tmp_path, [{"text": text}], tokenizer, max_length=limit, summaries=summaries)
        assert [token for piece in pieces for token in piece.tokens[1:]] == whole[1:]
        for piece in pieces:
            assert len(piece.tokens) <= limit
            assert piece.trained == [False] + [True] * (len(piece.tokens) - 1)
            assert tokenizer.bos_token_id in (None, piece.tokens[0])
        assert (summaries[0].split, summaries[0].examples) == (len(whole) > limit, len(pieces))

    check()


def test_long_rows_are_cut_and_those_without_a_target_are_dropped(tmp_path, base):
    summaries = []
    examples = read(tmp_path, UNEVEN, base, max_length=4, summaries=summaries)
    assert [show(example, base) for example in examples] == ["red⟦ cat dog<|end|>⟧", "red⟦ cat dog fox⟧"]
    assert summaries[0].rows == 4
    assert summaries[0].describe() == (
        "2 examples (prompt/completion) with 8 tokens, 6 of them trained; the longest row has 9. "
        "Note: 1 example cut to spec.data.maxLength; 2 rows dropped with nothing to train on."
    )


def test_long_rows_can_be_dropped_or_be_an_error(tmp_path, base):
    summaries = []
    (example,) = read(tmp_path, UNEVEN, base, max_length=4, longRows="drop", summaries=summaries)
    assert show(example, base) == "red⟦ cat dog<|end|>⟧"
    assert (summaries[0].too_long, summaries[0].dropped, summaries[0].truncated) == (2, 1, 0)
    with pytest.raises(BadInput, match=r"line 2: the row has 6 tokens, and spec\.data\.maxLength is 4"):
        read(tmp_path, UNEVEN, base, max_length=4, longRows="fail")


def test_the_percentiles_of_the_lengths(tmp_path, base):
    summaries = []
    read(tmp_path, [{"text": " cat" * words} for words in range(100, 0, -1)], base, summaries=summaries)
    assert summaries[0].lengths == Lengths(min=2, median=51, p90=91, p99=100, max=101)


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([], {}, "has no rows"),
        ([CHAT], {"split": "train[1:]"}, r"no rows in train\[1:\]\. Widen spec\.data\.split"),
        ([chat(user("a")), chat(user("a"), assistant(""))], {}, "has a response"),
        ([CHAT], {}, r"begins after the first 4 tokens.*Raise spec\.data\.maxLength"),
        ([CHAT], {"longRows": "drop"}, "more than 4 tokens, and is dropped"),
    ],
)
def test_nothing_left_is_an_error_with_its_cause(tmp_path, tokenizer, rows, options, message):
    with pytest.raises(BadInput, match=rf"^spec\.data\.train: .*{message}"):
        read(tmp_path, rows, tokenizer, max_length=4, **options)


def test_rows_are_read_only_as_they_are_asked_for(tmp_path, tokenizer):
    (tmp_path / "eval.jsonl").write_text(json.dumps(CHAT) + "\nbroken\n")
    data, tally = spec.Data(train="other", eval="eval.jsonl"), Tally()
    source = find(tmp_path, data, *Request.eval(data))
    examples = read_examples(source, ExampleMaker(tokenizer, data, NOW), tally)
    assert show(next(examples), tokenizer).endswith("⟦42<|end|>⟧\n")
    assert tally.counts["rows"] == 1
    with pytest.raises(BadInput, match=r"^spec\.data\.eval: .*line 2"):
        next(examples)


def test_the_example_data_is_whole_and_its_evaluation_is_held_out(tokenizer):
    folder = REPOSITORY / "examples" / "data"
    train, held_out = (
        read_file(folder / name, tokenizer) for name in ("support.jsonl", "support-eval.jsonl")
    )
    assert (len(train), len(held_out)) == (64, 6)
    assert not any(example in train for example in held_out)


def test_long_text_with_a_marker_keeps_the_pieces_that_have_a_response(tmp_path, base):
    row = {"text": "red green blue here now cat dog fox runs"}
    examples = read(tmp_path, [row], base, max_length=4, responseMarker="now")
    assert [show(example, base) for example in examples] == [" here now⟦ cat dog⟧", " dog⟦ fox runs<|end|>⟧"]


def test_without_max_length_only_plain_text_is_split(tmp_path, tokenizer):
    long = " cat" * 3000
    (example,) = read(tmp_path, [chat(user("red"), assistant(long))], tokenizer, model={"most_tokens": 4000})
    assert sum(example.trained) == 3001
    assert [len(each.tokens) for each in read(tmp_path, [{"text": long}], tokenizer)] == [2048, 954]
