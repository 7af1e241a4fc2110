"""What the errors, logs and traces of CUDA and NCCL are taken to mean."""

import json
import os
import signal

import pytest
import torch
import torch.distributed as dist

from steadytune.protocol import WorkerReport
from steadytune_trainer.agent.clues import explain_death, last_entered
from steadytune_trainer.hub.errors import Unavailable
from steadytune_trainer.runtime import nccl_log
from steadytune_trainer.runtime.wire import Heartbeat
from steadytune_trainer.worker.failures import classify
from tests.core.recovery.simulation import World
from tests.runs import wait_for

NCCL = "NCCL error in: ProcessGroupNCCL.cpp:1, "
ERRORS = [
    ("CUDA error: uncorrectable ECC error encountered", "Hardware"),
    ("CUDA error: uncorrectable NVLink error detected during the execution", "Hardware"),
    ("CUDA error: CUDA-capable device(s) is/are busy or unavailable", "Hardware"),
    (
        f"{NCCL}unhandled cuda error\nLast error:\nCuda failure 'uncorrectable ECC error encountered'",
        "Hardware",
    ),
    ("CUDA error: an illegal memory access was encountered", "Crash"),
    ("CUDA error: device-side assert triggered", "Crash"),
    ("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling cublasGemmEx", "Crash"),
    (f"{NCCL}invalid usage\nncclInvalidUsage\nLast error:\nDuplicate GPU detected", "Crash"),
    (f"{NCCL}unhandled system error\nncclSystemError\nError while creating shared memory segment", "Crash"),
    (f"{NCCL}unhandled cuda error\nLast error:\nCuda failure 2 'out of memory'", "OutOfMemory"),
    (f"{NCCL}remote process exited or there was a network error\nncclRemoteError", "Network"),
    (f"{NCCL}unhandled system error\nncclSystemError\nLast error:\nsocketStartConnect: failed", "Network"),
    ("[gloo/transport/tcp/pair.cc:1] Connection closed by peer [10.0.0.1]:1", "Network"),
]


@pytest.mark.parametrize(("text", "kind"), ERRORS)
def test_an_error_has_one_kind_whether_it_is_raised_or_ends_the_watchdog(text, kind):
    type_ = dist.DistBackendError if "NCCL" in text else RuntimeError
    raised = classify(type_(text), 0, Heartbeat())
    output = (
        "terminate called after throwing an instance of 'c10::DistBackendError'\n"
        f"  what():  [Rank 0] Process group watchdog thread terminated with exception: {text}\n"
        "Exception raised from run at ProcessGroupNCCL.cpp:1\nframe #0: here\n"
    )
    aborted, message = explain_death(-signal.SIGABRT, False, output)

    assert (raised.kind, aborted) == (kind, kind)
    assert raised.repeatable == (kind == "OutOfMemory"), "any other may be the node's, and counts against it"
    assert message.endswith(f"NCCL's watchdog ended the worker: {' '.join(text.split())}")


@pytest.mark.parametrize(
    ("error", "kind", "repeatable"),
    [
        (dist.DistNetworkError("failed to recv, got 0 bytes"), "Network", False),
        (dist.DistStoreError("wait timeout"), "Network", False),
        (Unavailable("The hub answers 503."), "Hub", False),
        (torch.OutOfMemoryError("CUDA out of memory."), "OutOfMemory", True),
        (ValueError("a row says: uncorrectable ECC error"), "Crash", True),
    ],
)
def test_an_errors_type_comes_before_its_words(error, kind, repeatable):
    failure = classify(error, 0, Heartbeat())

    assert (failure.kind, failure.repeatable) == (kind, repeatable)


def trace(**groups):
    """For each NCCL group, the state of each collective that Python has called."""
    entries = [
        {
            "process_group": [name, ""],
            "collective_seq_id": number,
            "profiling_name": "nccl:_reduce_scatter_base",
            "is_p2p": False,
            "state": state,
            "retired": state == "completed",
            "time_discovered_started_ns": int(state != "scheduled"),
        }
        for name, states in groups.items()
        for number, state in enumerate(states, 1)
    ]
    return json.dumps({"entries": entries, "groups": [f"nccl:{name}" for name in groups]})


DONE, INSIDE, QUEUED = ["completed"], ["completed", "started"], ["completed", "scheduled", "scheduled"]


@pytest.mark.parametrize(
    ("traces", "rank", "group"),
    [
        pytest.param([trace(a=INSIDE), trace(a=DONE), trace(a=INSIDE)], 1, "a", id="never called"),
        pytest.param([trace(a=INSIDE), trace(a=INSIDE), trace(a=QUEUED)], 2, "a", id="behind a stuck kernel"),
        pytest.param([trace(a=["started"]), trace(a=[])], 1, "a", id="the very first"),
        pytest.param(
            [trace(a=INSIDE), trace(a=DONE, b=INSIDE), trace(b=DONE)], 2, "b", id="one that waits elsewhere"
        ),
    ],
)
def test_a_hang_names_the_rank_that_did_not_enter_the_collective(traces, rank, group):
    world = World(nodes=len(traces))
    world.run_to_step(4)
    for index, text in enumerate(traces):
        # By their stacks, steps and ticks, the guilty rank looks as if it were ahead and waiting.
        looks = {"waiting": index == rank, "step": 4 + (index == rank), "ticks": index == rank}
        report = world.member(index).report
        report.workers = [WorkerReport(rank=index, pid=1, collectives=last_entered(text), **looks)]
        report.stalled = True
    cause = world.decide().status.attempt.cause

    assert (cause.kind, cause.rank) == ("Hang", rank)
    assert "It did not enter the reduce_scatter that others wait in" in cause.message
    assert f"of group nccl:{group})" in cause.message


@pytest.mark.parametrize(
    ("routes", "rdma", "said", "warned"),
    [
        (["P2P/CUMEM/read", "NET/IB/0/GDRDMA"], True, "NCCL over IB and P2P", False),
        (["SHM/direct/direct", "NET/Socket/0"], True, "NCCL over SHM and Socket", True),
        (["NET/Socket/0"], False, "NCCL over Socket", False),
        (["NET/AWS Libfabric/3"], True, "NCCL over AWS Libfabric", False),
    ],
)
def test_the_transport_is_read_from_nccls_log(routes, rdma, said, warned, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(nccl_log, "RDMA_DEVICES", tmp_path)
    (tmp_path / ("uverbs0" if rdma else "other")).touch()
    log = nccl_log.NcclLog()
    with open(os.environ["NCCL_DEBUG_FILE"], "w") as file:  # noqa: PTH123
        file.writelines(f"host:1:2 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[0] via {each}\n" for each in routes)
        file.write("host:1:2 [0] NCCL WARN Trouble\n")

    assert nccl_log.describe(log.transports()) == said
    assert bool(nccl_log.unused_rdma(log.transports())) == warned
    assert wait_for(lambda: capsys.readouterr().err, "the warning") == "host:1:2 [0] NCCL WARN Trouble\n"


def test_a_user_who_asks_for_nccls_log_keeps_it(monkeypatch):
    monkeypatch.setattr(os, "environ", {"NCCL_DEBUG": "INFO"})

    assert nccl_log.describe(nccl_log.NcclLog().transports()) == "NCCL"
    assert os.environ == {"NCCL_DEBUG": "INFO"}
