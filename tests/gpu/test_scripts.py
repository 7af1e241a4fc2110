"""A user's script on the device, through a kill."""

import json

import pytest

from tests.trainer.scripts.driving import ScriptRun

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("kind", ["loop", "trainer"])
def test_a_killed_script_ends_as_an_undisturbed_one(tmp_path, base_spec, device, kind):
    exact = json.dumps({"full_determinism": True, "bf16": device == "cuda"})
    program = {
        "loop": ["loop.py", "fsdp", 12],
        "trainer": ["trainers.py", "sft", base_spec["model"]["name"], "--peft", "--arguments", exact],
    }[kind]
    gpus = {"CUDA_VISIBLE_DEVICES": "0", "CUBLAS_WORKSPACE_CONFIG": ":4096:8"} if device == "cuda" else {}
    options = {"nodes": 1, "checkpoint": {"memory": {"everySteps": 1}}, "environment": gpus}
    calm, hit = (ScriptRun.of_program(tmp_path / name, *program, **options) for name in ("calm", "hit"))
    gate = hit.hold_at(8)
    calm.start()
    hit.start().kill_worker(gate)

    assert hit.finish().results() == calm.finish().results()
    assert hit.details("start", "source") == [None, "memory"]
