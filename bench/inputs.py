"""The shapes of what is saved."""

import numpy as np


def gpt2_shapes(width=768):
    def layer(name, *shape):
        return {f"{name}/w": shape, f"{name}/b": shape[-1:]}

    shapes = {"wte": (50257, width), "wpe": (1024, width), **layer("ln_f", width)}
    for i in range(12):
        shapes |= layer(f"h{i}/ln_1", width) | layer(f"h{i}/ln_2", width)
        shapes |= layer(f"h{i}/qkv", width, 3 * width) | layer(f"h{i}/out", width, width)
        shapes |= layer(f"h{i}/up", width, 4 * width) | layer(f"h{i}/down", 4 * width, width)
    return shapes


GPT2 = gpt2_shapes()
SMALL = {f"layer_{i}/kernel": (16, 16) for i in range(50_000)}


def random_arrays(shapes, seed=0):
    rng = np.random.default_rng(seed)
    return {name: rng.random(shape, np.float32) for name, shape in shapes.items()}
