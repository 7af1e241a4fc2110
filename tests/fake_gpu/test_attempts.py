"""Steps, snapshots and restores with tensors that are not on the CPU."""

from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.models.llama.modeling_llama import LlamaMLP

from steadytune.records import digest
from steadytune.status.job import PassSize
from steadytune.store.folder import RunFolder
from steadytune.store.record import read_record
from steadytune_trainer.checkpoint.saving import mapping, snapshot
from steadytune_trainer.model.kernels import example_attention
from steadytune_trainer.train.optimizer import Optimizer
from tests import releases, tiny
from tests.fake_gpu.attempts import OnFakeGpus
from tests.runs import merged

STEP = "forward", "backward", "optimizing"
AFTER_THE_PASSES = {("item", "Optimizer.gradient_norm"), ("copy to the host", "Trainer.accumulate")}
FOR_A_SNAPSHOT = {("synchronize", "Taker._take"), ("synchronize", "Snapshot._copy")}
LORA = {"lora": {"rank": 3, "dropout": 0.1}}
NF4 = LORA | {"model": {"quantization": {}}}
VARLEN, FLASH, EFFICIENT = (
    "_varlen_attn",
    "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_efficient_attention",
)


def training(**fields):
    return {"training": fields}


@pytest.fixture
def new_job(tmp_path, once, base_spec):
    """Two steps of several passes, an evaluation and a save."""

    def make(*parts, architecture="llama", **settings):
        settings = {"hidden_size": 64, "intermediate_size": 128} | settings
        model = once(
            f"fake-{architecture}-{digest(settings)}",
            lambda folder: tiny.build_model(folder, architecture, **settings),
        )
        spec = merged(base_spec, training(epochs=None, maxSteps=2))
        for part in ({"model": {"name": str(model)}, "nodes": 1, "export": {"enabled": False}}, *parts):
            spec = merged(spec, part)
        return OnFakeGpus(tmp_path / "run", spec)

    return make


def test_a_skipped_step_and_the_check_for_divergence_wait_no_more(new_job):
    job = new_job(training(skipSteps=[2]), {"nodes": 2, "data": {"eval": None}}).run()

    assert (job.details("skipped", "step"), job.steps_saved()) == ([2], [2])
    assert job.waits(*STEP) == AFTER_THE_PASSES
    assert job.waits("evaluating") == {("copy to the host", "Trainer._own_sums")}


def attention_kernels(job):
    return {name for name in job.kernels("forward") if "attn" in name or "attention" in name}


@pytest.mark.parametrize(
    ("parts", "layout"),
    [
        pytest.param([], "whole on one rank", id="full"),
        pytest.param(
            [{"nodes": 2}, training(sharding="full", activationCheckpointing=True)],
            "sharded over 2",
            id="full, sharded and recomputed",
        ),
        pytest.param([LORA, {"nodes": 2}], "in 2 copies", id="LoRA, resident"),
        pytest.param(
            [NF4, {"nodes": 2, "processesPerNode": 2}, training(sharding="hybrid")],
            "sharded over 2, in 2 copies",
            id="NF4, hybrid",
        ),
        pytest.param(
            [NF4, {"processesPerNode": 2}, training(tensorParallel=2, precision="fp16")],
            "tensor parallel over 2",
            id="NF4 in fp16, tensor parallel",
        ),
        pytest.param(
            [{"processesPerNode": 4}, training(tensorParallel=2, sharding="full")],
            "sharded over 2, tensor parallel over 2",
            id="full, sharded and tensor parallel",
        ),
    ],
)
def test_a_job_trains_saves_and_resumes_without_needless_waits(new_job, parts, layout):
    job = new_job(*parts).run({("forward", 1): "stop"}).run()

    assert job.details("start", "step", "layout") == [(0, layout), (1, layout)]
    assert "CUDA rank" in job.events("start")[1]["message"]
    assert job.steps_saved() == [1, 2]
    assert job.details("finish", "peakGpuBytes", "reservedGpuBytes") == [(1, 2)]
    assert ("copy to the device", "_copy") in job.waits("loading")
    assert job.details("start", "peakFlops")[0] % 989e12 == 0
    assert job.waits(*STEP) == AFTER_THE_PASSES
    assert job.waits("evaluating") == {("copy to the host", "Trainer._own_sums")}
    assert job.waits("take_0") == FOR_A_SNAPSHOT
    assert attention_kernels(job) == {VARLEN}


@pytest.mark.long
@pytest.mark.parametrize(("build", "recipe"), [(releases.build_fp8, NF4), (releases.build_gpt_oss, {})])
def test_a_quantized_release_loads_onto_the_device(new_job, tmp_path, build, recipe):
    job = new_job(recipe, {"model": {"name": str(build(tmp_path / "release"))}, "nodes": 2}).run()

    assert "CUDA rank" in job.events("start")[0]["message"]
    assert job.steps_saved() == [2]


@pytest.mark.parametrize("method", [LORA, NF4], ids=["LoRA", "NF4"])
def test_adapted_experts_and_the_routers_loss_wait_no_more(new_job, method):
    job = new_job(method, training(routerLoss=0.01), architecture="mixtral").run()

    assert job.waits(*STEP) == AFTER_THE_PASSES
    assert "_grouped_mm" in job.kernels("forward") & job.kernels("backward")


def as_large_slots():
    return patch.object(mapping, "SMALL_BYTES", 0)


def pinned_in_parts():
    return patch.object(snapshot, "PINNED_BYTES", 1 << 16)


def test_large_slots_are_pinned_beside_training_and_in_parts(new_job):
    job = new_job({"nodes": 2}, training(sharding="full")).run(planted=[as_large_slots, pinned_in_parts])

    assert job.steps_saved() == [2]
    assert job.waits(*STEP) == AFTER_THE_PASSES
    assert job.waits("take_0") == FOR_A_SNAPSHOT


@pytest.mark.parametrize("ranks", [1, 2])
def test_training_the_rows_of_new_tokens_waits_no_more(new_job, ranks):
    job = new_job({"lora": {}, "model": {"addTokens": ["<a>"]}, "processesPerNode": ranks}).run()

    assert job.details("start", "shortcuts")[0]["chunkedLoss"]
    assert job.waits(*STEP) == AFTER_THE_PASSES


def test_dpo_with_dora_and_new_tokens_waits_no_more(new_job, tmp_path):
    pairs = str(tiny.write_pairs(tmp_path / "pairs.jsonl"))
    changes = {
        "data": {"train": pairs, "eval": pairs},
        "lora": {"dora": True},
        "model": {"addTokens": ["<a>", "<b>"]},
    }
    job = new_job(NF4, changes, {"preference": {}, "processesPerNode": 2}, training(tensorParallel=2)).run()

    assert job.details("reference", "pairs") == [12]
    assert job.waits(*STEP) == AFTER_THE_PASSES
    assert attention_kernels(job) == {VARLEN}


@pytest.mark.parametrize(
    ("capability", "parts", "settings", "kernel"),
    [
        pytest.param((9, 0), [], {"attention_dropout": 0.1}, FLASH, id="dropout on an H100"),
        pytest.param((9, 0), [training(deterministic=True)], {}, FLASH, id="deterministic"),
        pytest.param((7, 5), [training(precision="fp16")], {}, EFFICIENT, id="fp16 on a T4"),
        pytest.param((7, 0), [], {}, EFFICIENT, id="fp32 on a V100"),
        pytest.param((8, 9), [], {"head_dim": 208}, EFFICIENT, id="an odd width on an L4"),
    ],
)
def test_where_the_one_kernel_cannot_serve_each_example_gets_a_fast_one(
    new_job, capability, parts, settings, kernel
):
    """cuDNN's is built anew for each length, and the plain formula keeps every score."""
    job = new_job(*parts, **settings).run(capability=capability)

    assert attention_kernels(job) == {kernel}
    assert job.waits(*STEP) == AFTER_THE_PASSES


@pytest.mark.parametrize("architecture", ["gemma2", "gpt2", "qwen3", "mixtral"])
@pytest.mark.long
def test_other_architectures_do_not_wait_either(new_job, architecture):
    job = new_job({"lora": {}}, architecture=architecture, head_dim=16).run()

    assert job.waits(*STEP) == AFTER_THE_PASSES


def test_a_run_keeps_the_passes_that_were_chosen_and_an_older_run_those_of_its_time(new_job):
    job = new_job(LORA, training(microBatchTokens=None, maxSteps=3))
    chosen = {"microBatchTokens": 4096, "recomputedBlocks": 0, "ranks": 1}
    job.run({("forward", 1): "stop"})
    record = read_record(RunFolder(job.path))
    for step, passes in ((2, PassSize(micro_batch_tokens=512, recomputed_blocks=1, ranks=1)), (3, None)):
        (job.path / "run.json").write_bytes(record.model_copy(update={"passes": passes}).seal())
        job.run({("forward", step): "stop"})

    kept = chosen | {"microBatchTokens": 512, "recomputedBlocks": 1}
    assert job.details("start", "passes") == [chosen, kept, chosen]


def test_without_shortcuts_only_the_making_of_the_mask_waits(new_job):
    job = new_job({"lora": {"targets": ["query_key_value", "lm_head"]}}, architecture="falcon").run()

    assert job.details("start", "shortcuts") == [{"attentionPerExample": False, "chunkedLoss": False}]
    assert job.waits(*STEP) - AFTER_THE_PASSES <= {("item", "find_packed_sequence_indices")}


def in_each_mlp(fault):
    forward = LlamaMLP.forward
    return patch.object(LlamaMLP, "forward", lambda mlp, hidden: forward(mlp, fault(hidden)))


def careless(hidden):
    hidden[hidden > 0].sum()
    if hidden.requires_grad:
        hidden.register_hook(lambda gradient: None if gradient.isnan().any() else gradient)
    return hidden + torch.zeros(64).to(hidden)


def waits_in_the_passes():
    return in_each_mlp(careless)


def pageable_snapshot():
    return patch("steadytune_trainer.checkpoint.saving.snapshot.pin", lambda *_: "refused")


def test_planted_waits_are_seen(new_job):
    job = new_job().run(planted=[waits_in_the_passes, pageable_snapshot])

    assert job.waits("forward") == {("index", "careless"), ("copy to the device", "careless")}
    assert job.waits("backward") - AFTER_THE_PASSES == {("item", "careless.<locals>.<lambda>")}
    assert job.waits("take_0") - FOR_A_SNAPSHOT == {("copy to the host", "ShardLayout.copy")}


def cudnn_left_on():
    return patch("torch.backends.cuda.enable_cudnn_sdp")


def heads_left_grouped():
    def stock(layer, *tensors, **options):
        return sdpa_attention_forward(SimpleNamespace(num_key_value_groups=2), *tensors, **options)

    return patch.multiple(example_attention, ungrouped=lambda tensor, _: tensor, sdpa_attention_forward=stock)


@pytest.mark.parametrize(
    ("planted", "capability", "kernel"),
    [
        (cudnn_left_on, (9, 0), "_scaled_dot_product_cudnn_attention"),
        (heads_left_grouped, (7, 0), "_scaled_dot_product_attention_math"),
    ],
)
def test_a_planted_slow_kernel_is_seen(new_job, planted, capability, kernel):
    job = new_job(attention_dropout=0.1).run(capability=capability, planted=[planted])

    assert attention_kernels(job) == {kernel}


def activation_on_the_cpu():
    return in_each_mlp(lambda hidden: hidden + torch.zeros(64))


def first_gpu():
    return in_each_mlp(lambda hidden: hidden.to("cuda:0"))


def step_counts_on_the_cpu():
    make = Optimizer.__init__

    def make_and_misplace(optimizer, *arguments):
        make(optimizer, *arguments)
        optimizer.state |= {name: torch.zeros(()) for name in optimizer.state if name.endswith("step")}

    return patch.object(Optimizer, "__init__", make_and_misplace)


def transposed_gradients():
    gather = Optimizer._gradients

    def transposed(optimizer):
        return {name: each.t().contiguous().t() for name, each in gather(optimizer).items()}

    return patch.object(Optimizer, "_gradients", transposed)


def snapshot_before_the_update_ends():
    return patch.object(torch.cuda.Event, "synchronize", lambda _: None)


def shard_before_the_snapshot_arrives():
    return patch.object(torch.cuda.Stream, "synchronize", lambda _: None)


@pytest.mark.parametrize(
    ("planted", "error"),
    [
        (activation_on_the_cpu, r"WrongDevice: aten.add.Tensor got a tensor of \[64\] on the CPU"),
        (first_gpu, "WrongDevice: cuda:0 is another rank's device"),
        (step_counts_on_the_cpu, r"WrongDevice: aten._fused_adamw_.* on the CPU"),
        (transposed_gradients, "must have one type and layout"),
        (snapshot_before_the_update_ends, "Race: a side stream reads the state"),
        (shard_before_the_snapshot_arrives, "NotFinite"),
    ],
)
def test_a_planted_fault_fails_the_attempt(new_job, planted, error):
    with pytest.raises(AssertionError, match=error):
        new_job({"data": {"eval": None}}).run({("forward", 1): "stop"}, planted=[planted])
