"""Fixtures of the tests that train on forked ranks."""

from types import SimpleNamespace

import pytest
import torch

from steadytune.records import digest
from steadytune_trainer import cli
from tests import tiny
from tests.forked import Forked
from tests.runs import merged

# Sizes that two ranks divide, and each architecture's own traits turned up until they matter.
SIZES = {"hidden_size": 64, "intermediate_size": 128}
TRAITS = {
    "gemma": {"head_dim": 16, "num_key_value_heads": 1, "dtype": "bfloat16"},
    "gemma2": {
        "head_dim": 16,
        "sliding_window": 6,
        "query_pre_attn_scalar": 4,
        "attn_logit_softcapping": 1.0,
        "final_logit_softcapping": 2.0,
    },
    "qwen3": {"head_dim": 16},
    "mistral": {"sliding_window": 6},
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "mixtral": {"num_local_experts": 3, "num_experts_per_tok": 2},
}


@pytest.fixture(scope="session", autouse=True)
def one_thread():
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def model_of(once):
    def build(architecture="llama", **settings):
        settings = SIZES | TRAITS.get(architecture, {}) | settings
        name = f"{architecture}-{digest(settings)}"
        return str(once(name, lambda folder: tiny.build_model(folder, architecture, **settings)))

    return build


@pytest.fixture(scope="session")
def small_spec(once, model_of):
    """Six examples: two epochs of a step of five and a step of one, which is fewer than there are ranks."""
    data = once(
        "few-rows", lambda folder: [tiny.write_data(folder / f"{n}.jsonl", n, seed=n) for n in (6, 3)]
    )
    return small_spec_of(model_of(), data / "6.jsonl", data / "3.jsonl")


def small_spec_of(model, train, held_out):
    return {
        "model": {"name": str(model)},
        "data": {"train": str(train), "eval": str(held_out), "shuffle": False},
        "training": {
            "epochs": 2,
            "batchSize": 5,
            "microBatchTokens": 80,
            "learningRate": 0.003,
            "schedule": "cosine",
            "warmupSteps": 0,
            "weightDecay": 0.1,
        },
        "checkpoint": {"everySteps": 2, "keepBest": 0},
    }


@pytest.fixture
def new_job(tmp_path, small_spec):
    jobs = []

    def make(*parts, **changes):
        spec = small_spec
        for part in (*parts, changes):
            spec = merged(spec, part)
        jobs.append(Forked(tmp_path / f"run-{len(jobs)}", spec))
        return jobs[-1]

    yield make
    for job in jobs:
        job.nodes.close()


@pytest.fixture
def command(capsys):
    """`steadytune`, in this process, which spares its imports."""

    def call(*arguments):
        capsys.readouterr()
        status = cli.main(list(map(str, arguments)))
        return SimpleNamespace(status=status, **capsys.readouterr()._asdict())

    return call
