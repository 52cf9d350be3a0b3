import ml_dtypes
import numpy as np
import pytest

import tsckpt
from tests.support import assert_same
from tsckpt import errors, tools


def saved(path, *checkpoints):
    for i, tensors in enumerate(checkpoints):
        tsckpt.save(f"{path}{i}", tensors, durable=False)
    return [f"{path}{i}" for i in range(len(checkpoints))]


def test_floats_are_averaged_and_the_rest_is_the_last_ones(path):
    w = np.random.default_rng(0).random((3, 700, 500), np.float32)
    sources = saved(
        path, *({"w": w[i], "z": np.array(i * 1j), "step": i, "s": str(i)} for i in range(3))
    )
    tools.average(sources, path)
    mean = w.mean(0, np.float64).astype(np.float32)
    assert_same(tsckpt.load(path), {"w": mean, "z": 1j, "step": 2, "s": np.array(b"2", object)})


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_sums_neither_overflow_nor_round(path, dtype):
    if np.dtype(dtype).itemsize == np.dtype(np.longdouble).itemsize:
        pytest.skip("this platform has no wider float")
    limits = ml_dtypes.finfo(dtype)
    w = np.array([limits.max, limits.smallest_subnormal, 0.1, -np.inf], dtype)
    tools.average(saved(path, *[{"w": w}] * 7), path)
    assert_same(tsckpt.load(path), {"w": w})


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"w": np.ones(2), "extra": 1}, "no tensor 'extra'"),
        ({"w": np.ones(1)}, r"'w' is float64 \(2,\), but float64 \(1,\)"),
        ({"w": np.ones(2, int)}, "'w' is float64 .* but int64"),
    ],
)
def test_unlike_checkpoints_are_refused(path, other, message):
    with pytest.raises(errors.InvalidArgumentError, match=message):
        tools.average(saved(path, {"w": np.ones(2)}, other), path)


def test_one_path_is_not_taken_for_a_list(path):
    with pytest.raises(errors.InvalidArgumentError, match="a list"):
        tools.average(path, path)
