"""A Flax run that ends the same, however often it is killed: python train_flax.py FOLDER"""

import sys

import flax.linen as nn
import jax
import numpy as np
import optax
from flax.training.train_state import TrainState

import tsckpt
from tsckpt.data import TensorSliceDataset

STEPS = 1000


class Model(nn.Module):
    @nn.compact
    def __call__(self, x, is_training=False):
        hidden = nn.Dropout(0.1, deterministic=not is_training)(nn.gelu(nn.Dense(64)(x)))
        return nn.Dense(1)(hidden)[:, 0]


@jax.jit
def advance(train, key, features, targets):
    def loss(params):
        predictions = train.apply_fn(params, features, is_training=True, rngs=dropout_key)
        return ((predictions - targets) ** 2).mean()

    key, dropout_key = jax.random.split(key)
    return train.apply_gradients(grads=jax.grad(loss)(train.params)), key


folder = sys.argv[1] if len(sys.argv) == 2 else sys.exit(__doc__)
x = np.random.default_rng(0).standard_normal((1024, 16), np.float32)
batches = iter(TensorSliceDataset((x, np.sin(x).sum(1))).shuffle(seed=1).batch(32).repeat())
model, key = Model(), jax.random.key(0)
adamw = optax.adamw(optax.cosine_decay_schedule(0.01, STEPS))
train = TrainState.create(apply_fn=model.apply, params=jax.jit(model.init)(key, x), tx=adamw)

with tsckpt.CheckpointManager(folder, max_to_keep=2) as manager:
    if manager.steps():
        train, key, batches = manager.restore(into=(train, key, batches))
    print("starting at step", train.step, flush=True)

    while train.step < STEPS:
        train, key = advance(train, key, *next(batches))
        if train.step % 10 == 0:
            manager.save(train.step, (train, key, batches), background=True)

print("final loss", ((model.apply(train.params, x) - np.sin(x).sum(1)) ** 2).mean())
