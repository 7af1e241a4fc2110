"""The plan of a GPU's memory comes from the model's own blocks, and planning changes nothing."""

import json
from unittest.mock import patch

import numpy as np
import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaMLP

from steadytune.spec.jobfile import parse_spec
from steadytune_trainer.model.skeleton import Skeleton
from steadytune_trainer.preflight import advice, meta_gpu
from steadytune_trainer.preflight.fitting import Fitting
from steadytune_trainer.train.watching.flops import Flops
from tests.fake_gpu import recent

GIB = 2**30
LLAMA = {"model_type": "llama", "hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 6}
LORA = {"lora": {}}


def fitting_of(folder, lengths, gpu=80 * GIB, quantized=False, **fields):
    model = {"name": str(folder)} | ({"quantization": {}} if quantized else {})
    spec = parse_spec({"model": model, "data": {"train": "unread"}} | fields)
    skeleton = Skeleton.build(folder, spec, with_weights=False)
    return Fitting(skeleton, spec, np.array(lengths), "bf16", advice.Capacity(gpu))


def plan_of(fitting):
    return fitting.estimate(fitting.choose())


@pytest.fixture
def llama(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    return tmp_path


def outline(model):
    return (
        [(name, type(each), each.training, set(vars(each))) for name, each in model.named_modules()],
        [(id(each), each.shape, each.dtype, each.requires_grad, each.grad) for each in model.parameters()],
        [each.tolist() for each in model.buffers()],
        model.config._attn_implementation,
    )


def test_planning_changes_neither_the_skeleton_nor_the_generator(llama):
    shared = {"processesPerNode": 2, "training": {"tensorParallel": 2}}
    fitting = fitting_of(llama, [500] * 8, lora={"dropout": 0.1, "dora": True}, **shared)
    before, generator, stock = outline(fitting.skeleton.module), torch.get_rng_state(), LlamaMLP.forward

    with patch.object(LlamaMLP, "forward", lambda mlp, x: stock(mlp, x) * torch.rand(())):
        assert plan_of(fitting).untraced is None

    assert outline(fitting.skeleton.module) == before
    assert torch.equal(torch.get_rng_state(), generator)


@pytest.mark.parametrize(("gpu", "runs"), [(80 * GIB, 1), (None, 0)], ids=["GPU", "CPU"])
def test_one_block_runs_once_for_all_similar_plans_of_a_gpu(llama, gpu, runs):
    fitting = fitting_of(llama, [2000], gpu)

    with patch.object(LlamaMLP, "forward", autospec=True, side_effect=LlamaMLP.forward) as forward:
        fitting.smaller(fitting.choose())
        plan_of(Fitting(fitting.skeleton, fitting.spec, np.array([2040]), "bf16", fitting.capacity))

    assert forward.call_count == runs


def test_a_block_that_needs_values_gets_a_cautious_guess_and_a_warning(llama):
    traced = plan_of(fitting_of(llama, [2000]))
    fitting = fitting_of(llama, [2000])

    with patch.object(LlamaMLP, "forward", lambda _, x: x * x.max().item()):
        guessed = plan_of(fitting)

    assert 1.2 < guessed.memory.activations / traced.memory.activations < 4
    warnings = advice.warnings(fitting.spec, fitting.skeleton, guessed, fitting.capacity, str)
    assert any("a cautious guess" in each and "item()" in each for each in warnings)


def test_a_block_that_loops_over_its_tokens_is_traced_on_fewer(llama):
    def by_token(_, x):
        lengths.append(x.shape[1])
        return torch.cat([each.exp() for each in x.split(1, dim=1)], dim=1)

    lengths = []
    with patch.object(LlamaMLP, "forward", lambda _, x: x.exp() * 1):
        at_once = plan_of(fitting_of(llama, [2048]))
    with patch.object(LlamaMLP, "forward", by_token), patch.object(meta_gpu, "MOST_CHANGES", 2000):
        looped = plan_of(fitting_of(llama, [2048]))

    assert (looped.untraced, lengths) == (None, [2048, 256])
    assert looped.memory.activations == pytest.approx(at_once.memory.activations, rel=0.05)


def test_experts_that_are_larger_than_any_memory_are_never_allocated(tmp_path):
    config = recent.MODELS["GLM-5.2"][0](4) | {"moe_intermediate_size": 2**24}
    (tmp_path / "config.json").write_text(json.dumps(config))

    model = fitting_of(tmp_path, [100]).skeleton.module

    assert sum(each.numel() for each in model.parameters()) > 1e13
    assert not any(each.is_meta for each in model.buffers())


@pytest.mark.parametrize(
    ("name", "queries"),
    [
        ("Qwen3.5-35B-A3B", 16 * 256),
        ("Nemotron-3-Nano-30B-A3B", 32 * 128),
        ("Gemma-4-26B-A4B", 5 * 16 * 256 + 16 * 512),
    ],
)
def test_each_block_s_own_attention_is_counted_and_a_cpu_has_a_plan(tmp_path, name, queries):
    fitting = fitting_of(recent.write_config(tmp_path, name, whole=False), [100], gpu=None)

    assert Flops.of(fitting.skeleton).per_pair == 12 * queries
    assert 0.01 * GIB < plan_of(fitting).memory.activations < GIB


def test_a_token_meets_only_the_weights_of_its_own_experts(tmp_path):
    fitting = fitting_of(recent.write_config(tmp_path, "Qwen3-30B-A3B", whole=False), [100])
    attention, router, experts = 2048 * 128 * (32 + 4) * 2, 2048 * 128, 8 * 3 * 2048 * 768

    assert Flops.of(fitting.skeleton).per_token == 6 * 3 * (attention + router + experts)


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "quantized", "row", "gib"),
    [
        ("Qwen3-30B-A3B", True, 2000, 26),
        ("gpt-oss-20b", True, 2000, 20),
        ("gpt-oss-120b", True, 2000, 80),
        ("gpt-oss-20b", False, 16000, 80),
    ],
)
def test_large_mixtures_fit_one_gpu(tmp_path, name, quantized, row, gib):
    folder = recent.write_config(tmp_path, name, whole=True)

    plan = plan_of(fitting_of(folder, [row] * 32, gib * GIB, quantized, **LORA))

    assert plan.untraced is None
    assert plan.gpu_bytes < gib * GIB
