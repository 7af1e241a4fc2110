"""How a run's examples began and ended, for those who generate with its model."""

from datetime import UTC, datetime

from transformers import PreTrainedTokenizerBase

from steadytune.store.record import RunRecord
from steadytune_trainer.data.chat.templates import Template, first_tokens


def _are_plain(record: RunRecord, tokenizer: PreTrainedTokenizerBase) -> list[bool]:
    """For each shape of its rows, whether no template had a part in it."""
    shapes = record.train.summary.shape.split("; ") if record.train.summary else [""]
    return [each.startswith("plain text") or not tokenizer.chat_template for each in shapes]


def _template(record: RunRecord, tokenizer: PreTrainedTokenizerBase) -> Template:
    return Template(tokenizer, record.train.rendered_at or datetime.now(UTC))


def trained_ends(record: RunRecord, tokenizer: PreTrainedTokenizerBase) -> list[str]:
    plain = _are_plain(record, tokenizer)
    marks = [] if all(plain) else _template(record, tokenizer).end_marks
    return [*marks, *([str(tokenizer.eos_token)] if any(plain) and tokenizer.eos_token else [])]


def prompt_tokens(record: RunRecord, tokenizer: PreTrainedTokenizerBase, prompt: str) -> list[int]:
    if all(_are_plain(record, tokenizer)):
        return [*first_tokens(tokenizer), *tokenizer.encode(prompt, add_special_tokens=False)]
    text = _template(record, tokenizer).render([{"role": "user", "content": prompt}], [], prompt=True)
    return list(tokenizer.encode(text, add_special_tokens=False))
