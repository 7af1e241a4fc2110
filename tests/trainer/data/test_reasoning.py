"""Reasoning, the switch that turns it on, and rows that it makes several examples of."""

import pytest

from steadytune.errors import BadInput
from steadytune_trainer.data.chat import encoding
from tests.tiny import WORDS, build_tokenizer
from tests.trainer.data import stock
from tests.trainer.data.reading import assistant, chat, read, show, shown, user
from tests.trainer.data.templates import THINKS, trained, trained_in_each

needs_trl = pytest.mark.skipif(not stock.NAMES, reason="`make test` installs TRL's templates")

PLAIN = chat(user("a"), assistant("cat"))
REASONED = chat(user("a"), assistant("cat", thinking="hm"))
TWICE = chat(*REASONED["messages"], user("b"), assistant("dog", thinking="so"))


@pytest.mark.parametrize("first", [assistant("<think>\nhm\n</think>cat"), assistant("cat", thinking="hm")])
def test_earlier_reasoning_gets_an_example_of_its_own(tmp_path, first):
    row, summaries = chat(user("a"), first, user("b"), assistant("<think>so</think>dog")), []
    tokenizer, asked = build_tokenizer(THINKS), "<|start|>user\na<|end|>\n<|start|>assistant\n"

    examples = read(tmp_path, [row], tokenizer, summaries=summaries)

    assert [show(each, tokenizer) for each in examples] == [
        f"{asked}⟦<think>hm</think>cat<|end|>⟧\n",
        f"{asked}cat<|end|>\n<|start|>user\nb<|end|>\n<|start|>assistant\n⟦<think>so</think>dog<|end|>⟧\n",
    ]
    assert (summaries[0].divided, summaries[0].repeated_tokens) == (1, len(examples[0].tokens))
    assert f"which adds {len(examples[0].tokens)} tokens" in summaries[0].describe()


def test_the_examples_of_a_row_are_held_out_cut_and_dropped_as_one(tmp_path):
    tokenizer = build_tokenizer(THINKS)
    rows = [chat(user(word), *TWICE["messages"][1:]) for word in WORDS]
    kept = [
        show(each, tokenizer).split("<|end|>")[0]
        for each in read(tmp_path, rows, tokenizer, evalFraction=0.25)
    ]
    assert (len(kept), {kept.count(each) for each in kept}) == (18, {2})

    short, _ = read(tmp_path, [TWICE], tokenizer)
    limit = len(short.tokens)
    assert [len(each.tokens) for each in read(tmp_path, [TWICE], tokenizer, max_length=limit)] == [limit] * 2
    assert len(read(tmp_path, [TWICE, REASONED], tokenizer, max_length=limit, longRows="drop")) == 1


def test_train_on_all_trains_no_response_without_its_reasoning(tmp_path):
    first, second = trained_in_each(tmp_path, TWICE, build_tokenizer(THINKS), trainOn="all")

    assert first == ["<think>hm</think>cat<|end|>"]
    assert second == ["user\na", "b<|end|>\n<|start|>assistant\n<think>so</think>dog<|end|>\n"]


def test_a_row_may_not_grow_without_bound(tmp_path, monkeypatch):
    monkeypatch.setattr(encoding, "MOST_ROW_TOKENS", 1000)
    with pytest.raises(BadInput, match="over 1,000 tokens in all"):
        read(tmp_path, [chat(*TWICE["messages"] * 10)], build_tokenizer(THINKS))


def test_a_side_of_a_pair_must_fit_one_text(tmp_path):
    row = {"chosen": TWICE["messages"], "rejected": [user("a"), assistant("fox")]}
    with pytest.raises(BadInput, match="End each side with its first response"):
        read(tmp_path, [row], build_tokenizer(THINKS), pairs=True)


@needs_trl
@pytest.mark.parametrize(
    ("name", "row", "ending"),
    [
        ("qwen3", PLAIN, "assistant\n<think>\n\n</think>\n\n⟦cat<|im_end|>⟧\n"),
        ("qwen3", PLAIN | {"enable_thinking": True}, "assistant\n⟦<think>\n\n</think>\n\ncat<|im_end|>⟧\n"),
        ("qwen3_5_nothink", REASONED, "assistant\n<think>\n⟦hm\n</think>\n\ncat<|im_end|>⟧\n"),
        ("glm4moe", REASONED, "a<|assistant|>⟦\n<think>hm</think>\ncat<|user|>⟧"),
        ("gemma4_v7", PLAIN, "model\n<|channel>thought\n<channel|>⟦cat<turn|>⟧\n"),
        ("gemma4_v7", REASONED, "model\n⟦<|channel>thought\nhm\n<channel|>cat<turn|>⟧\n"),
        (
            "gemma4_v7",
            chat(user("a"), assistant("<|channel>thought\nhm\n<channel|>cat")),
            "model\n⟦<|channel>thought\nhm\n<channel|>cat<turn|>⟧\n",
        ),
        ("deepseek_r1_distill", REASONED, "<think>\n⟦hm\n</think>\n\ncat<"),
        ("deepseek_r1_distill", PLAIN, "<think>\n⟦\n</think>\n\ncat<"),
        (
            "qwen3_8",
            chat(user("a"), assistant("<think>\nhm\n</think>\n\ncat")),
            "assistant\n<think>\n⟦hm\n</think>\n\ncat<|im_end|>⟧\n",
        ),
        (
            "mistral_medium_3_5",
            chat(
                user("a"),
                assistant([{"type": "thinking", "thinking": "hm"}, {"type": "text", "text": "cat"}]),
            ),
            '"high"}[/MODEL_SETTINGS][INST]a[/INST]⟦[THINK]hm[/THINK]cat</s>⟧',
        ),
    ],
)
def test_thinking_is_on_or_off_as_the_response_has_it(tmp_path, name, row, ending):
    tokenizer = stock.tokenizer_of(name)
    assert ending in shown(tmp_path, row, tokenizer, model=stock.model_of(name, tokenizer))


def test_a_template_may_want_reasoning_as_a_part(tmp_path):
    parts = (
        "{% for p in m.content %}"
        "{{ '[THINK]' + p.thinking + '[/THINK]' if p.type == 'thinking' else p.text }}{% endfor %}"
    )
    body = "{% if m.content is string %}{{ m.content }}{% else %}" + parts + "{% endif %}"
    tokenizer = build_tokenizer(THINKS.partition("{% set")[0] + body + THINKS.partition("{{ parts[-1] }}")[2])
    assert trained(tmp_path, REASONED, tokenizer) == ["[THINK]hm[/THINK]cat<|end|>"]


@needs_trl
def test_turns_without_reasoning_stay_one_example_unless_the_job_fixes_the_switch(tmp_path):
    tokenizer, row = stock.tokenizer_of("qwen3"), chat(*PLAIN["messages"] * 2)
    off = stock.model_of("qwen3", tokenizer, enable_thinking=False)

    assert len(read(tmp_path, [row], tokenizer, summaries=(found := []))) == 1
    assert "trained with enable_thinking: false" in found[0].describe()
    assert trained_in_each(tmp_path, row, tokenizer, model=off) == [["cat<|im_end|>"]] * 2
    with pytest.raises(BadInput, match=r"has reasoning, but .* turn thinking off"):
        read(tmp_path, [REASONED], tokenizer, model=off)


@needs_trl
@pytest.mark.parametrize(
    ("fields", "effort"),
    [
        ({}, "high"),
        ({"reasoning_effort": "low"}, "low"),
        ({"reasoning_effort": None}, "high"),
        ({"chat_template_kwargs": {"reasoning_effort": "low"}}, "low"),
        ({"chat_template_kwargs": '{"reasoning_effort": "low", "tokenize": true}'}, "low"),
    ],
)
def test_a_rows_variables_win_over_the_jobs(tmp_path, fields, effort):
    tokenizer, summaries = stock.tokenizer_of("gptoss"), []
    model = stock.model_of("gptoss", tokenizer, reasoning_effort="high")

    assert f"Reasoning: {effort}\n" in shown(
        tmp_path, REASONED | fields, tokenizer, model=model, summaries=summaries
    )
    assert not summaries[0].unused_fields
