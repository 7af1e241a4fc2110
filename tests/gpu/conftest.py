"""Fixtures of the tests of the CUDA path. With `--rehearse` they run on the CPU."""

import os

import pytest
import torch


@pytest.fixture
def device(request):
    if request.config.getoption("--rehearse"):
        return "cpu"
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU, or --rehearse")
    return "cuda"


@pytest.fixture
def new_run(new_run, device):
    """Its runs train on the device. Ranks share one GPU where there are too few."""

    def make(recipe="lora", environment=None, **changes):
        variables = {"OMP_NUM_THREADS": "1", "NCCL_SOCKET_IFNAME": "lo"}
        gpus = torch.cuda.device_count() if device == "cuda" else 0
        every = ",".join(map(str, range(gpus)))
        variables["CUDA_VISIBLE_DEVICES"] = every and os.environ.get("CUDA_VISIBLE_DEVICES", every)
        if gpus < changes.get("nodes", 2) * changes.get("processesPerNode", 1):
            variables["STEADYTUNE_TEST_ONE_GPU"] = "1"
        return new_run(recipe, environment=variables | (environment or {}), **changes)

    return make
