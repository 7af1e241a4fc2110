"""`steadytune preview`."""

import json as json_format
import sys
from dataclasses import asdict
from datetime import datetime
from itertools import islice
from pathlib import Path

from rich.console import Console
from rich.text import Text

from steadytune.jobfile import read_job
from steadytune_trainer.cli.activity import Activity
from steadytune_trainer.data.sources.files import find
from steadytune_trainer.data.sources.request import Request
from steadytune_trainer.data.tokens.examples import ExampleMaker, Tally
from steadytune_trainer.data.tokens.preparation import read_examples, with_holdout
from steadytune_trainer.data.tokens.showing import CLOSE, OPEN, stretches
from steadytune_trainer.model.base import source, tokenizer


def main(job: Path, limit: int, json: bool) -> int:
    spec, root = read_job(job), job.parent
    with Activity() as activity:
        train = find(root, spec.data, Request.train(spec.data), on_download=activity.tell)
        folder, _ = source.fetch(spec.model, root, None, weights=False, on_progress=activity.tell)
    loaded = tokenizer.of_job(folder, spec.model, root)
    max_length = tokenizer.max_length(folder, spec.data, spec.model.trust_remote_code)
    maker = ExampleMaker(loaded, spec.data, max_length, datetime.now().astimezone())
    maker = with_holdout(maker, train, spec.training.seed, lambda _: None)
    tally, console = Tally(), Console(highlight=False)
    for number, example in enumerate(islice(read_examples(train, maker, tally), limit), 1):
        if json:
            print(json_format.dumps(asdict(example)))
        else:
            heading = (
                f"Example {number}: {len(example.tokens)} tokens, {sum(example.trained)} {OPEN}trained{CLOSE}"
            )
            parts = ((text, "green" if trained else "dim") for text, trained in stretches(example, loaded))
            console.print(Text(heading, "bold"), Text.assemble(*parts), "", sep="\n", soft_wrap=True)
    print(f"Read so far: {maker.summarize(tally, train).describe()}", file=sys.stderr)
    return 0
