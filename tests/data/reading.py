"""Reads rows through a real file, and shows the result as text with the trained parts in ⟦⟧."""

import json
from itertools import groupby

from steadytune import spec
from steadytune_trainer.data.examples import read_examples


def user(content, **more):
    return {"role": "user", "content": content, **more}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def chat(*messages, **more):
    return {"messages": list(messages), **more}


def read_file(path, tokenizer, max_length=2048, summary=None, **options):
    data = spec.Data.model_validate({"train": path.name, **options})
    return list(read_examples(path, "spec.data.train", data, tokenizer, max_length, summary))


def read(folder, rows, tokenizer, **options):
    path = folder / "train.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return read_file(path, tokenizer, **options)


def show(example, tokenizer):
    runs = groupby(zip(example.tokens, example.trained, strict=True), key=lambda pair: pair[1])
    return "".join(
        ("⟦{}⟧" if trained else "{}").format(tokenizer.decode([token for token, _ in run]))
        for trained, run in runs
    )


def shown(folder, row, tokenizer, **options):
    (example,) = read(folder, [row], tokenizer, **options)
    return show(example, tokenizer)
