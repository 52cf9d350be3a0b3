"""Values from PyTorch and JAX."""

import ml_dtypes
import numpy as np
import pytest

import tsckpt
from tests.support import assert_same


def test_pytorch_parameters_and_bfloat16(path):
    torch = pytest.importorskip("torch")
    values = {"w": torch.nn.Parameter(torch.eye(2, 3).T), "h": torch.tensor([1.5]).bfloat16()}
    tsckpt.save(path, values)
    expected = {"w": np.eye(3, 2, dtype=np.float32), "h": np.array([1.5], ml_dtypes.bfloat16)}
    assert_same(tsckpt.load(path, like=values), expected)


def test_jax_tree_and_bfloat16(path):
    jnp = pytest.importorskip("jax.numpy")
    tsckpt.save(path, {"layers": [jnp.ones(2, jnp.bfloat16)]})
    assert_same(tsckpt.load(path), {"layers/0": np.ones(2, ml_dtypes.bfloat16)})
