"""Hybrids, and attention that torch's usual kernel cannot do, with tensors that are not on the CPU."""

import sys
from types import ModuleType
from unittest.mock import patch

import pytest

from tests import hybrids
from tests.fake_gpu.attempts import OnFakeGpus
from tests.fake_gpu.test_attempts import AFTER_THE_PASSES, EFFICIENT, STEP, VARLEN, attention_kernels
from tests.runs import merged

pytestmark = pytest.mark.long


@pytest.fixture
def job_on(tmp_path, once, base_spec):
    def make(architecture):
        folder = once(f"hybrid-{architecture}", lambda folder: hybrids.build(folder, architecture))
        changes = {"model": {"name": str(folder)}, "nodes": 1, "export": {"enabled": False}}
        changes |= {"training": {"epochs": None, "maxSteps": 1}, "data": {"eval": None}}
        return OnFakeGpus(tmp_path / "run", merged(base_spec, changes))

    return make


def warnings_of(job):
    return [each for each in job.events("warning") if "mixers" in each["message"]]


def test_a_hybrid_is_packed_without_a_wait_and_warns_of_its_slow_code(job_on):
    job = job_on("qwen3_5_text").run()

    (warning,) = warnings_of(job)
    assert "lacks causal-conv1d and fla-core (flash-linear-attention)." in warning["message"]
    assert warning["time"] < job.events("start")[0]["time"]
    assert job.details("start", "shortcuts")[0]["mixers"] == "perExample"
    assert attention_kernels(job) == {VARLEN}
    assert job.waits(*STEP) == AFTER_THE_PASSES


def with_the_package():
    return patch.dict(sys.modules, causal_conv1d=ModuleType("causal_conv1d"))


def test_a_hybrid_that_has_what_it_needs_does_not_warn(job_on):
    assert warnings_of(job_on("lfm2").run(planted=[with_the_package])) == []


@pytest.mark.parametrize(
    ("architecture", "capability", "kernels"),
    [
        ("gpt_oss", (9, 0), {VARLEN}),
        ("gpt_oss", (7, 0), set()),
        ("gemma4_text", (9, 0), {VARLEN, EFFICIENT}),
    ],
)
def test_sinks_and_wide_heads_take_no_kernel_that_keeps_scores(job_on, architecture, capability, kernels):
    job = job_on(architecture).run(capability=capability)

    assert job.details("start", "shortcuts")[0]["attentionPerExample"]
    assert attention_kernels(job) == kernels
    assert not any("attention" in caller.lower() for _, caller in job.waits(*STEP))
