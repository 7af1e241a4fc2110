"""The least that resumes under torchrun: FSDP2, AdamW, and DCP. Its settings are JSON.

It saves after each step or, in the background, as soon as the last save is over.
"""

import json
import os
import shutil
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import AutoModelForCausalLM

from benchmarks.turns import Turns, await_json


def main(model, examples, batch=1, volume=None, in_background=False):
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

    def committed(step):
        if dist.get_rank() == 0:
            turns.say("saved", step=step)
            for older in [path for path in saved.iterdir() if int(path.name) < step]:
                shutil.rmtree(older, ignore_errors=True)

    def is_saving():
        dist.all_reduce(busy := torch.tensor(float(not pending.done())))
        return busy.item() > 0

    saved, pending = Path(volume or turns.folder) / "saved", None
    background = dist.new_group(backend="gloo") if in_background else None
    step = max((int(path.parent.name) for path in saved.glob("*/.metadata")), default=0)
    if step:
        dcp.load(loaded := state(), checkpoint_id=saved / str(step))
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
        if not in_background:
            dcp.save(state(), checkpoint_id=saved / str(step))
            committed(step)
        elif not (pending and is_saving()):
            if pending:
                pending.result()
            pending = dcp.async_save(state(), checkpoint_id=saved / str(step), process_group=background)
            pending.add_done_callback(lambda done, step=step: done.exception() or committed(step))


main(**json.loads(sys.argv[1]))
