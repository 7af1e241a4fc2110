"""Scripts that know nothing of steadytune, and have no Trainer."""

import json
import signal

import psutil
import pytest

from tests.runs import is_alive, wait_for
from tests.trainer.scripts.driving import ScriptRun

pytestmark = pytest.mark.long

START = """
import json, os, signal, subprocess, sys, time
from pathlib import Path
import torch, torch.distributed as dist
rank, restarts = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
dist.init_process_group("gloo")
"""


def test_it_gets_torchruns_variables_and_succeeds_when_the_last_rank_does(tmp_path):
    (tmp_path / "package").mkdir()
    (tmp_path / "package/__main__.py").write_text(f"""{START}
dist.barrier()
dist.destroy_process_group()
sys.stdout.write(f"Hello from {{rank}}\\n")
if rank == 0:
    Path("leader").write_text(str(os.getpid()))
    sys.exit(0)
while not Path("leader").exists() or Path("/proc", Path("leader").read_text()).exists():
    time.sleep(0.05)
dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])).set("outlives", "the leader")
unclosed = open(f"{{rank}}.json", "w")
json.dump(dict(os.environ, argv=sys.argv[1:], name=__name__), unclosed)
""")
    arguments = ["--text", "a b; $(c) 'd'", ""]
    run = ScriptRun(tmp_path, {"module": "package", "args": arguments}, processesPerNode=2).start().finish()
    seen = json.loads((tmp_path / "2.json").read_text())
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE")
    assert [seen[name] for name in names] == ["2", "4", "0", "2", "1", "2"]
    assert (seen["argv"], seen["name"]) == (arguments, "__main__")
    assert not [name for name in seen if name in ("STEADYTUNE_AGENT", "CUBLAS_WORKSPACE_CONFIG")]
    assert all(f"Hello from {rank}" in run.stderr for rank in range(4))
    assert (len(run.events("start")), len(run.events("finish")), run.events("failure")) == (1, 1, [])


def test_the_first_cause_of_a_crash_or_a_hang_is_named_and_a_quiet_preparation_is_neither(tmp_path):
    text = f"""{START}
Path(f"child-{{restarts}}-{{rank}}").write_text(str(subprocess.Popen(["sleep", "600"]).pid))
dist.barrier()
if (rank, restarts) == (1, 0):
    raise KeyError("the cause")
if (rank, restarts) == (1, 1):
    time.sleep(600)
if restarts == 2:
    time.sleep(6)
    for _ in range(50):  # One rank always waits for the other.
        time.sleep(0.1 * rank)
        dist.barrier()
dist.barrier()
"""
    run = ScriptRun.of_text(tmp_path, text, recovery={"hangTimeout": "3s"}).start().finish()
    crash, hang = run.details("failure", "kind", "rank", "message")
    assert crash == ("Crash", 1, "KeyError: 'the cause' (train.py:11)")
    assert hang[:2] == ("Hang", 1)
    assert "train.py:13" in hang[2]
    assert "did not enter the barrier" in hang[2]
    trace = (run.path / "attempts/0001/rank-1.traceback.txt").read_text()
    assert trace.splitlines()[1].endswith('train.py", line 11, in <module>')
    children = [int(path.read_text()) for path in tmp_path.glob("child-*")]
    assert len(children) == 6
    wait_for(
        lambda: not any(psutil.pid_exists(pid) and is_alive(psutil.Process(pid)) for pid in children), "ends"
    )


def test_a_stop_is_a_sigterm_after_which_every_rank_may_take_its_time(tmp_path):
    text = f"""{START}
def save(*_):
    time.sleep(4 * rank)
    Path(f"saved-{{rank}}").touch()
    sys.exit(0)
if not Path("saved-1").exists():
    signal.signal(signal.SIGTERM, save)
    dist.barrier()
    Path("ready").touch()
    time.sleep(600)
"""
    run = ScriptRun.of_text(tmp_path, text).start()
    run.until((tmp_path / "ready").exists, "the script ran")
    run.agent(0).send_signal(signal.SIGTERM)
    run.finish()
    assert sorted(path.name for path in tmp_path.glob("saved-*")) == ["saved-0", "saved-1"]
    assert (len(run.events("start")), run.events("failure")) == (2, [])


def test_wrong_arguments_end_the_job_at_the_second_try(tmp_path):
    text = "import argparse\ncli = argparse.ArgumentParser()\ncli.add_argument('data')\ncli.parse_args()"
    run = ScriptRun.of_text(tmp_path, text, nodes=1).start().finish(1)
    assert "the following arguments are required: data" in run.stderr
    assert "The script exited with status 2" in run.stderr
    assert len(run.events("start")) == 2
