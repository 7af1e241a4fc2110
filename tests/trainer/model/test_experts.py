"""The grouped products of experts give what transformers' own loop gives with the adapter added in."""

import copy

import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model
from torch import nn
from transformers import GptOssConfig, NemotronHConfig, Qwen3MoeConfig
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.models.nemotron_h.modeling_nemotron_h import NemotronHExperts
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

from steadytune_trainer.model.kernels import experts
from tests import plain

SIZES = {"hidden_size": 32, "experts_implementation": "eager"}
KINDS = {
    "gated": lambda: Qwen3MoeExperts(Qwen3MoeConfig(num_experts=5, moe_intermediate_size=24, **SIZES)),
    "transposed, with biases": lambda: GptOssExperts(
        GptOssConfig(num_local_experts=5, intermediate_size=24, **SIZES)
    ),
    "without a gate": lambda: NemotronHExperts(
        NemotronHConfig(n_routed_experts=5, moe_intermediate_size=24, **SIZES)
    ),
}
NEEDS_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


def adapted(kind):
    torch.manual_seed(0)
    model = nn.ModuleDict({"experts": KINDS[kind]()})
    stacks = [name for name, each in model.named_parameters() if each.ndim == 3]
    inject_adapter_in_model(LoraConfig(r=3, target_modules=[], target_parameters=stacks), model)
    for weight in model.parameters():
        nn.init.normal_(weight, std=0.2)
    return model


def results(model, device="cpu", dtype=torch.float32):
    """The output, and all gradients. The last expert gets no token."""
    generator = torch.Generator().manual_seed(1)
    hidden, shares, gradient = (
        torch.rand(17, size, generator=generator).to(device, dtype) for size in (32, 2, 32)
    )
    chosen = torch.rand(17, 4, generator=generator).topk(2).indices.to(device)
    inputs = [
        hidden.requires_grad_(),
        shares.requires_grad_(),
        *(w for w in model.parameters() if w.requires_grad),
    ]
    output = model["experts"](hidden, chosen, shares)
    return [each.float().cpu() for each in (output, *torch.autograd.grad(output, inputs, gradient))]


@pytest.mark.parametrize("quantized", [False, True])
@pytest.mark.parametrize("way", ["one by one", "at once", pytest.param("cuda", marks=NEEDS_GPU)])
@pytest.mark.parametrize("kind", KINDS)
def test_outputs_and_gradients_are_pefts(kind, way, quantized, monkeypatch):
    theirs = adapted(kind)
    ours, base = copy.deepcopy(theirs), theirs["experts"].get_base_layer()
    device, dtype = ("cuda", torch.bfloat16) if way == "cuda" else ("cpu", torch.float32)
    if way == "at once":
        monkeypatch.setattr(experts, "has_grouped_kernel", lambda _: True)
    experts.install(ours.to(device, dtype)["experts"], quantized=quantized)
    for name, weight in base.named_parameters() if quantized else ():
        if weight.ndim == 3:
            packed = nn.Parameter(
                experts.packed(base, weight.data, torch.device(device)), requires_grad=False
            )
            setattr(ours["experts"].get_base_layer(), name, packed)
            for matrix in weight.data:
                plain.round_to_nf4(matrix.T if base.is_transposed else matrix)

    for found, expected in zip(results(ours, device, dtype), results(theirs), strict=True):
        assert (found - expected).norm() <= (0.05 if way == "cuda" else 1e-5) * expected.norm()


@pytest.mark.parametrize("at_once", [False, True])
def test_the_gradients_under_dropout_are_those_of_the_output(at_once, monkeypatch):
    monkeypatch.setattr(experts, "has_grouped_kernel", lambda _: at_once)
    model, plainly = adapted("gated"), results(adapted("gated"))[0]
    for layer in (model["experts"], model["experts"].base_layer):
        layer.lora_dropout["default"] = nn.Dropout(0.5)
    experts.install(model["experts"], quantized=False)
    weights = [each for each in model.parameters() if each.requires_grad]
    hidden, chosen, shares = torch.rand(17, 32), torch.rand(17, 5).topk(2).indices, torch.rand(17, 2)

    def loss():
        torch.manual_seed(2)
        return model["experts"](hidden, chosen, shares).double().sum()

    for tensor in (hidden.requires_grad_(), *weights):
        (gradient,), values = torch.autograd.grad(loss(), tensor), []
        for step in (1e-2, -2e-2, 1e-2):
            tensor.data += step * gradient / gradient.norm()
            values.append(loss().item())
        assert (values[0] - values[1]) / 2e-2 == pytest.approx(gradient.norm().item(), rel=0.01)
    assert not torch.allclose(results(model)[0], plainly, atol=1e-3)
    torch.testing.assert_close(results(model.eval())[0], plainly)
