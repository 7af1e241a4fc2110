"""The ways to be faster are taken where they change no result, and left where they would."""

import collections
import json
from functools import partial

import pytest
import torch
import torch.distributed as dist

from steadytune.store.folder import RunFolder
from steadytune.store.record import read_record
from tests import plain, tiny


@pytest.mark.parametrize(
    ("architecture", "settings", "lora", "attention", "loss"),
    [
        pytest.param("cohere", {"logit_scale": 0.25}, None, True, False, id="logits that are scaled"),
        pytest.param(
            "llama", {}, {"targets": ["lm_head", "v_proj"]}, True, False, id="a head with an adapter"
        ),
        pytest.param("llama", {"sliding_window": 9}, None, False, True, id="a window that no layer names"),
    ],
)
def test_a_shortcut_is_left_where_it_may_change_the_result(
    new_job, model_of, architecture, settings, lora, attention, loss
):
    model = {"name": model_of(architecture, tie_word_embeddings=False, **settings)}
    run = new_job(model=model, lora=lora and lora | {"rank": 2}, export={"enabled": False}, nodes=2).run()

    _, expected = plain.train(run)
    assert run.details("start", "shortcuts") == [{"attentionPerExample": attention, "chunkedLoss": loss}]
    plain.assert_same_losses(run.metrics(), expected)
    assert run.metrics()[0]["gradNorm"] == pytest.approx(expected[0]["gradNorm"], rel=1e-4)


@pytest.mark.skipif(torch.cpu._is_avx512_bf16_supported(), reason="this CPU is fast in bf16")
def test_a_precision_that_is_slow_here_is_pointed_out(new_job):
    run = new_job(training={"precision": "bf16", "epochs": 1}, export={"enabled": False}).run()

    (warning,) = run.events("warning")
    assert "much faster in fp32 than in bf16" in warning["message"]


def test_a_run_that_recorded_no_shortcuts_is_probed_when_it_resumes(new_job):
    run = new_job().run({("forward", 2): "stop"})
    record = read_record(RunFolder(run.path))
    (run.path / "run.json").write_bytes(record.model_copy(update={"shortcuts": None}).seal())

    run.run()

    assert read_record(RunFolder(run.path)) == record
    plain.assert_same_losses(run.metrics(), plain.train(run)[1])


def count_collectives(path):
    """Writes how many gathers and reductions the leader made in step 1."""
    from steadytune_trainer.train.trainer import Trainer

    def counted(trainer, tokens, step, accumulate=Trainer.accumulate):
        with torch.profiler.profile() as profile:
            found = accumulate(trainer, tokens, step)
        if step == 1 and dist.get_rank() == 0:
            names = collections.Counter(event.name for event in profile.events())
            path.write_text(
                json.dumps([names["c10d::_allgather_base_"], names["c10d::_reduce_scatter_base_"]])
            )
        return found

    Trainer.accumulate = counted


@pytest.mark.parametrize(
    ("nodes", "lora", "sharding", "gathers", "reductions"),
    [
        (1, None, "full", 0, 0),
        (2, {}, "auto", 1, 1),
        (2, None, "auto", 3, 3),
        (2, {}, "full", 3 * 5, 2),
    ],
)
def test_weights_that_fit_are_exchanged_once_a_step(
    new_job, tmp_path, nodes, lora, sharding, gathers, reductions
):
    """Of a step with three micro-batches on each of two ranks, and a model with two blocks."""
    training = {"sharding": sharding, "microBatchTokens": 1, "epochs": None, "maxSteps": 1}
    run = new_job(nodes=nodes, lora=lora, training=training, export={"enabled": False})

    run.run(prepare=partial(count_collectives, tmp_path / "counts"))

    assert json.loads((tmp_path / "counts").read_text()) == [gathers, reductions]


def test_a_damaged_checkpoint_is_skipped_although_the_model_was_loaded_for_it(new_job):
    whole, run = (new_job(lora={}, nodes=2, checkpoint={"everySteps": 1}) for _ in "ab")
    run.run({("forward", 3): "stop"})
    tiny.flip_bit(sorted(run.checkpoints()[-1].glob("*.safetensors"))[1])

    run.run()

    assert run.details("start", "step") == [0, 2]
    run.assert_same_result(whole.run())


def take_onednn_on_any_cpu():
    from steadytune_trainer.model.kernels import onednn

    onednn.is_faster_on_onednn = lambda: True
    onednn.use_onednn()
    left, right = torch.randn(2, 64, 64)
    for columns in (64, 3):  # Compiled code writes its products into a buffer.
        with torch.profiler.profile() as profile:
            product = torch.mm(left, right[:, :columns].contiguous(), out=torch.empty(64, columns))
        assert any("mkldnn" in event.name for event in profile.events()) == (columns == 64)
        torch.testing.assert_close(
            product.double(), left.double() @ right.double()[:, :columns], atol=1e-4, rtol=0
        )


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
def test_a_run_on_onednn_trains_alike_and_resumes_bit_identically(new_job):
    whole, run = (new_job(export={"enabled": False}) for _ in "ab")
    whole.run(prepare=take_onednn_on_any_cpu)

    run.run({("forward", 3): "stop"}, take_onednn_on_any_cpu).run(prepare=take_onednn_on_any_cpu)

    assert run.details("start", "step") == [0, 3]
    assert [line["loss"] for line in run.metrics()] == [line["loss"] for line in whole.metrics()]
    plain.assert_same_losses(run.metrics(), plain.train(run)[1])
