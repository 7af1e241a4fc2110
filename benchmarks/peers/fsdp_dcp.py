"""The least that resumes after a restart: FSDP2, AdamW and a saver. Its settings are JSON."""

import json
import os
import shutil
import sys
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import AutoModelForCausalLM

from benchmarks.harness.turns import Turns, await_json


class Dcp:
    """It saves after each step."""

    def __init__(self, folder, turns):
        self.folder, self.turns = folder, turns

    def newest(self):
        """Its step, and a reader."""
        step = max((int(path.parent.name) for path in self.folder.glob("*/.metadata")), default=0)
        return step, dcp.FileSystemReader(self.folder / str(step))

    def save(self, step, state):
        dcp.save(state(), checkpoint_id=self.folder / str(step))
        self.committed(step)

    def committed(self, step):
        if dist.get_rank() == 0:
            self.turns.say("saved", step=step)
            for older in [path for path in self.folder.iterdir() if int(path.name) < step]:
                shutil.rmtree(older, ignore_errors=True)


class DcpAsync(Dcp):
    """It saves in the background, as soon as the last save is over."""

    def __init__(self, folder, turns):
        super().__init__(folder, turns)
        self.group, self.pending = dist.new_group(backend="gloo"), None

    def save(self, step, state):
        if self.pending:
            dist.all_reduce(busy := torch.tensor(float(not self.pending.done())))
            if busy:
                return
            self.pending.result()
        self.pending = dcp.async_save(
            state(), checkpoint_id=self.folder / str(step), process_group=self.group
        )
        self.pending.add_done_callback(lambda done: done.exception() or self.committed(step))


class DlRover(Dcp):
    """A flash checkpoint after each step. It asks for none on the volume, as a write would hold them up."""

    def __init__(self, folder, turns):
        from dlrover.python.common.storage import PosixDiskStorage
        from dlrover.trainer.torch.flash_checkpoint.fsdp_engine import FsdpCheckpointEngine

        super().__init__(folder, turns)
        # It expects the first rank to save the tensors that are not sharded, as older versions of torch did.
        planner = dcp.DefaultSavePlanner(dedup_save_to_lowest_rank=True)
        dcp.save_state_dict = partial(dcp.save_state_dict, planner=planner)
        self.engine = FsdpCheckpointEngine(str(folder), PosixDiskStorage())

    def newest(self):
        if reader := self.engine.load():
            dcp.load(found := {"step": torch.tensor(0)}, storage_reader=reader)
        return int(found["step"]) if reader else 0, reader

    def save(self, step, state):
        paths = {"model_states": str(self.folder / str(step))}
        if self.engine.save_to_memory(step, state() | {"step": torch.tensor(step)}, paths):
            self.turns.say("saved", step=step)


SAVERS = {each.__name__: each for each in (Dcp, DcpAsync, DlRover)}


def main(model, examples, batch=1, volume=None, saver="Dcp"):
    turns, on_gpu = Turns(), torch.cuda.is_available()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("cpu:gloo,cuda:nccl" if on_gpu else "gloo")
    model = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).train()
    for unit in [*model.model.layers, model]:
        fully_shard(unit, mp_policy=MixedPrecisionPolicy(torch.bfloat16 if on_gpu else None, torch.float32))
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5, fused=True)
    rows = await_json(examples)

    def state():
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    saver = SAVERS[saver](Path(volume or turns.folder) / "saved", turns)
    step, reader = saver.newest()
    if step:
        dcp.load(loaded := state(), storage_reader=reader)
        set_state_dict(
            model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
        )
    while True:
        step += 1
        turns.wait(step)
        first = ((step - 1) * dist.get_world_size() + dist.get_rank()) * batch
        for row in (rows[index % len(rows)] for index in range(first, first + batch)):
            model(**{name: torch.tensor([each], device=device) for name, each in row.items()}).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1).item()
        optimizer.step()
        optimizer.zero_grad()
        turns.done(step)
        saver.save(step, state)


main(**json.loads(sys.argv[1]))
