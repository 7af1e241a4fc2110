"""Scripts for Hugging Face's trainers, which know nothing of steadytune."""

import json

import pytest

from tests.trainer.scripts.driving import ScriptRun, under_torchrun

pytestmark = pytest.mark.long

FSDP = {"fsdp": True, "fsdp_config": {"version": 2}}
EVERY_STEP = {"memory": {"everySteps": 1}}


@pytest.fixture
def model(model_of):
    return model_of()


def options(peft=False, **arguments):
    return ["--arguments", json.dumps(arguments), *["--peft"] * peft]


@pytest.mark.parametrize(
    ("method", "nodes", "given", "steps"),
    [
        pytest.param("plain", 1, options(dataloader_num_workers=2), (7, 10, 13), id="one-process"),
        pytest.param("plain", 2, options(peft=True), (7, 11, 13), id="ddp-peft"),
        pytest.param("plain", 2, options(**FSDP), (7, 11, 13), id="fsdp"),
        pytest.param("sft", 2, options(peft=True, **FSDP), (7, 11, 13), id="sft-fsdp-peft"),
        pytest.param("sft", 2, options(), (7, 11, 13), id="sft"),
        pytest.param("dpo", 2, options(), (7, 11, 13), id="dpo"),
        pytest.param("grpo", 2, options(), (10, 12, 14), id="grpo"),
    ],
)
def test_a_trainer_ends_with_torchruns_bits_after_a_kill_a_lost_node_and_a_drain(
    tmp_path, model, method, nodes, given, steps
):
    expected = under_torchrun(tmp_path, "trainers.py", method, model, *given, ranks=nodes)
    run = ScriptRun.of_program(
        tmp_path, "trainers.py", method, model, *given, nodes=nodes, checkpoint=EVERY_STEP
    )
    gates = [run.hold_at(step) for step in steps]
    run.start()
    run.kill_worker(gates[0])
    run.kill_node(gates[1])
    run.drain(gates[2])
    run.finish()

    assert run.results() == expected
    first, killed, lost, drained = run.details("start", "step")
    assert (first, drained) == (0, steps[2])
    assert killed >= steps[0] - 2
    assert lost >= 4
    last = expected["0.json"]["log"][-1]["step"]
    assert [line["step"] for line in run.metrics()] == list(range(1, last + 1))
    assert run.events("warning") == []
