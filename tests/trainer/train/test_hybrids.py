"""Whole jobs on hybrids, and on attention with sinks, train as a plain loop does on each example alone."""

import pytest

from steadytune.store.folder import RunFolder
from steadytune.store.record import Shortcuts, read_record
from tests import hybrids, plain, tiny

pytestmark = pytest.mark.long

LORA = {"lora": {"rank": 2, "targets": ["in_proj_qkv", "out_proj", "q_proj"]}}
SHARDED = {"processesPerNode": 2, "training": {"sharding": "full", "activationCheckpointing": True}}
TENSOR = {"processesPerNode": 4, "training": {"sharding": "full", "tensorParallel": 2}}
ROOMY = {"training": {"microBatchTokens": 200, "learningRate": 0.001}}


@pytest.fixture
def job_on(new_job, once):
    def make(architecture, *parts):
        folder = once(f"hybrid-{architecture}", lambda folder: hybrids.build(folder, architecture))
        return new_job(ROOMY, *parts, model={"name": str(folder)})

    return make


@pytest.mark.parametrize(
    ("architecture", "parts"),
    [
        pytest.param("qwen3_5_text", [LORA, TENSOR], id="Qwen 3.5, LoRA, tensor parallel"),
        pytest.param("nemotron_h", [SHARDED], id="Nemotron-H, sharded"),
        pytest.param("gpt_oss", [TENSOR], id="gpt-oss, tensor parallel"),
        pytest.param("gemma4_text", [SHARDED], id="Gemma 4, sharded"),
    ],
)
def test_ranks_with_different_numbers_of_examples_train_as_a_plain_loop(job_on, architecture, parts):
    run = job_on(architecture, *parts).run()

    _, expected = plain.train(run)
    assert run.details("start", "rows") == ["packed"]
    plain.assert_same_losses(run.metrics(), expected)
    assert run.metrics()[0]["gradNorm"] == pytest.approx(expected[0]["gradNorm"], rel=1e-3)


def test_a_packed_hybrid_resumes_exactly_and_an_older_run_stays_padded(job_on):
    whole = job_on("qwen3_5_text", LORA).run()
    job_on("qwen3_5_text", LORA).run({("forward", 2): "stop"}).run().assert_same_result(whole)

    older = job_on("qwen3_5_text", LORA).run({("forward", 1): "stop"})
    padded = {"rows": "padded", "shortcuts": Shortcuts(chunked_loss=True)}
    record = read_record(RunFolder(older.path)).model_copy(update=padded)
    (older.path / "run.json").write_bytes(record.seal())
    older.run()

    assert older.details("start", "rows") == ["packed", "padded"]
    assert older.details("start", "shortcuts")[1] == {"attentionPerExample": False, "chunkedLoss": True}
    plain.assert_same_losses(older.metrics(), whole.metrics())


def pad_instead():
    from steadytune_trainer.model.probe import Probe

    Probe.rows = lambda _: "padded"


def test_dpo_and_samples_are_those_of_padded_rows(job_on, tmp_path):
    pairs = str(tiny.write_pairs(tmp_path / "pairs.jsonl"))
    dpo = {"preference": {}, "data": {"train": pairs, "eval": pairs}}
    dpo["evaluation"] = {"samplePrompts": ["red cat"], "sampleTokens": 6}
    packed, padded = (job_on("qwen3_5_text", LORA, dpo).run(prepare=each) for each in (None, pad_instead))

    assert [each.details("start", "rows") for each in (packed, padded)] == [["packed"], ["padded"]]
    plain.assert_same_losses(packed.metrics(), padded.metrics())
    assert packed.metrics()[-1]["samples"] == padded.metrics()[-1]["samples"]
    assert packed.metrics()[-1]["samples"][0]["response"]
