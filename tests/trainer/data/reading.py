"""Reads rows through a real file, and shows the result as text with the trained parts in ⟦⟧."""

import json
from datetime import UTC, datetime
from itertools import groupby

from steadytune import spec
from steadytune_trainer.data.sources.files import find
from steadytune_trainer.data.sources.request import Request
from steadytune_trainer.data.tokens.arrow_file import Block, writing_tokens
from steadytune_trainer.data.tokens.examples import ExampleMaker
from steadytune_trainer.data.tokens.preparation import read_examples, with_holdout
from steadytune_trainer.data.tokens.tally import Tally

NOW = datetime(2001, 2, 3, tzinfo=UTC)


def system(content):
    return {"role": "system", "content": content}


def user(content, **more):
    return {"role": "user", "content": content, **more}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def chat(*messages, **more):
    return {"messages": list(messages), **more}


def read_file(path, tokenizer, max_length=None, summaries=None, seed=0, pairs=False, model=None, **options):
    """`path` may also be a folder or a glob. The summary is appended to `summaries`.

    `model` has further arguments of the `ExampleMaker`.
    """
    data = spec.Data.model_validate({"train": path.name, "maxLength": max_length, **options})
    source, tally = find(path.parent, data, *Request.train(data, pairs)), Tally()
    maker = with_holdout(ExampleMaker(tokenizer, data, NOW, **model or {}), [source], seed, print)
    examples = list(read_examples(source, maker, tally))
    if summaries is not None:
        summaries.append(maker.summarize(tally, source))
    return examples


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_tokens(examples, destination):
    """Writes the examples, and returns their fingerprint."""
    with writing_tokens(destination) as writer:
        for example in examples:
            writer.add(Block.of([example]))
    return writer.fingerprint


def read(folder, rows, tokenizer, **options):
    return read_file(write_rows(folder / "train.jsonl", rows), tokenizer, **options)


def show(example, tokenizer):
    runs = groupby(zip(example.tokens, example.trained, strict=True), key=lambda pair: pair[1])
    return "".join(
        ("⟦{}⟧" if trained else "{}").format(tokenizer.decode([token for token, _ in run]))
        for trained, run in runs
    )


def shown(folder, row, tokenizer, **options):
    (example,) = read(folder, [row], tokenizer, **options)
    return show(example, tokenizer)
