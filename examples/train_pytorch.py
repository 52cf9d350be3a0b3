"""A PyTorch run that ends the same, however often it is killed: python train_pytorch.py FOLDER"""

import random
import sys

import numpy as np
import torch

import tsckpt
from tsckpt.data import TensorSliceDataset
from tsckpt.torch import RNG

STEPS = 1000

folder = sys.argv[1] if len(sys.argv) == 2 else sys.exit(__doc__)
for seed in random.seed, np.random.seed, torch.manual_seed:
    seed(0)
x = torch.randn(1000, 16)
batches = iter(TensorSliceDataset((x, x.sin().sum(1))).shuffle(seed=1).batch(32).repeat())
model = torch.nn.Sequential(
    torch.nn.Linear(16, 64), torch.nn.GELU(), torch.nn.Dropout(0.1), torch.nn.Linear(64, 1)
)
optimizer = torch.optim.AdamW(model.parameters())
schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, STEPS)

state = {"model": model, "opt": optimizer, "lr": schedule, "data": batches, "rng": RNG()}
with tsckpt.CheckpointManager(folder, max_to_keep=2, save_every=10) as manager:
    if manager.steps():
        manager.restore(into=state)
    print("starting at step", schedule.last_epoch, flush=True)

    for step in range(schedule.last_epoch + 1, STEPS + 1):
        features, targets = map(torch.from_numpy, next(batches))
        optimizer.zero_grad()
        (model(features)[:, 0] - targets).square().mean().backward()
        optimizer.step()
        schedule.step()
        if manager.should_save(step):
            manager.save(step, state, background=True)

print("final loss", (model.eval()(x)[:, 0] - x.sin().sum(1)).square().mean().item())
