"""Attention per example, the chunked loss and oneDNN's products give what the plain formulas give."""

import itertools
import random
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.nn.functional import cross_entropy, scaled_dot_product_attention
from transformers import AttentionInterface

from steadytune_trainer.model.kernels import attention, lm_head, onednn

NEEDS_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
DEVICES = ["cpu", pytest.param("cuda", marks=NEEDS_GPU)]
LENGTHS = [19, 1, 7, 33]


def kernel_as_documented(
    query, key, value, edges, key_edges, longest, longest_key, *, scale, window_size, enable_gqa=False
):
    """What torch's `varlen_attn`, which needs a GPU, says that it computes."""
    spans = list(itertools.pairwise(edges.tolist()))
    assert edges.dtype == torch.int32
    assert edges.equal(key_edges)
    assert longest == longest_key == max(end - start for start, end in spans)
    left, right = (len(query) if reach < 0 else reach for reach in window_size)
    seen = torch.block_diag(*(torch.ones(b - a, b - a) for a, b in spans)).tril(right).triu(-left).bool()
    heads_first = (each.transpose(0, 1) for each in (query, key, value))
    return scaled_dot_product_attention(*heads_first, seen, scale=scale, enable_gqa=enable_gqa).transpose(
        0, 1
    )


def attend(tensors, window):
    layer = SimpleNamespace(
        config=SimpleNamespace(_attn_implementation=attention.SDPA), num_key_value_groups=3
    )
    spans = attention.Spans(LENGTHS, tensors[0].device)
    function = AttentionInterface()[attention.SDPA]
    return function(layer, *tensors, None, spans=spans, scaling=0.2, dropout=0.0, sliding_window=window)[0]


@pytest.mark.parametrize("window", [None, 8, 33])
@pytest.mark.parametrize(
    "way", ["one by one", "as one kernel", "in a graph", pytest.param("cuda", marks=NEEDS_GPU)]
)
def test_attention_stays_within_each_example_and_window(way, window, monkeypatch):
    torch.manual_seed(0)
    exact = [torch.randn(1, heads, sum(LENGTHS), 16, requires_grad=True) for heads in (6, 2, 2)]
    tensors = [each.to("cuda", torch.bfloat16) for each in exact] if way == "cuda" else exact
    if way == "as one kernel":
        monkeypatch.setattr(attention, "has_kernel", lambda *_: True)
        monkeypatch.setattr(attention, "varlen_attn", kernel_as_documented)
    if way == "in a graph":
        monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    seen = torch.block_diag(*(torch.ones(n, n) for n in LENGTHS)).tril().triu(1 - (window or 100)).bool()
    expected = scaled_dot_product_attention(*exact, seen, scale=0.2, enable_gqa=True).transpose(1, 2)

    found, gradient = attend(tensors, window).float().cpu(), torch.randn(expected.shape)

    ours, theirs = ([each, *torch.autograd.grad(each, exact, gradient)] for each in (found, expected))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0.1 if way == "cuda" else 1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("lengths", [LENGTHS, [5]])
@pytest.mark.parametrize("window", [None, 3])
def test_the_operator_lays_out_its_results_as_the_compiler_expects(lengths, dtype, window):
    tensors = [torch.randn(1, heads, sum(lengths), 16, dtype=dtype) for heads in (6, 2, 2)]
    edges = attention.Spans(lengths, torch.device("cpu")).host_edges

    def layouts(inputs):
        settings = edges, None, 0.0, window, None, None
        results = torch.ops.steadytune.attend(inputs, *settings)
        results += torch.ops.steadytune.attend_backward(
            results[0], inputs + ([] if window else results), *settings
        )
        return [(each.shape, each.stride()[1:], each.dtype) for each in results]

    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        expected = layouts([mode.from_tensor(each) for each in tensors])
    assert layouts(tensors) == expected


def test_torchs_kernel_takes_the_arguments_that_it_is_given(monkeypatch):
    monkeypatch.setattr(attention, "has_kernel", lambda *_: True)
    tensors = [torch.empty(1, heads, 60, 16, device="meta", requires_grad=True) for heads in (6, 2, 2)]

    output = attend(tensors, 8)

    assert output.shape == (1, 60, 6, 16)
    assert [each.shape for each in torch.autograd.grad(output.sum(), tensors)] == [t.shape for t in tensors]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("cap", "bias", "tokens"), [(None, False, 23), (2.0, True, 23), (None, True, 0)])
def test_the_chunked_loss_is_the_cross_entropy(device, cap, bias, tokens, monkeypatch):
    monkeypatch.setitem(lm_head.CHUNK_LOGITS, device, 5 * 50)
    torch.manual_seed(0)
    layer = torch.nn.Linear(8, 50, bias, device)
    config = SimpleNamespace(get_text_config=lambda: SimpleNamespace(final_logit_softcapping=cap))
    model = SimpleNamespace(get_output_embeddings=lambda: layer, config=config)
    hidden = (3 * torch.randn(tokens, 8, device=device)).requires_grad_()
    targets, inputs = torch.randint(50, (tokens,), device=device), [hidden, *layer.parameters()]
    expected = cross_entropy(
        (layer(hidden) / cap).tanh() * cap if cap else layer(hidden), targets, reduction="sum"
    )

    log_probs = lm_head.ChunkedLogProbs(model, hidden, targets)
    found = -log_probs.total(expected_gradient=-0.25)

    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        torch.autograd.grad(found * 0.25, inputs), torch.autograd.grad(expected * 0.25, inputs)
    )
    with torch.no_grad():
        torch.testing.assert_close(-log_probs.total(-0.25), expected)


@pytest.fixture
def with_onednn():
    library = onednn.use_onednn.__wrapped__()
    yield
    library._destroy()


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.usefixtures("with_onednn")
def test_products_are_right_however_the_matrices_lie_in_memory():
    rng = random.Random(0)
    torch.manual_seed(0)
    layouts = [
        torch.randn,
        lambda rows, columns: torch.randn(columns, rows).T,
        lambda rows, columns: torch.randn(rows + 1, columns)[1:],
        lambda rows, columns: torch.randn(rows, columns + 3)[:, 3:],
        lambda rows, columns: torch.randn(1, columns).expand(rows, -1),
    ]
    with torch.profiler.profile() as profile:
        for one, other in [*itertools.product(layouts, repeat=2)] * 6:
            rows, inner, columns = rng.choices([0, 1, 16, 64, 65, 131, 200], k=3)
            left, right = one(rows, inner), other(inner, columns)
            torch.testing.assert_close(
                (left @ right).double(), left.double() @ right.double(), rtol=0, atol=1e-4
            )

    assert "mkldnn::_linear_pointwise" in {event.name for event in profile.events()}
