"""`make demo` on a machine with no hub and an empty cache."""

import os
import subprocess
import sys

import pytest

from tests.manual import REPOSITORY
from tests.runs import PATIENCE_SECONDS, Folder, free_port

DEMO = REPOSITORY / "examples/demo.py"


@pytest.mark.long
def test_the_demo_says_so_and_resumes_a_tiny_model_through_a_kill(tmp_path):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{free_port()}", "HF_HOME": str(tmp_path / "cache")}
    environment |= {"NO_PROXY": "127.0.0.1", "OMP_WAIT_POLICY": "PASSIVE"}
    options = {"capture_output": True, "text": True, "timeout": PATIENCE_SECONDS}

    demo = subprocess.run([sys.executable, DEMO], cwd=tmp_path, env=environment, **options)

    assert demo.returncode == 0, demo.stderr
    assert demo.stdout.startswith("No hub supplies HuggingFaceTB/SmolLM2-135M-Instruct")
    run = Folder(next(tmp_path.glob("runs/*/run.json")).parent)
    assert run.details("failure", "kind", "rank") == [("Crash", 1)]
    first, resumed = run.details("start", "step")
    assert first == 0 < resumed
    assert "before: Fernwick desk here!" not in demo.stdout
    assert demo.stdout.count("after:  Fernwick desk here!") == 4
