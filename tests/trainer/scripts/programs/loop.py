"""A loop of one's own, with every kind of state. It writes what each rank ends with into the named folder."""

import json
import os
import random
import sys
from hashlib import sha256
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import steadytune

wrapper, output, steps = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
rank = int(os.environ["RANK"])
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if torch.cuda.is_available() else "cpu"
if torch.cuda.is_available():
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")


class Momentum(torch.optim.Optimizer):
    """Its state has another type than its weights."""

    def __init__(self, weights):
        super().__init__(weights, {"lr": 0.05})

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            state = self.state[weight]
            state["speed"] = 0.9 * state.get("speed", 0) + weight.grad.double()
            weight -= (self.param_groups[0]["lr"] * state["speed"]).to(weight.dtype)


class Loader:
    def __init__(self):
        self.generator, self.left = np.random.default_rng(rank), []

    def state_dict(self):
        return {"generator": self.generator.bit_generator.state, "left": np.array(self.left)}

    def load_state_dict(self, state):
        self.generator.bit_generator.state, self.left = state["generator"], state["left"].tolist()

    def take(self):
        self.left = self.left or self.generator.permutation(40).tolist()
        return [self.left.pop() for _ in range(8)]


torch.manual_seed(0)
rows = torch.randn(40, 33).to(device)
layers = [nn.Linear(33, 33), nn.BatchNorm1d(33), nn.Dropout(0.2), nn.Linear(33, 33), nn.Linear(33, 33)]
model = nn.Sequential(*layers, nn.Linear(33, 1)).to(device)
model[4].weight = model[3].weight
model.register_buffer("mask", torch.full((1 << 20,), -torch.inf, device=device))
model.register_buffer("turn", torch.ones(1 << 19, dtype=torch.complex64, device=device))
plain = model
if wrapper == "fsdp":
    fully_shard(model)
elif wrapper == "ddp":
    model = nn.parallel.DistributedDataParallel(model)
gain = nn.ParameterList([torch.ones(33, dtype=torch.bfloat16, device=device)])  # Each rank has its own.
optimizer, second = torch.optim.AdamW(model.parameters(), 0.01), Momentum(gain.parameters())
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 30)
loader, notes = Loader(), {"losses": []}
torch.manual_seed(rank), random.seed(rank), np.random.seed(rank)

run = steadytune.protect(
    model=model, gain=gain, optimizer=optimizer, second=second, scheduler=scheduler, data=loader, notes=notes
)
for step in run.steps(steps):
    inputs = rows[loader.take()]
    noise = random.random() + np.random.rand() + plain.turn[0].real
    loss = (model(inputs * gain[0]) - inputs[:, :1] - noise / 10).square().mean()
    optimizer.zero_grad(), second.zero_grad()
    loss.backward()
    optimizer.step(), second.step(), scheduler.step()
    plain.turn.mul_(0.9 + 0.1j)
    notes["losses"].append(loss.item())
    if step == 5:  # More than the state had room for.
        notes["large"] = torch.rand(200_000)
    run.log(loss=loss, step_squared=step**2)

tensors = {**plain.state_dict(), **gain.state_dict(), "large": notes["large"], "next": torch.rand(1)}
whole = {name: each.full_tensor() if isinstance(each, DTensor) else each for name, each in tensors.items()}
hashes = {name: sha256(repr(each.flatten()[:9999].tolist()).encode()) for name, each in whole.items()}
output.mkdir(exist_ok=True)
result = {"losses": notes["losses"], **{name: each.hexdigest() for name, each in hashes.items()}}
(output / f"{rank}.json").write_text(json.dumps(result))
if rank == 0:
    torch.save({name: whole[name] for name in plain.state_dict()}, output / "model.pt")
dist.destroy_process_group()
print(f"Rank {rank} is done.")
