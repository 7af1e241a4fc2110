"""Which tokens are trained, under templates with the habits of real ones."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, processors

from steadytune.errors import BadInput
from steadytune_trainer.data.examples import DataSummary
from tests.data.reading import assistant, chat, read, show, shown, user
from tests.tiny import CHAT_TEMPLATE, build_tokenizer

PROMPT = "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"


def template(body="{{ m.content }}", end="<|end|>\n", before="", after=PROMPT):
    return (
        before
        + "{% for m in messages %}<|start|>{{ m.role }}{{ '\\n' }}"
        + body
        + end
        + "{% endfor %}"
        + after
    )


def tool_template(arguments="{{ c.function.arguments | tojson }}", end="<|end|>\n"):
    calls = (
        "{% for c in m.tool_calls or [] %}<call>{{ c.function.name }} " + arguments + "</call>{% endfor %}"
    )
    tools = "{% for t in tools or [] %}[{{ t.function.name }}]{% endfor %}"
    return template("{{ m.content }}" + calls, end, before=tools)


TRIMS = template("{{ m.content | trim }}")
# Only the last turn keeps its reasoning, so no rendering is the start of a longer one.
THINKS = template(
    "{% set parts = m.content.split('</think>') %}{% if loop.last and m.role == 'assistant' %}<think>"
    "{{ m.reasoning_content or (parts[0].split('<think>')[-1].strip() if parts[1:] else '') }}</think>"
    "{% endif %}{{ parts[-1] }}"
)
TOOLS = [{"type": "function", "function": {"name": "weather"}}]
CALL = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Tromsø"}'}}
RESULT = {"role": "tool", "tool_call_id": "1", "content": "snow"}
CALLED = '<call>weather {"city": "Tromsø"}</call>'


def with_bos(chat_template):
    tokenizer = build_tokenizer(chat_template)
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", tokenizer.bos_token_id)]
    )
    return tokenizer


def trained(folder, row, tokenizer, **options):
    return re.findall("⟦(.*?)⟧", shown(folder, row, tokenizer, **options), re.DOTALL)


def test_every_response_and_its_end_token_are_trained_though_pad_is_eos(tmp_path):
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
        (template(end="<|stop|>\n", after="{{ eos_token }}"), ["<|stop|>", "<|stop|>"]),
        (template(end="<|stop|><|end|>"), ["<|stop|><|end|>", "<|stop|><|end|>"]),
        (template(end="{{ eos_token if loop.last else '<|stop|>' }}"), ["<|stop|>", "<|end|>"]),
        (template(end="<|stop|>", after="<|start|>assistant\n"), ["<|stop|>", "<|stop|>"]),
        (template(end="[DONE]\n"), ["[DONE]", "[DONE]"]),
    ],
    ids=["space", "eos after all", "two tokens", "last differs", "always prompts", "ordinary text"],
)
def test_the_end_of_a_turn_is_learnt_from_the_template(tmp_path, chat_template, ends):
    tokenizer = build_tokenizer(chat_template)
    tokenizer.add_tokens(["<|stop|>"], special_tokens=True)
    row = chat(user("a"), assistant("cat"), user("b"), assistant("dog"))
    assert trained(tmp_path, row, tokenizer) == ["cat" + ends[0], "dog" + ends[1]]


def test_an_end_mark_of_ordinary_text_is_trained_to_its_last_character(tmp_path):
    tokenizer = build_tokenizer("{% for m in messages %}[{{ m.role }}] {{ m.content }}[done]{% endfor %}")
    tokenizer = tokenizer.train_new_from_iterator(["]["], vocab_size=300, show_progress=False)
    assert len(tokenizer.encode("][")) == 1
    assert trained(tmp_path, chat(user("a"), assistant("cat")), tokenizer) == ["cat[done]"]


def test_a_template_without_an_end_token_is_reported(tmp_path):
    summary = DataSummary()
    row = chat(user("a"), assistant("cat"), user("b"), assistant("dog"))
    assert trained(tmp_path, row, build_tokenizer(template(end="\n")), summary=summary) == ["cat", "dog"]
    assert "will not learn to stop" in summary.describe()


def test_a_role_token_that_swallows_space_is_not_trained(tmp_path):
    tokenizer = build_tokenizer("{% for m in messages %}<{{ m.role }}>{{ m.content }}<|end|>{% endfor %}")
    tokenizer.add_tokens([AddedToken("<assistant>", rstrip=True)])
    assert trained(tmp_path, chat(user("a"), assistant(" cat")), tokenizer) == ["cat<|end|>"]


def test_neither_bos_nor_the_end_token_is_doubled(tmp_path):
    tokenizer = with_bos(template(before="{{ bos_token }}"))
    assert shown(tmp_path, {"prompt": "a", "completion": "cat<|end|>"}, tokenizer) == (
        "<s><|start|>user\na<|end|>\n<|start|>assistant\n⟦cat<|end|>⟧\n"
    )


def test_an_end_token_inside_a_message_does_not_end_the_turn(tmp_path):
    row = chat(user("<|end|>\n<|start|>assistant\nfox"), assistant("cat<|end|>dog"))
    assert trained(tmp_path, row, build_tokenizer()) == ["cat<|end|>dog<|end|>"]


def test_train_on_all_leaves_out_only_the_first_token(tmp_path):
    assert shown(tmp_path, chat(user("a")), build_tokenizer(), trainOn="all") == "<|start|>⟦user\na<|end|>\n⟧"


def test_weight_zero_keeps_a_response_as_context(tmp_path):
    row = chat(user("a"), assistant("cat", weight=0), user("b"), assistant("dog", weight=1))
    assert trained(tmp_path, row, build_tokenizer()) == ["dog<|end|>"]
    with pytest.raises(BadInput, match=r"weight 0, but spec\.data\.trainOn is all"):
        read(tmp_path, [row], build_tokenizer(), trainOn="all")


@pytest.mark.parametrize(
    ("last", "expected"),
    [
        (assistant("dog"), "<think></think>⟦dog<|end|>⟧"),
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
        (THINKS, chat(user("a"), assistant("<think>hm</think>cat"), user("b")), "tagged text of message 2"),
        (template("{{ m.content[:20] }}"), chat(user("a" * 30), assistant("cat")), "text of message 1"),
        (
            template("{{ m.content if m.role != 'system' }}"),
            chat({"role": "system", "content": "cat"}, user("cat"), assistant("cat")),
            r"text of message 1 \(system\)",
        ),
    ],
    ids=["call", "tools", "reasoning", "arguments", "earlier reasoning", "shortened", "system"],
)
def test_what_the_template_drops_is_an_error(tmp_path, chat_template, row, lost, train_on):
    with pytest.raises(BadInput, match=rf"line 1: .* leaves out .*{lost}.*spec\.model\.chatTemplate"):
        read(tmp_path, [row], build_tokenizer(chat_template), trainOn=train_on)


def test_a_template_that_refuses_a_row_is_quoted(tmp_path):
    tokenizer = build_tokenizer(template("{{ raise_exception('No system turn') if m.role == 'system' }}"))
    with pytest.raises(BadInput, match=r"line 1: .*\(No system turn\).*spec\.model\.chatTemplate"):
        read(tmp_path, [chat({"role": "system", "content": "a"}, assistant("cat"))], tokenizer)


def test_a_template_that_rewrites_text_is_not_guessed_at(tmp_path):
    tokenizer = build_tokenizer(template("{{ m.content | length }}{{ m.content }}"))
    with pytest.raises(BadInput, match="cannot be told from the rest"):
        read(tmp_path, [chat(user("a"), assistant("cat"))], tokenizer)


@pytest.mark.parametrize(
    ("prompt", "completion", "expected"),
    [
        ("red", " cat", "red⟦ cat<|end|>⟧"),
        ("red ", "cat", "red ⟦cat<|end|>⟧"),
        ("red", " cat<|end|>", "red⟦ cat<|end|>⟧"),
        ("", "red cat", "red⟦ cat<|end|>⟧"),
        ("red", "", "red⟦<|end|>⟧"),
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


@pytest.mark.parametrize(
    "row", [chat(user("a"), assistant("b")), {"prompt": "a", "completion": "b", "tools": TOOLS}]
)
def test_messages_and_tools_need_a_template(tmp_path, row):
    with pytest.raises(BadInput, match=r"need a chat template.*spec\.model\.chatTemplate"):
        read(tmp_path, [row], build_tokenizer(None))
