"""A protected loop whose tensors are not on the CPU."""

import os

from tests.manual import REPOSITORY
from tests.runs import INJECTED
from tests.trainer.scripts.driving import ScriptRun

LOOP = """
import torch, steadytune
from tests.fake_gpu.device import fake_gpu
from tests.fake_gpu.runtime import DEVICE

with fake_gpu():
    model = torch.nn.Linear(64, 64, device=DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    notes = {"sum": torch.zeros(64, device=DEVICE)}
    for step in steadytune.protect(model=model, optimizer=optimizer, notes=notes).steps(6):
        outputs = model(torch.ones(64, device=DEVICE))
        outputs.sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        notes["sum"] += outputs.detach()
    assert all(each.is_cuda for state in optimizer.state.values() for each in state.values())
"""


def test_its_state_is_copied_without_a_race_and_comes_back_to_the_gpu(tmp_path):
    paths = os.pathsep.join(map(str, [INJECTED, REPOSITORY]))
    run = ScriptRun.of_text(tmp_path, LOOP, nodes=1, environment={"PYTHONPATH": paths})
    gate = run.hold_at(3)
    run.start().drain(gate)
    run.finish()

    assert run.details("start", "step") == [0, 3]
    assert run.events("failure") == run.events("warning") == []
