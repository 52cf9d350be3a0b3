"""A training loop that can be killed at any moment, and ends the same: python train.py FOLDER"""

import hashlib
import sys

import numpy as np

import tsckpt
from tsckpt.data import TensorSliceDataset

STEPS = 600

folder = sys.argv[1] if len(sys.argv) == 2 else sys.exit(__doc__)
rng = np.random.default_rng(0)
x = rng.standard_normal((1000, 16), np.float32)
y = x @ rng.standard_normal(16, np.float32) + rng.standard_normal(1000, np.float32)
batches = iter(TensorSliceDataset((x, y)).shuffle(seed=1).batch(32).repeat())
state = {"step": 0, "w": np.zeros(16, np.float32), "momentum": np.zeros(16, np.float32)}
state["data"] = batches

with tsckpt.CheckpointManager(folder, max_to_keep=2, keep_best="loss") as manager:
    if manager.steps():
        state = manager.restore(into=state)
    print("starting at step", state["step"], flush=True)

    while state["step"] < STEPS:
        features, targets = next(batches)
        error = features @ state["w"] - targets
        state["momentum"] = 0.9 * state["momentum"] + features.T @ error / len(error)
        state["w"] -= 0.01 * state["momentum"]
        state["step"] += 1
        if state["step"] % 10 == 0:
            loss = np.mean(error**2)
            manager.save(state["step"], state, metrics={"loss": loss}, background=True)

print("final weights", hashlib.sha256(state["w"]).hexdigest(), "best step", manager.best_step())
