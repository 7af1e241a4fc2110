"""Under each template that TRL ships, the model is trained on what it will see."""

import random
import re
from itertools import chain

import pytest
from jinja2 import TemplateError

from steadytune.errors import BadInput
from steadytune_trainer.data.chat.chat_format import ChatFormat
from steadytune_trainer.data.chat.templates import Template
from steadytune_trainer.data.rows.messages import read_conversation
from steadytune_trainer.data.tokens.examples import Example
from tests.trainer.data import stock
from tests.trainer.data.reading import NOW, assistant, chat, read, show, user

pytestmark = pytest.mark.skipif(not stock.NAMES, reason="`make test` installs TRL's templates")

ROWS = 10
SWITCHES = [{"enable_thinking": on, "thinking": on} for on in (True, False)] + [{"reasoning_effort": "high"}]
OPENED = re.compile(r"(<think>|<\|channel>thought)\s*$")
CLOSED = re.compile(r"(</think>|<channel\|>)\s*$")


class Server:
    """Renders each prompt whole, with nothing remembered from another."""

    def __init__(self, name, tokenizer):
        self.tokenizer, self.stops = tokenizer, tuple(stock.stops_of(name))
        self._form = ChatFormat(tokenizer, NOW, {}, ())

    def prompts(self, messages, tools):
        conversation = read_conversation(messages, tools)
        for args in [{}, *SWITCHES]:
            try:
                yield self.tokenizer.apply_chat_template(
                    self._form.dialect.write(conversation.messages),
                    tools=tools,
                    add_generation_prompt=True,
                    **args,
                )["input_ids"]
            except TemplateError:
                continue

    def check(self, examples, messages, tools, first_trained=0):
        owner = {word: index for index, each in enumerate(messages) for word in stock.words_in(each)}
        trained = []
        for example in examples:
            for start, end in stretches(example):
                prompt, response = map(
                    self.tokenizer.decode, (example.tokens[:start], example.tokens[start:end])
                )
                index = owner[stock.words_in(response)[0]]
                trained.append(index)
                assert sorted(stock.words_in(response)) == sorted(stock.words_in(messages[index]))
                assert example.tokens[:start] in self.prompts(messages[:index], tools)
                assert response.endswith(self.stops)
                assert sum(map(response.count, self.stops)) == 1
                assert not OPENED.search(prompt) or re.search(r"</think>|<channel\|>", response)
                assert not (CLOSED.search(prompt) and "reasoning_content" in messages[index])
        wanted = [
            i for i, each in enumerate(messages) if each["role"] == "assistant" and each.get("weight", 1)
        ]
        assert sorted(trained) == [each for each in wanted if each >= first_trained]


def stretches(example):
    flags = [False, *example.trained, False]
    edges = [at for at in range(len(flags) - 1) if flags[at] != flags[at + 1]]
    return zip(edges[::2], edges[1::2], strict=True)


def is_fairly_refused(error, row):
    """Only for what a template may lack: tools, reasoning, or a system turn."""
    has = str(row)
    lacks = {"tool": "'tools'" in has, "reasoning": "reasoning" in has, r"\(system\)": "'system'" in has}
    if "fails on this row" in str(error):
        return "'tools'" in has or "'system'" in has
    return any(is_there and re.search(f"leaves out .*{what}", str(error)) for what, is_there in lacks.items())


@stock.each_of(stock.NAMES)
def test_each_response_is_trained_once_from_its_prompt_to_its_stop(tmp_path, name):
    tokenizer, rng = stock.tokenizer_of(name), random.Random(name)
    server, model = Server(name, tokenizer), stock.model_of(name, tokenizer)
    for _ in range(ROWS):
        row = stock.conversation(rng, rng.randint(1, 5))
        try:
            examples = read(tmp_path, [row], tokenizer, model=model)
        except BadInput as error:
            assert is_fairly_refused(error, row), error  # noqa: PT017
            continue
        server.check(examples, row["messages"], row.get("tools"))
        texts = [each.tokens[: max(end for _, end in stretches(each))] for each in examples]
        assert not any(one is not other and other[: len(one)] == one for one in texts for other in texts)


@stock.each_of(stock.NAMES)
def test_both_sides_of_a_pair_are_scored_from_the_end_of_one_prompt(tmp_path, name):
    tokenizer, rng = stock.tokenizer_of(name), random.Random(name)
    server, model = Server(name, tokenizer), stock.model_of(name, tokenizer)
    others = [assistant("w900x"), assistant("w900x", reasoning_content="w901x")]
    for other in [*others, assistant("", tool_calls=[stock.call("w900x")])]:
        row = stock.conversation(rng, rng.randint(1, 2)) | (
            {"tools": [stock.TOOL]} if "tool_calls" in other else {}
        )
        *prompt, last = row.pop("messages")
        row |= {"prompt": prompt, "chosen": [last], "rejected": [other]}
        try:
            (pair,) = read(tmp_path, [row], tokenizer, model=model, pairs=True)
        except BadInput as error:
            assert is_fairly_refused(error, row), error  # noqa: PT017
            continue
        for side, response in zip(pair.sequences, (last, other), strict=True):
            server.check([side], [*prompt, response], row.get("tools"), len(prompt))
        chosen, rejected = (each.tokens[: each.trained.index(True)] for each in pair.sequences)
        assert chosen == rejected


@stock.each_of(stock.NAMES)
def test_a_base_model_that_is_given_the_template_learns_the_same_stop(tmp_path, name):
    """Its generation settings know only the EOS token."""
    tokenizer, row = stock.tokenizer_of(name), chat(user("w1x"), assistant("w2x"))
    (example,) = read(tmp_path, [row], tokenizer)

    ending = re.search("w2x(.*)⟧", show(example, tokenizer), re.DOTALL)[1]
    stop = ChatFormat(tokenizer, NOW, {}, ()).endings.of_answer.stop
    assert ending.endswith(stop)
    assert stop in stock.stops_of(name) or (name, stop) == ("cohere2", "<|END_RESPONSE|>")


def masked_by_twin(name, tokenizer, row):
    """The stretches that TRL's twin of a template marks for training."""
    dialect = ChatFormat(tokenizer, NOW, {}, ()).dialect
    marked = tokenizer.apply_chat_template(
        dialect.write(row["messages"]),
        tools=row.get("tools"),
        chat_template=(stock.FOLDER / f"{name}_training.jinja").read_text(),
        return_assistant_tokens_mask=True,
    )
    twin = Example(marked["input_ids"], list(map(bool, marked["assistant_masks"])))
    return [tokenizer.decode(twin.tokens[start:end]) for start, end in stretches(twin)]


def explained(name, ours, theirs):
    """Takes out of both texts each difference that has a reason."""
    # Nothing after the token at which generation stops is ever written. The twins train a line break or EOS.
    theirs = theirs.rstrip().removesuffix("</s>").rstrip() if name.startswith("phi") else theirs.rstrip()
    # These twins end an earlier answer as the history does, where the model itself wrote another token.
    if name.startswith(("gptoss", "olmo3")):
        ours, theirs = (re.sub(r"(<\|(return|end|im_end)\|>|</s>)$", "", each) for each in (ours, theirs))
    # A twin drops the reasoning that the template drops, or prints it only with thinking turned on.
    if "w7x" in ours and "w7x" not in theirs:
        ours = re.sub(r"(?s)^.*w7x\s*(</think>|<channel\|>|<\|end\|><\|start\|>assistant)", "", ours)
    # The prompt decides how much of the thinking tags is left to write, and the twins do not ask it.
    ours, theirs = (re.sub(r"^\s*(<think>)?\s*(</think>)?\s*", "", each) for each in (ours, theirs))
    # This template's prompt has no header after a tool's result, although the response has one.
    return ours.removeprefix("<|turn>model\n") if name == "diffusion_gemma" else ours, theirs


@stock.each_of(name for name in stock.NAMES if (stock.FOLDER / f"{name}_training.jinja").exists())
def test_each_difference_from_a_training_twin_has_a_reason(tmp_path, name):
    tokenizer, compared = stock.tokenizer_of(name), 0
    calling = assistant("", tool_calls=[stock.call("w2x")])
    for row in (
        chat(user("w1x"), assistant("w2x"), user("w3x"), assistant("w4x")),
        chat(*[user("w1x"), assistant("w2x", reasoning_content="w7x")] * 2),
        chat(user("w1x"), calling, stock.result("w3x"), assistant("w4x"), tools=[stock.TOOL]),
    ):
        try:
            examples = read(tmp_path, [row], tokenizer, model=stock.model_of(name, tokenizer))
        except BadInput as error:
            assert is_fairly_refused(error, row), error  # noqa: PT017
            continue
        ours = [
            tokenizer.decode(each.tokens[start:end]) for each in examples for start, end in stretches(each)
        ]
        for texts in zip(ours, masked_by_twin(name, tokenizer, row), strict=True):
            one, other = explained(name, *texts)
            assert one == other
            compared += 1
    assert compared


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "glm4moe", "olmo3_instruct", "qwen3_coder"])
def test_a_long_trace_takes_no_more_renderings_than_a_short_one(tmp_path, monkeypatch, name):
    tokenizer, counts = stock.tokenizer_of(name), []
    render = Template.render
    more = {} if name in ("olmo3_instruct", "qwen3_coder") else {"reasoning_content": "Hm."}
    for turns in (5, 100):
        calls = []
        monkeypatch.setattr(Template, "render", lambda *a, c=calls, **k: c.append(1) or render(*a, **k))
        steps = [
            (assistant("", tool_calls=[stock.call("a", n)], **more), stock.result({"n": n}, n))
            for n in range(turns)
        ]
        row = chat(user("Go."), *chain(*steps), assistant("Done.", **more), tools=[stock.TOOL])
        (example,) = read(tmp_path, [row], tokenizer, model=stock.model_of(name, tokenizer))
        assert len(list(stretches(example))) == turns + 1
        counts.append(len(calls))
    assert counts[0] == counts[1]
