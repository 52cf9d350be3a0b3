"""A PyTorch run that ends the same, however often it is killed: python train_pytorch.py FOLDER"""

import sys

import torch

import tsckpt
from tsckpt.data import TensorSliceDataset

STEPS = 1000

folder = sys.argv[1] if len(sys.argv) == 2 else sys.exit(__doc__)
torch.manual_seed(0)
x = torch.randn(1000, 16)
batches = iter(TensorSliceDataset((x, x.sin().sum(1))).shuffle(seed=1).batch(32).repeat())
model = torch.nn.Sequential(
    torch.nn.Linear(16, 64), torch.nn.GELU(), torch.nn.Dropout(0.1), torch.nn.Linear(64, 1)
)
optimizer = torch.optim.AdamW(model.parameters())
schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, STEPS)

state = {"model": model, "optimizer": optimizer, "schedule": schedule, "batches": batches}
with tsckpt.CheckpointManager(folder, max_to_keep=2) as manager:
    if manager.steps():
        torch.set_rng_state(manager.restore(into=state | {"rng": None})["rng"])
    print("starting at step", schedule.last_epoch, flush=True)

    for step in range(schedule.last_epoch + 1, STEPS + 1):
        features, targets = map(torch.from_numpy, next(batches))
        optimizer.zero_grad()
        (model(features)[:, 0] - targets).square().mean().backward()
        optimizer.step()
        schedule.step()
        if step % 10 == 0:
            manager.save(step, state | {"rng": torch.get_rng_state()}, background=True)

print("final loss", (model.eval()(x)[:, 0] - x.sin().sum(1)).square().mean().item())
