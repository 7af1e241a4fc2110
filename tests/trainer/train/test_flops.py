"""Model FLOP/s, against torch's own count of a plain loop."""

from unittest.mock import patch

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from steadytune_trainer.train.watching.flops import peak_flops
from tests import plain
from tests.pages import Page


@pytest.mark.parametrize("lora", [None, {"rank": 4}])
def test_a_step_has_the_operations_that_torch_counts(new_job, lora):
    run = new_job(
        lora=lora, data={"trainOn": "all"}, training={"batchSize": 6}, export={"enabled": False}
    ).run()
    model = plain.untrained(run)
    model.enable_input_require_grads()  # We count the first block as any other.
    with FlopCounterMode(display=False) as counter:
        sum(plain.summed_loss(model, each) for each in plain.examples(run)).backward()

    pairs = sum(len(each.tokens) * (len(each.tokens) + 1) / 2 for each in plain.examples(run))
    attention = 2 * 12 * 64 * pairs  # torch has no count for the CPU's kernel.
    assert run.details("start", "flopsPerStep") == [
        pytest.approx(counter.get_total_flops() + attention, rel=0.01)
    ]
    assert Page.of(run.path).figures()["Model FLOP/s"].endswith(" G")


@pytest.mark.parametrize(
    ("name", "precision", "peak"),
    [
        ("NVIDIA H100 80GB HBM3", "bf16", 8 * 989e12),
        ("NVIDIA H100 PCIe", "fp16", 8 * 756e12),
        ("NVIDIA A100-SXM4-80GB MIG 1g.10gb", "bf16", None),
        ("NVIDIA RTX A1000", "bf16", None),
        ("NVIDIA H200", "fp32", None),
    ],
)
def test_the_peak_is_given_only_where_it_is_known(name, precision, peak):
    with patch.object(torch.cuda, "get_device_name", lambda _: name):
        assert peak_flops(torch.device("cuda", 0), precision, 8) == peak
