"""Fetches a model in processes of their own, as the hub's library reads its settings on import."""

import json
import os
import subprocess
import sys
from pathlib import Path

from steadytune_trainer.model.base import source
from tests.standins import Hub

WEIGHTS = "model.safetensors"
NEEDED = {
    "config.json": b'{"auto_map": {"AutoModel": "modeling.Model"}}',
    WEIGHTS: b"w" * 12_000_000,  # The hub's client writes 10 MiB at a time.
    "tokenizer.json": b"{}",
}
OTHERS = {"modeling.py": b"pass", "pytorch_model.bin": b"b", "original/model.safetensors": b"o"}
FETCH = """
import json, pathlib, signal, sys
from steadytune.errors import BadInput
from steadytune.spec import Model
from steadytune.store.record import BaseModelId
from steadytune_trainer.model.base import source
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs inherit it as ignored.
model, commit, weights, recorded = json.loads(sys.argv[1])
model, root = Model.model_validate(model), pathlib.Path.cwd()
say = lambda text: sys.stdout.write(f"{text}\\n")
try:
    if recorded:
        known = BaseModelId.model_construct(commit=commit, files=dict.fromkeys(recorded))
        say(source.fetch_again(model, root, known, weights, say)[0])
    else:
        say(source.fetch(model, root, commit, weights, say)[0])
except (BadInput, OSError) as error:
    sys.exit(f"{type(error).__name__}: {error}")
"""


class Pods:
    def __init__(self, hub, home):
        self.hub, self.home, self.cache, self.started = hub, home, home / "cache", []

    def python(self, *arguments, **variables):
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        environment |= {"HF_ENDPOINT": self.hub.url, "HF_HOME": str(self.cache), "NO_PROXY": "127.0.0.1"}
        environment |= {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "HF_HUB_DISABLE_TELEMETRY": "1", **variables}
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": self.home}
        self.started.append(subprocess.Popen([sys.executable, "-uc", *arguments], env=environment, **options))
        return self.started[-1]

    def start(self, commit=None, weights=True, model=None, recorded=(), **variables):
        """`recorded` names the files that a run began with."""
        request = [{"name": Hub.NAME, **(model or {})}, commit, weights, list(recorded)]
        return self.python(FETCH, json.dumps(request), **variables)

    def fetch(self, *arguments, **options):
        return folder_of(self.start(*arguments, **options))

    def refusal(self, *arguments, **options):
        process = self.start(*arguments, **options)
        errors = process.communicate()[1]
        assert process.returncode == 1
        assert "Traceback" not in errors
        return errors.splitlines()[-1]


def folder_of(process):
    output, errors = process.communicate()
    assert process.returncode == 0, errors
    return Path(output.splitlines()[-1])


def until_said(process, words):
    assert any(words in line for line in iter(process.stdout.readline, "")), process.stderr.read()


def content(folder, **options):
    return {path.name: path.read_bytes() for path in source.model_files(folder, **options)}
