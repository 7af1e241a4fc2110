"""What tokenizing conversations costs under chat templates that need more than one look at a row.

    python -m benchmarks.speed.tokenizing_cost --model OWNER/NAME qwen3.jinja gptoss.jinja

It times `steadytune validate` on one CPU, less the time for a single row, and prints one line of JSON for
each template and kind of row. It uses only that command, so it also measures an earlier commit.
"""

import argparse
import contextlib
import io
import json
import os
import random
import re
import shutil
import tempfile
import time
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoTokenizer

from steadytune_trainer import cli

Row = dict[str, Any]

ROOM = 2**20
WORDS = ["the", "tide", "at", "this", "port", "turns", "after", "six", "and", "boats", "leave", "early"]
PARAMETERS = {"type": "object", "properties": {"port": {"type": "string", "description": "A port."}}}
TOOL = {"type": "function", "function": {"name": "tide", "description": "Tide.", "parameters": PARAMETERS}}


def message(role: str, words: int, **more: object) -> Row:
    return {"role": role, "content": " ".join(random.choices(WORDS, k=words)), **more}


def reasoning() -> str:
    return str(message("", 40)["content"])


def chat(turns: int, words: int, reasoned: bool = False) -> Row:
    messages = []
    for _ in range(turns):
        more = {"reasoning_content": reasoning()} if reasoned else {}
        messages += [message("user", words), message("assistant", words, **more)]
    return {"messages": messages}


def trace(calls: int) -> Row:
    messages = [message("user", 40)]
    for number in range(calls):
        call = {"id": f"call{number:05}", "function": {"name": "tide", "arguments": {"port": str(number)}}}
        messages.append(message("assistant", 0, reasoning_content=reasoning(), tool_calls=[call]))
        messages.append(message("tool", 40, tool_call_id=call["id"]))
    return {"tools": [TOOL], "messages": [*messages, message("assistant", 40, reasoning_content=reasoning())]}


KINDS = {
    "1 short turn": (2000, lambda: chat(1, 8)),
    "3 short turns": (1000, lambda: chat(3, 8)),
    "3 turns": (500, lambda: chat(3, 80)),
    "20 turns": (100, lambda: chat(20, 40)),
    "trace of 3 calls": (300, lambda: trace(3)),
    "trace of 50 calls": (20, lambda: trace(50)),
    "trace of 200 calls": (5, lambda: trace(200)),
    "50 reasoned turns": (8, lambda: chat(50, 40, reasoned=True)),
    "200 reasoned turns": (1, lambda: chat(200, 40, reasoned=True)),
}


def validate(folder: Path, rows: list[Row]) -> tuple[float, dict[str, Any]] | None:
    """The least CPU time of three, and the data's summary. None if the template cannot carry the rows."""
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    times = []
    for _ in range(3):
        began = time.process_time()
        with contextlib.redirect_stdout(output := io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            if cli.main(["validate", str(folder / "job.json"), "--json", "--gpu-memory", "1Pi"]):
                return None
        times.append(time.process_time() - began)
    return min(times), json.loads(output.getvalue())["data"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", required=True, help="Its tokenizer is used.")
    parser.add_argument("templates", type=Path, nargs="+")
    arguments = parser.parse_args()
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tokenizer = AutoTokenizer.from_pretrained(arguments.model)
        sources = "".join(each.read_text() for each in arguments.templates)
        tokenizer.add_tokens(sorted(set(re.findall(r"<\|\w+\|>|</?think>", sources))))
        tokenizer.save_pretrained(folder / "model")
        config = AutoConfig.from_pretrained(
            arguments.model, max_position_embeddings=ROOM, num_hidden_layers=1
        )
        config.vocab_size = len(tokenizer)
        config.save_pretrained(folder / "model")
        for template in arguments.templates:
            measure(folder, template)


def measure(folder: Path, template: Path) -> None:
    shutil.copy(template, folder / "model/chat_template.jinja")
    spec = {"model": {"name": "model"}, "data": {"train": "rows.jsonl", "maxLength": ROOM}}
    job = {"apiVersion": "steadytune.dev/v1alpha1", "kind": "FineTuneJob", "metadata": {"name": "cost"}}
    (folder / "job.json").write_text(json.dumps(job | {"spec": spec}))
    fixed = validate(folder, [chat(1, 1)])
    assert fixed
    for kind, (count, make) in KINDS.items():
        random.seed(0)
        # `validate` reads the first row twice.
        if measured := validate(folder, [chat(1, 1), *(make() for _ in range(count))]):
            seconds, data = measured[0] - fixed[0], measured[1]
            figures = {
                "examplesPerRow": (data["examples"] - 1) / count,
                "msPerRow": round(1e3 * seconds / count, 2),
                "usPerToken": round(1e6 * seconds / data["tokens"], 2),
            }
            print(json.dumps({"template": template.stem, "rows": kind, **figures}), flush=True)


if __name__ == "__main__":
    main()
