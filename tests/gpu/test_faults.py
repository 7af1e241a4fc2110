"""Whole jobs on NCCL, with agents, through the faults that only a GPU has."""

import pytest

pytestmark = pytest.mark.gpu

WHERE = ("kind", "rank")
SHORT = {"training": {"epochs": 1}, "data": {"eval": None}, "checkpoint": {"everySteps": 2}}


def test_a_programs_cuda_error_is_a_crash_and_a_refused_pinning_is_none(new_run, device, record_property):
    run = new_run(**SHORT)
    run.faults.add("no-pinning", rank=0)
    run.faults.add("device-assert" if device == "cuda" else "cuda-error", rank=1, step=5, phase="backward")
    run.start().finish()
    record_property("transport", transport := run.details("start", "transport")[0])

    assert run.details("failure", *WHERE) == [("Crash", 1)]
    assert "CUDA error" in run.details("failure", "message")[0]
    assert "Rank 0 cannot pin its snapshot" in run.stderr
    assert run.details("start", "step") in ([0, 2], [0, 4])
    assert transport.startswith("NCCL over " if device == "cuda" else "gloo")


def test_a_rank_whose_gpu_is_stuck_is_named(new_run, device):
    # The first step loads kernels and connects NCCL, beside all the other tests, and that is no hang.
    run = new_run(**SHORT, recovery={"hangTimeout": "40s" if device == "cuda" else "8s"})
    run.faults.add("stuck-kernel" if device == "cuda" else "hang", rank=1, step=5, phase="backward")
    run.start().finish()

    assert run.details("failure", *WHERE) == [("Hang", 1)]
    assert "It did not enter the" in run.details("failure", "message")[0]
