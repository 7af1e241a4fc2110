"""Chat templates, tokenizers and rows with the habits of real ones."""

import re

from tokenizers import processors

from tests.tiny import build_tokenizer
from tests.trainer.data.reading import read, show, shown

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
NEVER_THINKS = template("{{ m.content.split('</think>')[-1] }}")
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


def trained_in_each(folder, row, tokenizer, **options):
    examples = read(folder, [row], tokenizer, **options)
    return [re.findall("⟦(.*?)⟧", show(each, tokenizer), re.DOTALL) for each in examples]
