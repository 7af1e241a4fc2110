"""The arithmetic of the CUDA path: NCCL, FSDP, tensor parallelism, bf16, fp16, NF4 and the fast kernels.

Each comparison is also run against a broken product, which it must notice.
"""

import itertools
from functools import partial

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from steadytune.store.checkpoints import Checkpoint
from steadytune.store.folder import RunFolder
from steadytune_trainer.checkpoint.restoring.load import WholeTensors
from steadytune_trainer.checkpoint.saving import mapping, snapshot
from steadytune_trainer.checkpoint.state import optimizer_key
from steadytune_trainer.data.tokens.examples import Example
from steadytune_trainer.model.forward import compute_loss
from steadytune_trainer.model.kernels import attention
from steadytune_trainer.train.objectives.supervised import Supervised
from tests import plain, releases, tiny
from tests.forked import Forked
from tests.gpu import broken
from tests.runs import merged, tiny_spec

pytestmark = pytest.mark.gpu

LORA = {"lora": {"rank": 4}}
QLORA = LORA | {"model": {"quantization": {}}}
TENSOR = {"nodes": 1, "processesPerNode": 2}
JOBS = {
    "full-alone": {"nodes": 1},
    "full-fsdp": {"training": {"sharding": "full"}},
    "full-tensor": TENSOR | {"training": {"tensorParallel": 2}},
    "lora-resident": LORA,
    "lora-hybrid": LORA | {"training": {"sharding": "hybrid"}},
    "lora-compiled": LORA | {"nodes": 1, "training": {"compile": True}},
    "full-fsdp-compiled": {"training": {"sharding": "full", "compile": True}},
    "qlora-fsdp-fp16": QLORA | {"training": {"sharding": "full", "precision": "fp16"}},
    "qlora-tensor": QLORA | TENSOR | {"training": {"tensorParallel": 2, "activationCheckpointing": True}},
}


@pytest.fixture
def new_job(once, tmp_path, device):
    """Six steps, on two ranks unless the job says otherwise."""

    def build(folder):
        tiny.build_model(folder, "mistral", hidden_size=64, intermediate_size=128, sliding_window=9)
        tiny.write_data(folder / "rows.jsonl")

    folder, numbers = once("gpu-inputs", build), itertools.count()
    training = {"epochs": 1, "weightDecay": 0.0, "schedule": "cosine", "precision": "bf16"}
    training["learningRate"] = 3e-4  # At a high rate, rounding would soon lead the two loops apart.
    spec = merged(tiny_spec(folder, folder / "rows.jsonl", training=training), {"data": {"shuffle": False}})

    def make(name, **changes):
        if device == "cpu" and name.endswith("compiled"):
            pytest.skip("compiling for the CPU rehearses nothing")
        return Forked(tmp_path / str(next(numbers)), merged(merged(spec, JOBS[name]), changes), device=device)

    return make


def final_state(run):
    """From the checkpoint, as an export is rounded to 16 bits."""
    last = Checkpoint.of(RunFolder(run.path), attempt=len(run.events("start")), step=6)
    tensors = WholeTensors(last)
    return tensors.read(list(tensors.manifest.tensors))


def trained_weights(model):
    """By their names in a checkpoint."""
    named = ((name, each) for name, each in model.named_parameters() if each.requires_grad)
    return {name.removeprefix("base_model.model.").replace(".default", ""): each for name, each in named}


def gaps_to_a_plain_loop(run):
    """Relative errors: the worst of any tensor's gradients, and that of the change in all weights."""
    ours, start, adam = final_state(run), trained_weights(plain.untrained(run)), {}
    with register_optimizer_step_post_hook(lambda optimizer, *_: adam.update(optimizer.state)):
        theirs = trained_weights(plain.train(run)[0])
    # Adam's first moment is a weighted sum of the steps' gradients.
    gradients = [gap(ours[optimizer_key(n, "exp_avg")], adam[each]["exp_avg"]) for n, each in theirs.items()]
    changes = (torch.cat([(each[n] - start[n]).flatten() for n in start]) for each in (ours, theirs))
    return {"gradients": max(gradients), "weightChange": gap(*changes)}


def gap(ours, theirs):
    return ((ours - theirs).norm() / theirs.norm()).item()


def is_rounding(gaps):
    """On the CPU, bf16 alone gives under 0.06 in each, and the mildest broken product 0.35."""
    return all(each < 0.12 for each in gaps.values())


@pytest.mark.parametrize("job", JOBS)
def test_a_job_changes_the_weights_as_a_plain_loop_does(new_job, device, job, record_property):
    run = new_job(job).run()
    record_property("gaps", gaps := gaps_to_a_plain_loop(run))

    assert f"{device.upper()} rank" in run.events("start")[0]["message"]
    plain.load_export(run)
    assert run.details("start", "shortcuts") == [{"attentionPerExample": True, "chunkedLoss": True}]
    assert is_rounding(gaps), gaps


@pytest.mark.parametrize("job", ["full-fsdp", "lora-resident"])
def test_an_fp8_release_trains_as_its_dequantized_weights_do(new_job, once, job):
    run = new_job(job, model={"name": str(once("fp8-release", releases.build_fp8))}).run()

    plain.load_export(run)
    assert is_rounding(gaps := gaps_to_a_plain_loop(run)), gaps


@pytest.mark.parametrize(
    ("job", "fault"),
    [
        ("lora-resident", broken.learns_nothing),
        ("lora-resident", broken.loses_a_ranks_gradient),
        ("full-alone", broken.lets_examples_see_each_other),
        ("full-alone", broken.ignores_the_sliding_window),
    ],
)
def test_that_comparison_notices_a_product_that(new_job, job, fault, record_property):
    record_property("gaps", gaps := gaps_to_a_plain_loop(new_job(job).run(prepare=fault)))

    assert not is_rounding(gaps), gaps


def resumed_and_whole(new_job, job, prepare=None):
    changes = {"training": {"deterministic": True}, "checkpoint": {"everySteps": 2}}
    changes |= {"lora": {"dropout": 0.1}} if "lora" in JOBS[job] else {}
    # The save of step 4 waits for that of step 2, so there is a checkpoint.
    run = new_job(job, **changes).run({("backward", 5): "kill"}).run(prepare=prepare)
    assert run.details("start", "step") in ([0, 2], [0, 4])
    return run, new_job(job, **changes).run()


@pytest.mark.parametrize("job", ["full-fsdp", "lora-resident", "qlora-fsdp-fp16", "qlora-tensor"])
def test_a_killed_job_ends_bit_identical(new_job, job):
    run, whole = resumed_and_whole(new_job, job)

    run.assert_same_result(whole)
    torch.testing.assert_close(final_state(run), final_state(whole), rtol=0, atol=0)


def test_that_comparison_notices_a_resume_that_is_off_by_one_bit(new_job):
    run, whole = resumed_and_whole(new_job, "full-alone", broken.restores_moments_inexactly)

    with pytest.raises(AssertionError, match="not equal"):
        torch.testing.assert_close(final_state(run), final_state(whole), rtol=0, atol=0)


def test_a_ruined_run_fails_and_skipping_that_step_mends_it(new_job):
    ruin = partial(broken.ruins_a_step, 3)
    with pytest.raises(AssertionError, match="Diverged: The run has diverged since step 4"):
        new_job("full-fsdp").run(prepare=ruin)

    run = new_job("full-fsdp", training={"skipSteps": [3]}).run(prepare=ruin)
    assert [line["step"] for line in run.metrics() if "loss" not in line] == [3]
    assert run.export()


@pytest.mark.parametrize("job", ["lora-resident", "lora-compiled", "qlora-fsdp-fp16"])
def test_the_rows_of_new_tokens_train_and_are_exported(new_job, job):
    """These words are tokens already, so stock PEFT loads the export into the base model as it is."""
    six_steps = {"epochs": None, "maxSteps": 6}
    run = new_job(
        job, data={"evalFraction": 0.1}, model={"addTokens": ["cat", "red"]}, training=six_steps
    ).run()

    (rows,) = (each for name, each in final_state(run).items() if name.endswith("tokens_delta.exp_avg"))
    assert rows.abs().amax(1).all()
    loss = plain.mean_loss(plain.load_export(run), plain.examples(run, "eval"))
    assert loss == pytest.approx(run.metrics()[-1]["evalLoss"], rel=0.01)


def test_a_pass_never_waits_for_the_device(tmp_path, device):
    if device == "cpu":
        pytest.skip("only CUDA reports its waits")
    model = plain.load(tiny.build_model(tmp_path, hidden_size=64)).to(device, torch.bfloat16)
    attention.switch(model, on=True)
    examples = [Example(list(range(2, 2 + length)), [False] + [True] * (length - 1)) for length in (30, 7)]

    def loss_of(log_probs):
        return Supervised().sums(log_probs, examples, 1)[0]

    forward = partial(compute_loss, model, examples, loss_of, "packed", model.device, chunked=True)

    forward().backward()  # It loads the kernels.
    torch.cuda.set_sync_debug_mode("error")
    try:
        (loss := forward()).backward()
        with pytest.raises(RuntimeError, match="synchronizing"):
            loss.item()
    finally:
        torch.cuda.set_sync_debug_mode("default")

    assert loss.isfinite()


def with_large_slots():
    mapping.SMALL_BYTES, snapshot.PINNED_BYTES = 0, 1 << 16


def test_slots_that_are_pinned_in_parts_beside_training_hold_the_state(new_job):
    same = {"training": {"deterministic": True}, "checkpoint": {"memory": {"everySteps": 1}}}
    whole, job = new_job("full-fsdp", **same).run(), new_job("full-fsdp", **same)

    job.run({("forward", 3): "stop"}, with_large_slots, in_place=True).run(prepare=with_large_slots)

    assert job.details("start", "step", "source") == [(0, None), (3, "memory")]
    job.assert_same_result(whole)
