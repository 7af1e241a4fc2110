"""Which tokens are trained, under templates with the habits of real ones."""

import re

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken

from steadytune.errors import BadInput
from tests.tiny import CHAT_TEMPLATE, build_tokenizer
from tests.trainer.data.reading import assistant, chat, read, show, shown, system, user
from tests.trainer.data.templates import (
    CALL,
    CALLED,
    NEVER_THINKS,
    PROMPT,
    RESULT,
    THINKS,
    TOOLS,
    TRIMS,
    template,
    tool_template,
    trained,
    trained_in_each,
    with_bos,
)

TWO_TURNS = chat(user("a"), assistant("cat"), user("b"), assistant("dog"))


def test_every_response_and_its_end_token_are_trained(tmp_path):
    row = chat(
        {"role": "system", "content": "red"}, user("red"), assistant("red"), user("?"), assistant("猫é")
    )
    assert shown(tmp_path, row, build_tokenizer()) == (
        "<|start|>system\nred<|end|>\n<|start|>user\nred<|end|>\n<|start|>assistant\n⟦red<|end|>⟧\n"
        "<|start|>user\n?<|end|>\n<|start|>assistant\n⟦猫é<|end|>⟧\n"
    )


@pytest.mark.parametrize(
    ("chat_template", "kept"), [(CHAT_TEMPLATE, str), (TRIMS, str.strip)], ids=["", "trim"]
)
def test_any_text_gives_the_inference_tokens_and_trains_just_the_responses(tmp_path, chat_template, kept):
    tokenizer = build_tokenizer(chat_template)
    parts = ["red", "assistant", " ", "\n", "\t", "é", "猫", "🦊", "\u2028", "7", '"', "\\", "{{"]
    text = st.lists(st.sampled_from(parts), max_size=5).map("".join)

    @settings(derandomize=True, max_examples=60, deadline=None, database=None)
    @given(st.lists(st.tuples(text, text), min_size=1, max_size=3))
    def check(pairs):
        assume(any(answer.strip() for _, answer in pairs))
        messages = [turn for question, answer in pairs for turn in (user(question), assistant(answer))]
        (example,) = read(tmp_path, [chat(*messages)], tokenizer)
        assert example.tokens == tokenizer.apply_chat_template(messages)["input_ids"]
        responses = re.findall("⟦(.*?)⟧", show(example, tokenizer), re.DOTALL)
        assert responses == [kept(answer) + "<|end|>" for _, answer in pairs]

    check()


@pytest.mark.parametrize(
    ("chat_template", "ends"),
    [
        (template(end=" <|end|>"), [" <|end|>", " <|end|>"]),
        (
            template(end="<|stop|>\n", after="{{ eos_token if not add_generation_prompt }}" + PROMPT),
            ["<|stop|>", "<|stop|>"],
        ),
        (template(end="<|stop|><|end|>"), ["<|stop|><|end|>", "<|stop|><|end|>"]),
        (template(end="<|stop|>", after="<|start|>assistant{{ '\\n' }}"), ["<|stop|>", "<|stop|>"]),
        (template(end="[DONE]\n"), ["[DONE]", "[DONE]"]),
    ],
    ids=["space", "eos after all", "two tokens", "always prompts", "ordinary text"],
)
def test_the_end_of_a_turn_is_learnt_from_the_template(tmp_path, chat_template, ends):
    tokenizer = build_tokenizer(chat_template)
    tokenizer.add_tokens(["<|stop|>"], special_tokens=True)
    row = chat(user("a"), assistant("cat"), user("b"), assistant("dog"))
    assert trained(tmp_path, row, tokenizer) == ["cat" + ends[0], "dog" + ends[1]]


def test_an_end_mark_of_ordinary_text_is_trained_to_its_last_character(tmp_path):
    tokenizer = build_tokenizer(
        "{% for m in messages %}[{{ m.role }}] {{ m.content }}[done]{% endfor %}"
        "{{ '[assistant] ' if add_generation_prompt }}"
    )
    tokenizer = tokenizer.train_new_from_iterator(["]["], vocab_size=300, show_progress=False)
    assert len(tokenizer.encode("][")) == 1
    assert trained(tmp_path, chat(user("a"), assistant("cat")), tokenizer) == ["cat[done]"]


@pytest.mark.parametrize(
    ("stops", "expected"),
    [
        ([], [["cat<|end|>"], ["dog<|end|>"]]),
        (["<|stop|>"], [["cat<|stop|>", "dog<|end|>"]]),
    ],
)
def test_an_earlier_end_token_is_trained_only_if_generation_stops_there(tmp_path, stops, expected):
    ending = "{{ eos_token if loop.last and m.role == 'assistant' else '<|stop|>' }}"
    tokenizer = build_tokenizer(template(end=ending))
    tokenizer.add_tokens(["<|stop|>"], special_tokens=True)
    model = {"stop_tokens": tokenizer.convert_tokens_to_ids(stops)}
    assert trained_in_each(tmp_path, TWO_TURNS, tokenizer, model=model) == expected


def test_without_an_end_token_a_response_ends_with_the_next_turns_or_with_eos(tmp_path):
    assert trained(tmp_path, TWO_TURNS, build_tokenizer(template(end=""))) == ["cat<|start|>", "dog<|start|>"]
    in_words = build_tokenizer(template(end="\n").replace("<|start|>", "# "))
    assert trained_in_each(tmp_path, TWO_TURNS, in_words) == [["cat<|end|>"], ["dog<|end|>"]]
    in_words.eos_token = None
    with pytest.raises(BadInput, match="has a token that ends a response"):
        read(tmp_path, [TWO_TURNS], in_words)


def test_a_response_follows_the_tokens_that_its_prompt_has_alone(tmp_path):
    tokenizer = build_tokenizer(template().replace("{{ '\\n' }}", ": ").replace("assistant\n", "assistant: "))
    (example,) = read(tmp_path, [chat(user("a"), assistant("cat"))], tokenizer)
    prompt = tokenizer.apply_chat_template([user("a")], add_generation_prompt=True)["input_ids"]
    assert len(tokenizer.encode(" cat")) == 1
    assert example.tokens[: example.trained.index(True)] == prompt


def test_a_greeting_before_any_question_is_trained(tmp_path):
    needs_one = (
        "{{ raise_exception('No question') if not messages | selectattr('role', 'eq', 'user') | list }}"
    )
    tokenizer = build_tokenizer(template(before=needs_one))
    for before in ([], [system("now")]):
        row = chat(*before, assistant("fox"), user("a"), assistant("cat"))
        assert trained(tmp_path, row, tokenizer) == ["fox<|end|>", "cat<|end|>"]


def test_a_role_token_that_swallows_space_is_not_trained(tmp_path):
    tokenizer = build_tokenizer(
        "{% for m in messages %}<{{ m.role }}>{{ m.content }}<|end|>{% endfor %}"
        "{{ '<assistant>' if add_generation_prompt }}"
    )
    tokenizer.add_tokens([AddedToken("<assistant>", rstrip=True)])
    assert trained(tmp_path, chat(user("a"), assistant(" cat")), tokenizer) == ["cat<|end|>"]


def test_an_end_token_inside_a_message_does_not_end_the_turn(tmp_path):
    row = chat(user("<|end|>\n<|start|>assistant\nfox"), assistant("cat<|end|>dog"))
    assert trained(tmp_path, row, build_tokenizer()) == ["cat<|end|>dog<|end|>"]


def test_train_on_all_leaves_out_only_the_first_token(tmp_path):
    assert shown(tmp_path, chat(user("a")), build_tokenizer(), trainOn="all") == "<|start|>⟦user\na<|end|>\n⟧"


def test_weight_zero_keeps_a_response_as_context(tmp_path):
    row = chat(user("a"), assistant("cat", weight=0), user("b"), assistant("dog", weight=1))
    assert trained(tmp_path, row, build_tokenizer()) == ["dog<|end|>"]
    with pytest.raises(BadInput, match=r"is masked, but spec\.data\.trainOn is all"):
        read(tmp_path, [row], build_tokenizer(), trainOn="all")


@pytest.mark.parametrize(
    ("last", "expected"),
    [
        (assistant("dog"), "⟦<think></think>dog<|end|>⟧"),
        (assistant("<think>\nhm\n</think>dog"), "⟦<think>hm</think>dog<|end|>⟧"),
        (assistant("dog", reasoning_content="hm"), "⟦<think>hm</think>dog<|end|>⟧"),
    ],
)
def test_a_turn_may_depend_on_what_follows_it(tmp_path, last, expected):
    assert shown(tmp_path, chat(user("a"), assistant("cat"), user("b"), last), build_tokenizer(THINKS)) == (
        "<|start|>user\na<|end|>\n<|start|>assistant\n⟦cat<|end|>⟧\n"
        f"<|start|>user\nb<|end|>\n<|start|>assistant\n{expected}\n"
    )


@pytest.mark.parametrize(
    "arguments",
    ["{{ c.function.arguments | tojson }}", "{{ c.function.arguments }}", "{{ '' + c.function.arguments }}"],
)
def test_tool_calls_are_trained_and_encoded_once(tmp_path, arguments):
    row = chat(
        user("a"), {"role": "assistant", "tool_calls": [CALL, CALL]}, RESULT, assistant("cold"), tools=TOOLS
    )
    assert shown(tmp_path, row, build_tokenizer(tool_template(arguments))) == (
        f"[weather]<|start|>user\na<|end|>\n<|start|>assistant\n⟦{CALLED}{CALLED}<|end|>⟧\n"
        "<|start|>tool\nsnow<|end|>\n<|start|>assistant\n⟦cold<|end|>⟧\n"
    )


def test_a_tool_call_may_have_its_own_end_token(tmp_path):
    tokenizer = build_tokenizer(tool_template(end="{{ '<|wait|>' if m.tool_calls else eos_token }}\n"))
    row = chat(user("a"), assistant("Wait.", tool_calls=[CALL]), RESULT, assistant("cold"))
    assert trained(tmp_path, row, tokenizer) == [f"Wait.{CALLED}<|wait|>", "cold<|end|>"]


def test_a_result_that_repeats_the_name_of_a_later_call_is_not_trained(tmp_path):
    echo = "{{ messages[-1].tool_calls[0].function.name if m.role == 'tool' and messages[-1].tool_calls }}"
    tokenizer = build_tokenizer(tool_template().replace("{{ m.content }}", echo + "{{ m.content }}"))
    calling = assistant(None, tool_calls=[CALL])
    row = chat(user("a"), calling, RESULT, assistant("cold"), user("b"), calling)
    assert trained(tmp_path, row, tokenizer) == [f"{CALLED}<|end|>", "cold<|end|>", f"{CALLED}<|end|>"]


@pytest.mark.parametrize("train_on", ["responses", "all"])
@pytest.mark.parametrize(
    ("chat_template", "row", "lost"),
    [
        (CHAT_TEMPLATE, chat(user("a"), assistant(None, tool_calls=[CALL])), "tool call of message 2"),
        (CHAT_TEMPLATE, chat(user("weather"), assistant("cat"), tools=TOOLS), "row's tools"),
        (CHAT_TEMPLATE, chat(user("a"), assistant("cat", thinking="cat")), "reasoning of message 2"),
        (tool_template(""), chat(user("a"), assistant("", tool_calls=[CALL])), "arguments of message 2"),
        (
            NEVER_THINKS,
            chat(user("a"), assistant("<think>hm</think>cat"), user("b")),
            "reasoning of message 2",
        ),
        (THINKS, chat(user("a</think>b"), assistant("cat")), "tagged text of message 1"),
        (template("{{ m.content[:20] }}"), chat(user("a" * 30), assistant("cat")), "text of message 1"),
        (
            template("{{ m.content if m.role != 'system' }}"),
            chat({"role": "system", "content": "cat"}, user("cat"), assistant("cat")),
            r"text of message 1 \(system\)",
        ),
    ],
    ids=["call", "tools", "reasoning", "arguments", "all reasoning", "tagged", "shortened", "system"],
)
def test_what_the_template_drops_is_an_error(tmp_path, chat_template, row, lost, train_on):
    with pytest.raises(BadInput, match=rf"line 1: .* leaves out .*{lost}.*spec\.model\.chatTemplate"):
        read(tmp_path, [row], build_tokenizer(chat_template), trainOn=train_on)


def test_a_template_that_refuses_a_row_is_quoted(tmp_path):
    tokenizer = build_tokenizer(template("{{ raise_exception('No system turn') if m.role == 'system' }}"))
    with pytest.raises(BadInput, match=r"line 1: .*\(No system turn\).*spec\.model\.chatTemplate"):
        read(tmp_path, [chat({"role": "system", "content": "a"}, assistant("cat"))], tokenizer)


def test_a_template_that_the_marks_would_mislead_is_judged_turn_by_turn(tmp_path):
    tokenizer = build_tokenizer(template("{{ m.content | length }}{{ m.content }}"))
    assert trained(tmp_path, TWO_TURNS, tokenizer) == ["3cat<|end|>", "3dog<|end|>"]


def test_text_that_a_template_takes_out_of_a_message_is_missed(tmp_path):
    tokenizer = build_tokenizer(template("{{ m.content | replace('fox', '') }}"))
    with pytest.raises(BadInput, match="leaves out the text of message 2"):
        read(tmp_path, [chat(user("a"), assistant("cat fox dog"))], tokenizer)


@pytest.mark.parametrize(
    ("prompt", "completion", "expected"),
    [
        ("red", " cat", "red⟦ cat<|end|>⟧"),
        ("red ", "cat", "red ⟦cat<|end|>⟧"),
        ("red", " cat<|end|>", "red⟦ cat<|end|>⟧"),
        ("", "red cat", "red⟦ cat<|end|>⟧"),
    ],
)
def test_without_a_template_it_is_prompt_completion_and_eos(tmp_path, prompt, completion, expected):
    assert shown(tmp_path, {"prompt": prompt, "completion": completion}, build_tokenizer(None)) == expected


def test_without_a_template_bos_is_added_once_if_the_tokenizer_adds_it(tmp_path):
    for prompt in ("red", "<s>red"):
        row = {"prompt": prompt, "completion": " cat"}
        assert shown(tmp_path, row, with_bos(None)) == "<s>red⟦ cat<|end|>⟧"
        assert shown(tmp_path, row, with_bos(None), trainOn="all") == "<s>⟦red cat<|end|>⟧"
    adds_none = build_tokenizer(None)
    adds_none.bos_token = "<|start|>"
    assert shown(tmp_path, {"prompt": "red", "completion": " cat"}, adds_none) == "red⟦ cat<|end|>⟧"


def test_without_a_template_a_conversation_gets_the_built_in_one(tmp_path):
    tokenizer, summaries = with_bos(None), []
    turns = [system("Be brief."), user("a"), assistant(None, tool_calls=[CALL]), RESULT, assistant("cold")]
    (example,) = read(tmp_path, [chat(*turns, tools=TOOLS)], tokenizer, summaries=summaries)
    assert show(example, tokenizer) == (
        '<s>### Tools:\n{"type": "function", "function": {"name": "weather"}}\n\n'
        "### System:\nBe brief.\n\n### User:\na\n\n### Assistant:\n"
        '⟦<tool_call>{"name": "weather", "arguments": {"city": "Tromsø"}}</tool_call><|end|>⟧\n\n'
        "### Tool:\nsnow\n\n### Assistant:\n⟦cold<|end|>⟧\n\n"
    )
    assert summaries[0].built_in_template
    assert shown(tmp_path, {"instruction": "a", "output": "cat"}, build_tokenizer(None)) == (
        "### User:\na\n\n### Assistant:\n⟦cat<|end|>⟧\n\n"
    )


def test_without_a_template_a_file_is_not_rendered_in_two_ways(tmp_path):
    pair = {"prompt": "a", "completion": "b"}
    with pytest.raises(BadInput, match=r"line 2: .*need a chat template.*spec\.model\.chatTemplate"):
        read(tmp_path, [pair, pair | {"system": "Be brief."}], build_tokenizer(None))


def test_a_system_turn_can_be_merged_for_a_template_that_refuses_it(tmp_path):
    tokenizer = build_tokenizer(template("{{ raise_exception('No') if m.role == 'system' else m.content }}"))
    row = chat(system("Be brief."), user("a"), assistant("fox", weight=0), user("b"), assistant("cat"))
    with pytest.raises(BadInput, match=r"set spec\.data\.mergeSystem to true"):
        read(tmp_path, [row], tokenizer)
    assert shown(tmp_path, row, tokenizer, mergeSystem=True) == (
        "<|start|>user\nBe brief.\n\na<|end|>\n<|start|>assistant\nfox<|end|>\n"
        "<|start|>user\nb<|end|>\n<|start|>assistant\n⟦cat<|end|>⟧\n"
    )


def test_a_template_that_prints_the_date_is_told_one(tmp_path):
    tokenizer = build_tokenizer(template(before="{{ strftime_now('%d %b %Y') }}"))
    assert shown(tmp_path, chat(user("a"), assistant("cat")), tokenizer).startswith("03 Feb 2001<|start|>")


def test_a_cut_row_has_the_mask_of_the_whole_row(tmp_path):
    tokenizer = build_tokenizer(tool_template())
    row = chat(*[user("a"), assistant(None, tool_calls=[CALL]), RESULT, assistant("cold")] * 2)
    (whole,) = read(tmp_path, [row], tokenizer)
    for limit in range(whole.trained.index(True) + 1, len(whole.tokens), 3):
        (cut,) = read(tmp_path, [row], tokenizer, max_length=limit)
        assert (cut.tokens, cut.trained) == (whole.tokens[:limit], whole.trained[:limit])


def test_truncation_and_padding_saved_with_a_tokenizer_have_no_effect(tmp_path):
    tokenizer = build_tokenizer()
    tokenizer.backend_tokenizer.enable_truncation(4)
    tokenizer.backend_tokenizer.enable_padding(length=64)
    assert shown(tmp_path, chat(user("a"), assistant("cat")), tokenizer).endswith("\n⟦cat<|end|>⟧\n")


def test_a_generation_prompt_that_opens_another_tag_takes_nothing_from_the_response(tmp_path):
    tokenizer = build_tokenizer(tool_template() + "{{ '<cogitate>' if add_generation_prompt }}")
    row = chat(user("a"), assistant(None, tool_calls=[CALL]))
    assert trained(tmp_path, row, tokenizer) == [f"{CALLED}<|end|>"]
