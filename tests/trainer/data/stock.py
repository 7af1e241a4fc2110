"""The chat templates that TRL ships, their tokenizers, and random conversations in which no word repeats."""

import copy
import functools
import itertools
import re

import pytest

from tests.manual import REPOSITORY
from tests.tiny import build_tokenizer
from tests.trainer.data.reading import assistant, system, user

FOLDER = REPOSITORY / "build/trl/trl/chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))
# One of each habit. `make test` leaves the others to CI.
_USUAL = (
    *("cohere2", "deepseek_r1_distill", "deepseekv3_v5", "gemma4", "gemma4_v10", "glm4moe", "glm5", "gptoss"),
    *("idefics3", "llama3_1", "mistral_nemo", "olmo3_think", "phi3", "qwen3", "qwen3_5_think", "smollm3"),
)
_SPECIAL = re.compile(
    r"<[|｜][^\s<>']+?[|｜]>|<\|\w+>|<\w+\|>|<(?:start|end)_of_\w+>|</?(?:think|assistant)>|\[/?[A-Z_]{4,}]"  # noqa: RUF001
)
# Where each family's generation settings stop, beside the EOS token.
_STOPS = {
    "cohere": "<|END_OF_TURN_TOKEN|>",
    "deepseek": "<｜end▁of▁sentence｜>",  # noqa: RUF001
    "gemma4|diffusion": "<turn|> <|tool_response>",
    "gemma": "<end_of_turn>",
    "glm": "<|user|> <|observation|>",
    "gptoss": "<|return|> <|call|>",
    "idefics|smolvlm": "<end_of_utterance>",
    "inkling": "<|content_model_end_sampling|>",
    "laguna": "</assistant>",
    "llama3": "<|eot_id|>",
    "muse": "<|eot|>",
    "phi3|phi4_mini": "<|end|>",
    "": "<|im_end|>",
}
TOOL = {
    "type": "function",
    "function": {
        "name": "tide",
        "description": "The time of high tide.",
        "parameters": {
            "type": "object",
            "properties": {"port": {"type": "string", "description": "A port."}},
            "required": ["port"],
        },
    },
}


@functools.cache
def _plain_tokenizer():
    tokenizer = build_tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>"})
    return tokenizer


def each_of(names):
    cases = [pytest.param(name, marks=[] if name in _USUAL else [pytest.mark.long]) for name in names]
    return pytest.mark.parametrize("name", cases)


def stops_of(name):
    return ["</s>", *next(each for family, each in _STOPS.items() if re.match(family, name)).split()]


def tokenizer_of(name):
    tokenizer = copy.deepcopy(_plain_tokenizer())
    tokenizer.chat_template = (FOLDER / f"{name}.jinja").read_text()
    # The date is the same for the product and for the server that it is compared with.
    tokenizer.chat_template = re.sub(r"strftime_now\(.*?\)", "'today'", tokenizer.chat_template)
    tokenizer.add_tokens(sorted({*_SPECIAL.findall(tokenizer.chat_template), *stops_of(name)}))
    return tokenizer


def model_of(name, tokenizer, **args):
    return {"stop_tokens": tokenizer.convert_tokens_to_ids(stops_of(name)), "template_args": args}


def call(port, number=0):
    function = {"name": "tide", "arguments": {"port": port}}
    return {"id": f"call{number:05}", "type": "function", "function": function}


def result(content, number=0):
    return {"role": "tool", "name": "tide", "tool_call_id": f"call{number:05}", "content": content}


def conversation(rng, tasks):
    """Each row has its own habits, as one that needs all of a template's features is mostly refused."""
    words = (f"w{number}x" for number in itertools.count())
    reasons, calls, masks = rng.choice([0, 0, 0.6, 1]), rng.choice([0, 0, 2]), rng.choice([0, 0, 0.3])

    def response(content, **more):
        more |= {"reasoning_content": next(words)} if rng.random() < reasons else {}
        return assistant(content, **more | ({"weight": 0} if rng.random() < masks else {}))

    messages = [system(next(words))] if rng.random() < 0.3 else []
    for _ in range(tasks):
        messages.append(user(next(words)))
        for _ in range(rng.randint(0, calls)):
            number = len(messages)
            returned = rng.choice([next(words), {"time": next(words)}])
            messages += [response("", tool_calls=[call(next(words), number)]), result(returned, number)]
        messages.append(response(next(words)))
    messages[-1].pop("weight", None)
    return {"messages": messages} | ({"tools": [TOOL]} if calls else {})


def words_in(value):
    return re.findall(r"w\d+x", str(value))
