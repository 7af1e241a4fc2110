"""A plain DDP loop that fits a sine wave. It also runs under `torchrun`, where `protect` does nothing."""

import torch
import torch.distributed as dist
from torch import nn

import steadytune

dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
layers = nn.Sequential(nn.Linear(1, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 1))
model = nn.parallel.DistributedDataParallel(layers)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 1000)

run = steadytune.protect(model=model, optimizer=optimizer, scheduler=scheduler)
for _ in run.steps(1000):
    inputs = 6 * torch.rand(512, 1) - 3
    loss = (model(inputs) - inputs.sin()).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    scheduler.step()
    run.log(loss=loss)

dist.destroy_process_group()
