"""The least that resumes under torchrun: FSDP2, AdamW, and DCP after each step. Its settings are JSON."""

import json
import os
import shutil
import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import AutoModelForCausalLM

from benchmarks.turns import Turns, await_json


def main(model, examples):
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

    step = max((int(path.parent.name) for path in turns.folder.glob("saved/*/.metadata")), default=0)
    if step:
        dcp.load(loaded := state(), checkpoint_id=turns.folder / f"saved/{step}")
        set_state_dict(
            model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
        )
    while True:
        step += 1
        turns.wait(step)
        row = rows[((step - 1) * dist.get_world_size() + dist.get_rank()) % len(rows)]
        model(**{name: torch.tensor([each], device=device) for name, each in row.items()}).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1).item()
        optimizer.step()
        optimizer.zero_grad()
        turns.done(step)
        dcp.save(state(), checkpoint_id=turns.folder / f"saved/{step}")
        if dist.get_rank() == 0:
            shutil.rmtree(turns.folder / f"saved/{step - 1}", ignore_errors=True)


main(**json.loads(sys.argv[1]))
