"""Pairs are read as they are published, and only what follows their prompt is trained."""

import csv
import json

import pytest

from steadytune.errors import BadInput
from tests import tiny
from tests.trainer.data.reading import assistant, read, read_file, show, system, user

ASKED = "<|start|>user\nred<|end|>\n<|start|>assistant\n"
GOOD, BAD = assistant("cat"), assistant("dog")
TEXTS = {"chosen": "cat", "rejected": "dog"}


@pytest.fixture(scope="module")
def tokenizer():
    return tiny.build_tokenizer()


def shown(examples, tokenizer):
    return [show(each, tokenizer) for example in examples for each in example.sequences]


def turn(role, text):
    return {"from": role, "value": text}


FORMS = {
    "texts": {"prompt": "red", **TEXTS},
    "a question, and an empty system message": {"system": "", "Question": "red", **TEXTS},
    "Alpaca": {"instruction": "red", "input": "", **TEXTS},
    "other names": {"input": "red", "chosen_response": "cat", "rejected_response": "dog"},
    "messages": {"prompt": [user("red")], "chosen": [GOOD], "rejected": [BAD]},
    "a text and messages": {"prompt": "red", "chosen": [GOOD], "rejected": [BAD]},
    "messages and texts": {"prompt": [user("red")], **TEXTS},
    "whole conversations": {"chosen": [user("red"), GOOD], "rejected": [user("red"), BAD]},
    "whole conversations beside their prompt": {
        "prompt": "red",
        "messages": [user("red"), GOOD],
        "chosen": [user("red"), GOOD],
        "rejected": [user("red"), BAD],
    },
    "ShareGPT": {
        "conversations": [turn("human", "red")],
        "chosen": turn("gpt", "cat"),
        "rejected": turn("gpt", "dog"),
    },
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_pair_from_json_and_from_a_table(tmp_path, tokenizer, form):
    with (table := tmp_path / "pairs.csv").open("w", newline="") as file:
        cells = [each if isinstance(each, str) else json.dumps(each) for each in FORMS[form].values()]
        csv.writer(file).writerows([FORMS[form], cells])

    examples = read(tmp_path, [FORMS[form]], tokenizer, pairs=True)

    assert shown(examples, tokenizer) == [f"{ASKED}⟦{word}<|end|>⟧\n" for word in ("cat", "dog")]
    assert read_file(table, tokenizer, pairs=True) == examples


def test_responses_in_the_shared_prefix_are_not_trained(tmp_path, tokenizer):
    before = [system("now"), user("blue"), assistant("fox"), user("red")]
    rows = {
        "whole": {"chosen": [*before, GOOD], "rejected": [*before, BAD]},
        "history": {"system": "now", "history": [["blue", "fox"]], "instruction": "red", **TEXTS},
    }

    whole, history = (read(tmp_path, [row], tokenizer, pairs=True) for row in rows.values())

    assert whole == history
    assert [text.partition("⟦")[2] for text in shown(whole, tokenizer)] == ["cat<|end|>⟧\n", "dog<|end|>⟧\n"]


def test_whole_texts_get_no_template_and_are_cut_between_words(tmp_path, tokenizer):
    row = {"chosen": "Human: red\n\nAssistant: runs here", "rejected": "Human: red\n\nAssistant: red"}

    assert shown(read(tmp_path, [row], tokenizer, pairs=True), tokenizer) == [
        "Human: red\n\nAssistant:⟦ runs here<|end|>⟧",
        "Human: red\n\nAssistant:⟦ red<|end|>⟧",
    ]


def test_named_columns_and_a_model_without_a_template(tmp_path):
    tokenizer, columns = tiny.build_tokenizer(None), {"prompt": "q", "chosen": "good", "rejected": "bad"}

    examples = read(
        tmp_path, [{"q": "red", "good": " cat", "bad": ""}], tokenizer, pairs=True, columns=columns
    )

    assert shown(examples, tokenizer) == ["red⟦ cat<|end|>⟧", "red⟦<|end|>⟧"]


def test_identical_pairs_are_counted_and_left_out(tmp_path, tokenizer):
    long, summaries = "cat " * 20, []
    answers = [
        ("cat", "dog"),
        ("cat", "cat"),
        (f"{long}cat", f"{long}dog"),
        (f"dog {long}", "cat"),
        ("", "dog"),
    ]
    rows = [{"prompt": "red", "chosen": chosen, "rejected": rejected} for chosen, rejected in answers]

    examples = read(tmp_path, rows, tokenizer, pairs=True, max_length=20, summaries=summaries)

    counts = summaries[0].model_dump(
        include={"rows", "identical", "identical_when_cut", "truncated", "dropped"}
    )
    assert counts == {"rows": 5, "identical": 1, "identicalWhenCut": 1, "truncated": 1, "dropped": 1}
    assert max(len(each.tokens) for example in examples for each in example.sequences) == 20
    assert len(examples) == 2
    with pytest.raises(BadInput, match=r"no pair of .* has responses that differ.*Raise spec.data.maxLength"):
        read(tmp_path, rows[2:3], tokenizer, pairs=True, max_length=20)


def test_the_pairs_of_one_prompt_are_held_out_together(tmp_path, tokenizer):
    rows = [{"prompt": p, "chosen": c, "rejected": "no"} for p in tiny.WORDS for c in ("cat", "dog", "fox")]

    kept = read(tmp_path, rows, tokenizer, pairs=True, evalFraction=0.3)

    prompts = [text.split("<|end|>")[0] for text in shown(kept, tokenizer)[::2]]
    assert {prompts.count(each) for each in prompts} == {3}
    assert 0 < len(kept) < len(rows)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "a", "completion": "b"}, "hold no chosen and rejected.*Name their fields"),
        ({"prompt": "a", "question": "b", **TEXTS}, "more than one prompt.*prompt: question, chosen: chosen"),
        (TEXTS, "begin differently, so they have no prompt"),
        ({"chosen": [user("a"), GOOD], "rejected": [user("b"), BAD]}, "do not answer the same prompt"),
        ({"chosen": [GOOD], "rejected": [BAD]}, "do not answer the same prompt"),
        ({"prompt": "a", "chosen": "b", "rejected": None}, "rejected is null, not text"),
        ({"prompt": "a", "context": "b", **TEXTS}, "context looks like part of the prompt"),
    ],
)
def test_what_is_no_pair_is_refused_with_its_place(tmp_path, tokenizer, row, message):
    with pytest.raises(BadInput, match=f"train.jsonl, line 1: .*{message}"):
        read(tmp_path, [row], tokenizer, pairs=True)


def test_a_supervised_job_points_to_preference(tmp_path, tokenizer):
    with pytest.raises(BadInput, match=r"add preference: {}"):
        read(tmp_path, [FORMS["texts"]], tokenizer)
