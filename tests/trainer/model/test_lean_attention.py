"""Attention with sinks or a cap gives what the plain formula gives, and never holds a matrix of scores."""

from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AttentionInterface

from steadytune_trainer.model.kernels import attention, blocked_attention, lean_attention

LENGTHS = [19, 1, 7, 33]
LAYER = SimpleNamespace(config=SimpleNamespace(_attn_implementation=attention.EAGER))


def attend(query, key, value, sinks=None, lengths=LENGTHS, **options):
    options |= {"spans": attention.Spans(lengths, query.device), "scaling": 0.2}
    options |= {} if sinks is None else {"s_aux": sinks}
    return AttentionInterface()[attention.EAGER](LAYER, query, key, value, None, **options)[0]


def formula(query, key, value, sinks=None, sliding_window=None, softcap=None):
    seen = torch.block_diag(*(torch.ones(n, n) for n in LENGTHS)).tril().triu(1 - (sliding_window or 100))
    scores = 0.2 * query @ key.repeat_interleave(3, 1).mT
    scores = ((scores / softcap).tanh() * softcap if softcap else scores).exp() * seen
    sums = scores.sum(-1, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
    return (scores / sums @ value.repeat_interleave(3, 1)).transpose(1, 2)


def inputs(sinks, length=60, device="cpu", dtype=torch.float32):
    torch.manual_seed(0)
    shapes = [(1, heads, length, 16) for heads in (6, 2, 2)] + ([(6,)] if sinks else [])
    return [torch.randn(each, device=device, dtype=dtype, requires_grad=True) for each in shapes]


def assert_as_the_formula(exact, tensors, tolerance=1e-5, **options):
    found, expected = attend(*tensors, **options).float().cpu(), formula(*exact, **options)
    gradient = torch.randn(expected.shape)
    ours, theirs = ([each, *torch.autograd.grad(each, exact, gradient)] for each in (found, expected))
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocked_attention, "MOST_QUERIES", 5)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("window", [None, 1, 8])
@pytest.mark.parametrize(("sinks", "cap"), [(True, None), (False, 0.7), (True, 0.7)])
def test_outputs_and_gradients_are_the_formulas(sinks, cap, window):
    tensors = inputs(sinks)

    assert_as_the_formula(tensors, tensors, sliding_window=window, softcap=cap)


@pytest.mark.gpu
@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("window", [None, 8])
@pytest.mark.parametrize(("sinks", "cap"), [(True, None), (False, 0.7)])
def test_they_are_in_16_bits_too(sinks, cap, window, request):
    device = "cpu" if request.config.getoption("--rehearse") else "cuda"
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU, or --rehearse")
    exact = inputs(sinks)

    narrow = [each.to(device, torch.bfloat16) for each in exact]
    assert_as_the_formula(exact, narrow, 0.06, sliding_window=window, softcap=cap)


class VarlenAsDocumented(TorchDispatchMode):
    """Computes torch's two operators, which need a GPU, from the arguments that their schemas name."""

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if operator.namespace != "torch_attn":
            return operator(*arguments, **options or {})
        named = dict(zip((each.name for each in operator._schema.arguments), arguments, strict=False))
        lengths, (left, right) = named["cu_seq_q"].diff().tolist(), named["window_size"]
        assert (named["is_causal"], right, named["max_q"], named["max_k"]) == (True, 0, *[max(lengths)] * 2)
        settings = blocked_attention.Settings(0.0, left + 1, named["scale"], None)
        kernel = lean_attention.EachExample(lengths, settings, None)
        tensors = {name: each for name, each in named.items() if torch.is_tensor(each) and each.ndim == 3}
        assert all(each.is_contiguous() for each in tensors.values())
        heads_first = [each.transpose(0, 1)[None] for each in tensors.values()]
        if "lse" in named:
            found = kernel.backward(heads_first[0], [*heads_first[1:], named["lse"][None]])
            return tuple(each[0].transpose(0, 1) for each in found)
        output, log_sums = kernel.forward(heads_first)
        return output[0].transpose(0, 1), log_sums[0].contiguous(), torch.zeros(2)


@pytest.mark.parametrize("window", [None, 8])
def test_sinks_go_through_the_kernel_for_whole_rows(window, monkeypatch):
    monkeypatch.setattr(attention, "has_kernel", lambda *_: True)
    tensors = inputs(sinks=True)

    with VarlenAsDocumented():
        assert_as_the_formula(tensors, tensors, sliding_window=window)


@pytest.mark.usefixtures("small_blocks")
def test_the_backward_pass_drops_what_the_forward_pass_dropped():
    tensors = inputs(sinks=True)
    direction, gradient = [torch.randn_like(each) for each in tensors], torch.randn(1, 60, 6, 16)

    def loss(step, dropout=0.3):
        torch.manual_seed(1)
        moved = [each + step * way for each, way in zip(tensors, direction, strict=True)]
        return (attend(*moved, softcap=2.0, dropout=dropout).double() * gradient).sum()

    gradients = torch.autograd.grad(loss(0), tensors)
    slope = sum((each * way).sum() for each, way in zip(gradients, direction, strict=True))
    assert slope.item() == pytest.approx((loss(0.003) - loss(-0.003)).item() / 0.006, rel=0.01)
    assert abs(loss(0) - loss(0, dropout=0.0)) > 0.1


class Largest(TorchDispatchMode):
    items = 0

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result = operator(*arguments, **options or {})
        self.items = max([self.items, *(t.numel() for t in tree_leaves(result) if torch.is_tensor(t))])
        return result


@pytest.mark.parametrize(("device", "length"), [("cpu", 1000), ("meta", 16000)])
@pytest.mark.parametrize("options", [{}, {"sliding_window": 128}, {"softcap": 5.0}])
def test_no_matrix_of_scores_is_formed_or_kept(device, length, options):
    tensors, kept = inputs(True, length, device), []
    keeping = torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.numel()) or t, lambda t: t)

    with Largest() as largest, keeping:
        attend(*tensors, lengths=[length], **options).sum().backward()

    assert largest.items <= (blocked_attention.GPU_SCORES if device == "meta" else 6 * length**2 / 3)
    assert sum(kept) < 3 * tensors[0].numel()
