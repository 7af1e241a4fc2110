"""The faults in tokens and masks that users of other fine-tuning tools report, one test each."""

import pytest

from steadytune.errors import BadInput
from tests.tiny import CHAT_TEMPLATE, build_tokenizer
from tests.trainer.data.reading import assistant, chat, read, show, shown, user
from tests.trainer.data.templates import CALL, CALLED, THINKS, template, tool_template, trained, with_bos

ROWS = [chat(user("red"), assistant("cat")), {"prompt": "red", "completion": "cat"}, {"text": "red cat"}]
CASES = [(chat_template, row) for chat_template in (template(before="{{ bos_token }}"), None) for row in ROWS]


@pytest.mark.parametrize(("chat_template", "row"), CASES)
def test_pad_being_eos_does_not_mask_the_end_token(tmp_path, chat_template, row):
    tokenizer = with_bos(chat_template)
    (example,) = read(tmp_path, [row], tokenizer)
    targets = [token for token, is_trained in zip(example.tokens, example.trained, strict=True) if is_trained]
    assert targets[-1] == tokenizer.eos_token_id == tokenizer.pad_token_id


@pytest.mark.parametrize(("chat_template", "row"), [*CASES, (None, {"text": "<s>red cat"})])
def test_there_are_never_two_bos_tokens(tmp_path, chat_template, row):
    text = shown(tmp_path, row, with_bos(chat_template))
    assert text.rindex("<s>") == 0


@pytest.mark.parametrize("chat_template", [CHAT_TEMPLATE, None], ids=["template", "base"])
@pytest.mark.parametrize(
    "row",
    [
        chat(user("red"), assistant("cat<|end|>\n")),
        {"prompt": "red", "completion": "cat<|end|>"},
        {"text": "red cat<|end|>\n"},
    ],
)
def test_there_are_never_two_end_tokens(tmp_path, chat_template, row):
    text = shown(tmp_path, row, build_tokenizer(chat_template))
    assert text.partition("cat")[2].count("<|end|>") == 1


def test_masks_need_no_generation_markers_and_are_not_misled_by_them(tmp_path):
    row = chat(user("a"), assistant("cat"), user("b"), assistant("dog"))
    for body in ("{{ m.content }}", "{% generation %}{{ m.content }}{% endgeneration %}"):
        assert trained(tmp_path, row, build_tokenizer(template(body))) == ["cat<|end|>", "dog<|end|>"]


def test_turns_are_not_rendered_one_at_a_time(tmp_path):
    tokenizer = build_tokenizer(THINKS)
    turns = [user("a"), assistant("cat"), user("b"), assistant("dog")]
    whole, first = (tokenizer.apply_chat_template(each)["input_ids"] for each in (turns, turns[:2]))
    assert whole[: len(first)] != first, "with this template it would show"
    assert read(tmp_path, [chat(*turns)], tokenizer)[0].tokens == whole


@pytest.mark.parametrize("arguments", ['{"city": "Tromsø"}', {"city": "Tromsø"}])
def test_tool_arguments_are_not_encoded_twice(tmp_path, arguments):
    call = CALL | {"function": {"name": "weather", "arguments": arguments}}
    row = chat(user("a"), assistant(None, tool_calls=[call]))
    assert trained(tmp_path, row, build_tokenizer(tool_template())) == [f"{CALLED}<|end|>"]


def test_truncation_never_leaves_an_example_without_a_target(tmp_path):
    tokenizer, summaries = build_tokenizer(None), []
    rows = [{"prompt": "red green blue cat", "completion": " dog"}, {"prompt": "red", "completion": " dog"}]
    examples = read(tmp_path, rows, tokenizer, max_length=4, summaries=summaries)
    assert [show(example, tokenizer) for example in examples] == ["red⟦ dog<|end|>⟧"]
    assert summaries[0].dropped == 1
    with pytest.raises(BadInput, match="begins after the first 4 tokens"):
        read(tmp_path, rows[:1], tokenizer, max_length=4)
