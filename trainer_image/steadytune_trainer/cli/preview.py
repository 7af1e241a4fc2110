"""`steadytune preview`."""

import json as json_format
import sys
from dataclasses import asdict
from itertools import groupby, islice
from pathlib import Path

from huggingface_hub.utils import disable_progress_bars
from rich.console import Console
from rich.text import Text
from transformers import PreTrainedTokenizerBase

from steadytune.jobfile import read_job
from steadytune_trainer.data.examples import DataSummary, Example, read_examples
from steadytune_trainer.data.sources import locate
from steadytune_trainer.model import source, tokenizer

OPEN, CLOSE = "«", "»"
# Data must not be able to steer the terminal.
_VISIBLE = {code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160)) if chr(code) not in "\n\t"}


def main(job: Path, limit: int, json: bool) -> int:
    spec, root, field = read_job(job), job.parent, "spec.data.train"
    path = locate(root, spec.data.train, field)
    disable_progress_bars()
    folder, _ = source.fetch(spec.model, root, None, weights=False)
    loaded = tokenizer.load(folder, source.locate_template(spec.model, root))
    summary, console = DataSummary(), Console(highlight=False)
    examples = read_examples(path, field, spec.data, loaded, tokenizer.max_length(folder, spec.data), summary)
    for number, example in enumerate(islice(examples, limit), 1):
        if json:
            print(json_format.dumps(asdict(example)))
        else:
            heading = (
                f"Example {number}: {len(example.tokens)} tokens, {sum(example.trained)} {OPEN}trained{CLOSE}"
            )
            console.print(Text(heading, "bold"), _render(example, loaded), "", sep="\n", soft_wrap=True)
    print(f"Shown: {summary.describe()}", file=sys.stderr)
    return 0


def _render(example: Example, loaded: PreTrainedTokenizerBase) -> Text:
    text = Text()
    for trained, pairs in groupby(
        zip(example.tokens, example.trained, strict=True), key=lambda pair: pair[1]
    ):
        piece = str(loaded.decode([token for token, _ in pairs])).translate(_VISIBLE)
        text.append(f"{OPEN}{piece}{CLOSE}" if trained else piece, "green" if trained else "dim")
    return text
