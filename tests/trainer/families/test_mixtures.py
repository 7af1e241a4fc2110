"""What LoRA adapts in a mixture of experts or beside a tower, the router's loss, and the experts' load."""

import json
import re

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file

from steadytune.spec.jobfile import parse_spec
from steadytune_trainer.model import lora
from steadytune_trainer.model.skeleton import Skeleton
from steadytune_trainer.train.setup import inputs
from tests import plain
from tests.trainer.families import checking, shrinking

SEVEN = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
ATTENTION, EXPERTS = "k_proj, o_proj, q_proj, v_proj", "experts.down_proj, experts.gate_up_proj"


@pytest.fixture
def tiny_model(once):
    return lambda family: once(f"family-{family}", lambda folder: shrinking.build(folder, family))


@pytest.mark.parametrize(
    ("family", "settings", "adapted"),
    [
        ("gpt_oss", {}, f"rank 16 on {ATTENTION}; rank 8 on {EXPERTS}"),
        ("gpt_oss", {"targets": SEVEN, "expertRank": 3}, f"rank 16 on {ATTENTION}; rank 3 on {EXPERTS}"),
        ("gpt_oss", {"rank": 1, "targets": ["down_proj"], "rslora": True}, "rank 1 on experts.down_proj"),
        ("gpt_oss", {"dropout": 0.1, "rslora": True}, f"rank 16 on {ATTENTION}; rank 8 on {EXPERTS}"),
        ("gpt_oss", {"dora": True}, f"rank 16 on {ATTENTION}"),
        ("gemma4", {"targets": ["gate_up_proj"]}, "rank 8 on experts.gate_up_proj"),
        ("gemma3", {}, "rank 16 on down_proj, gate_proj, k_proj, o_proj, q_proj, up_proj, v_proj"),
    ],
    ids=str,
)
def test_lora_reaches_the_experts_at_the_same_scale_and_no_router_or_tower(
    tiny_model, family, settings, adapted
):
    spec = parse_spec({"model": {"name": "m"}, "data": {"train": "d"}, "lora": settings})
    skeleton = Skeleton.build(tiny_model(family), spec, with_weights=False)

    assert lora.describe(skeleton.module) == adapted
    assert not [name for name in skeleton.trainable if re.search("router|vision|projector", name)]
    scales = [each.scaling["default"] for each in skeleton.module.modules() if hasattr(each, "lora_A")]
    assert scales == pytest.approx([scales[0]] * len(scales))


def with_router_loss(weight):
    """DeepSeek-V3's loss for one sequence, as a mean over the layers."""

    def loss(model, example):
        layers = model(input_ids=torch.tensor([example.tokens]), output_router_logits=True).router_logits
        total = 0
        for scores in (each.softmax(-1) for each in layers):
            counts = scores.topk(2).indices.flatten().bincount(minlength=3)
            total += (counts * 3 / (2 * len(scores)) * scores.mean(0)).sum() / len(layers)
        return weight * total

    return loss


def padded():
    from steadytune_trainer.model.probe import Probe

    Probe.rows = lambda _: "padded"


@pytest.mark.parametrize(
    ("changes", "prepare"),
    [
        pytest.param(
            {"nodes": 2, "training": {"sharding": "full", "activationCheckpointing": True}}, None, id="full"
        ),
        pytest.param({"lora": {"rank": 4}, "training": {"microBatchTokens": 200}}, padded, id="LoRA, padded"),
        pytest.param(
            {"nodes": 2, "training": {"tensorParallel": 2}}, None, id="split", marks=pytest.mark.long
        ),
    ],
)
def test_the_routers_loss_and_the_load_are_those_of_each_sequence(
    new_job, model_of, command, changes, prepare
):
    job = {"model": {"name": model_of("mixtral")}, "training": {"routerLoss": 5.0, "epochs": 1}}
    run = new_job(job, changes).run(prepare=prepare)

    model, batch, line = plain.untrained(run), plain.examples(run)[:5], run.metrics()[0]
    balance = sum(with_router_loss(1)(model, each) for each in batch) / 5
    (sum(plain.summed_loss(model, each) for each in batch) / line["tokens"] + 5 * balance).backward()
    norm = torch.nn.utils.get_total_norm([each.grad for each in model.parameters() if each.requires_grad])
    assert (line["routerLoss"], line["gradNorm"]) == pytest.approx((balance.item(), norm.item()), rel=1e-4)
    assert line["loss"] == pytest.approx(plain.mean_loss(model, batch), abs=1e-4)

    by_example = (
        model(input_ids=torch.tensor([e.tokens]), output_router_logits=True).router_logits for e in batch
    )
    counts = [torch.cat(each).topk(2).indices.flatten().bincount() for each in zip(*by_example, strict=True)]
    assert line["expertLoad"] == pytest.approx(max(float(3 * each.max() / each.sum()) for each in counts))
    assert line["idleExperts"] == 0
    assert "Load of the busiest expert" in command("report", run.path, "--output", "-").out


def as_released():
    inputs.first_adaptation = lambda *_: None


@pytest.mark.long
@pytest.mark.parametrize(("family", "kept"), [("qwen3_moe", "mlp.gate.lora_A"), ("gemma3", "vision_tower")])
def test_a_run_that_began_with_pefts_choice_of_layers_keeps_it(new_job, tiny_model, family, kept):
    job = {"model": {"name": str(tiny_model(family))}, "lora": {"rank": 4}}
    run = new_job(job).run({("forward", 2): "stop"}, as_released).run()

    assert "adaptation" not in json.loads((run.path / "run.json").read_text())["model"]
    assert any(kept in name for name in load_file(run.path / "model/adapter_model.safetensors"))
    run.assert_same_result(new_job(job).run(prepare=as_released))
    for start in ({"run": str(run.path)}, {"adapter": str(run.path / "model")}):
        later = new_job(job, startFrom=start, evaluation={"atStart": True}).run()
        assert later.metrics()[0]["evalLoss"] == pytest.approx(run.metrics()[-1]["evalLoss"], abs=1e-5)


@pytest.mark.long
@pytest.mark.parametrize("targets", ["all-linear", ["q_proj", "k_proj", "v_proj", "o_proj"]], ids=str)
def test_an_adapter_of_pefts_decides_on_the_experts(new_job, tiny_model, tmp_path, targets):
    config = LoraConfig(r=4, lora_alpha=8, target_modules=targets, init_lora_weights=False)
    (model := get_peft_model(checking.load(folder := tiny_model("qwen3_moe")), config)).save_pretrained(
        tmp_path / "a"
    )
    job = {"model": {"name": str(folder)}, "lora": {"rank": 4}, "evaluation": {"atStart": True}}

    run = new_job(job, startFrom={"adapter": "a"}).run()

    expected = plain.mean_loss(model, plain.examples(run, "eval"))
    assert run.metrics()[0]["evalLoss"] == pytest.approx(expected, abs=1e-4)
    ours, theirs = (
        load_file(each / "adapter_model.safetensors") for each in (run.path / "model", tmp_path / "a")
    )
    assert {name: each.shape for name, each in ours.items()} == {
        name: each.shape for name, each in theirs.items()
    }


@pytest.mark.long
@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_vl"])
def test_nf4_experts_and_towers_on_sharded_and_recomputed_ranks(new_job, tiny_model, family):
    layout = {"nodes": 3, "training": {"sharding": "full", "activationCheckpointing": True}}

    checking.check(new_job, tiny_model(family), "QLoRA", layout)


def test_logits_that_the_model_scales_are_still_computed_in_chunks(new_job, model_of):
    run = new_job(model={"name": model_of("granite", logits_scaling=6.0)}).run()

    assert run.details("start", "shortcuts")[0].items() >= {("chunkedLoss", True), ("logitsDivisor", 6)}
    plain.assert_same_losses(run.metrics(), plain.train(run)[1])
