"""A packed row gives the loss and the gradients that the stock model gives on each example alone."""

import copy
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForImageTextToText

from steadytune.store.record import Shortcuts
from steadytune_trainer.data.tokens.examples import Example
from steadytune_trainer.model import mixers
from steadytune_trainer.model.blocks import BlockForward
from steadytune_trainer.model.family import Family
from steadytune_trainer.model.forward import compute_loss
from steadytune_trainer.model.kernels import attention
from steadytune_trainer.model.layers import blocks
from steadytune_trainer.model.probe import Probe, take_shortcuts
from tests import hybrids, plain

CPU = torch.device("cpu")
ALONE = SimpleNamespace(device=CPU, any=bool)
EXAMPLES = [
    Example(list(range(start, start + length)), [place > 0 for place in range(length)])
    for start, length in [(2, 21), (40, 2), (90, 70), (9, 7)]
]
QUICK = ("qwen3_5_text", "gpt_oss")


def on_one_rank(model):
    mixers = Family.of(model).mixers
    return SimpleNamespace(routing=None, mixers=mixers, module=model, precision="fp32", reshard=lambda: None)


def probed(model):
    """Returns what the probe chooses, and switches it on."""
    probe = Probe(on_one_rank(model), 70, ALONE)
    shortcuts = probe.shortcuts(rows := probe.rows())
    take_shortcuts(on_one_rank(model), shortcuts, 70, ALONE)
    return rows, shortcuts


def assert_as_alone(model, stock, rows="packed"):
    found = compute_loss(model.train(), EXAMPLES, lambda each: -each.total(-1), rows, CPU)
    expected = -sum(plain.token_log_probs(stock, each).sum() for each in EXAMPLES)
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=0)
    ours, theirs = (
        torch.autograd.grad(loss, list(each.parameters()), materialize_grads=True)
        for loss, each in ((found, model), (expected, stock))
    )
    for (name, _), one, other in zip(stock.named_parameters(), ours, theirs, strict=True):
        assert (one - other).norm() <= 2e-3 * other.norm() + 1e-5, name


@pytest.fixture
def pair(once):
    """The model twice."""

    def load(architecture):
        folder = once(f"hybrid-{architecture}", lambda folder: hybrids.build(folder, architecture))
        return plain.load(folder), plain.load(folder)

    return load


@pytest.mark.parametrize(
    "architecture",
    [
        each if each in QUICK else pytest.param(each, marks=pytest.mark.long)
        for each in hybrids.HYBRIDS | hybrids.OTHERS
    ],
)
def test_a_model_is_packed_and_recomputed_without_a_leak(pair, architecture):
    if architecture not in CONFIG_MAPPING:
        pytest.skip("this version of transformers does not have it")
    model, stock = pair(architecture)
    for block in blocks(model).values():
        block.forward = BlockForward(block, recomputed=True)

    rows, shortcuts = probed(model)

    assert (rows, shortcuts.mixers) == ("packed", "perExample" if architecture in hybrids.HYBRIDS else None)
    assert shortcuts.attention_per_example == (not architecture.startswith(("qwen4", "mamba")))
    assert_as_alone(model, stock)


def test_a_model_with_a_tower_is_packed_and_the_tower_keeps_its_attention():
    sizes = {"hidden_size": 32, "intermediate_size": 48}
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    text = {"vocab_size": 200, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    text |= sizes | {"head_dim": 8, "rope_parameters": rope, "initializer_range": 0.1}
    vision = sizes | {"depth": 1, "num_heads": 2, "out_hidden_size": 32, "deepstack_visual_indexes": []}
    config = AutoConfig.for_model("qwen3_vl", text_config=text, vision_config=vision)
    stock = AutoModelForImageTextToText.from_config(config)
    model = copy.deepcopy(stock)

    rows, shortcuts = probed(model)

    assert (rows, shortcuts.attention_per_example) == ("packed", True)
    assert model.config.vision_config._attn_implementation == "sdpa"
    assert_as_alone(model, stock)


def test_a_planted_leak_is_seen_by_the_comparison_and_by_the_probe(pair, monkeypatch):
    model, stock = pair("qwen3_5_text")
    probed(model)
    monkeypatch.setattr(mixers, "_for_each_example", lambda mixer, _, own, named: mixer(*own, **named))

    with pytest.raises(AssertionError, match="not close"):
        assert_as_alone(model, stock)

    model, stock = pair("qwen3_5_text")
    assert probed(model) == ("padded", Shortcuts(chunked_loss=True))
    assert_as_alone(model, stock, "padded")


def with_kernels(model, reads_boundaries):
    """Makes the mixers take boundaries as fast kernels do. Returns the lengths that they are called with."""
    model.use_kernels = False  # Or transformers would put the mixer's own forward pass back.
    mixer, calls = model.get_submodule(*Family.of(model).mixers), []

    def forward(hidden_states, cu_seq_lens_q=None, seq_idx=None, stock=mixer.forward, **_):
        calls.append(hidden_states.shape[1])
        if cu_seq_lens_q is None or not reads_boundaries(mixer):
            return stock(hidden_states)
        assert seq_idx.dtype == cu_seq_lens_q.dtype == torch.int32
        assert seq_idx[0].bincount().tolist() == cu_seq_lens_q.diff().tolist()
        return torch.cat([stock(hidden_states[:, a:b]) for a, b in pairwise(cu_seq_lens_q.tolist())], 1)

    mixer.forward = forward
    return calls


@pytest.mark.parametrize(
    ("reads_boundaries", "mixing", "lengths"),
    [
        pytest.param(lambda _: True, "boundaries", [100], id="always"),
        pytest.param(lambda mixer: not mixer.training, "perExample", [21, 2, 70, 7], id="not in training"),
    ],
)
def test_a_mixer_gets_the_whole_row_only_if_it_reads_the_boundaries(pair, reads_boundaries, mixing, lengths):
    model, stock = pair("qwen3_5_text")
    calls = with_kernels(model, reads_boundaries)

    assert probed(model)[1].mixers == mixing

    calls.clear()
    assert_as_alone(model, stock)
    assert calls == lengths


def test_a_run_that_began_with_fast_kernels_goes_on_without_them(pair):
    model, stock = pair("qwen3_5_text")
    with_kernels(model, lambda _: False)

    take_shortcuts(on_one_rank(model), Shortcuts(attention_per_example=True, mixers="boundaries"), 70, ALONE)

    assert_as_alone(model, stock)


def test_a_layer_that_chooses_its_keys_keeps_its_own_attention(pair):
    """In the probe's short row it would choose them all, and the results would agree."""
    model, _ = pair("qwen3_5_text")
    chosen = {"indices": torch.zeros(1, 15, 4)}
    model.model.layers[1].self_attn.register_forward_pre_hook(
        lambda _, own, named: (own, named | chosen), with_kwargs=True
    )

    assert probed(model)[0] == "packed"
    assert not attention.is_on(model)
