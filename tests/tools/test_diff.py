import ml_dtypes
import numpy as np
import pytest

import tsckpt
from tests.support import V2_DTYPES, pieces, random_tensor
from tsckpt import errors, tools


def diff(path, a, b, **tolerances):
    tsckpt.save(f"{path}a", a, durable=False)
    tsckpt.save(f"{path}b", b, durable=False)
    return tools.diff(f"{path}a", f"{path}b", **tolerances)


def test_added_removed_and_changed(path):
    found = diff(path, {"gone": 1, "kept": 1, "w": [1.0, 2]}, {"kept": 1, "new": 1, "w": [1.0, 5]})
    change = tools.Change("w", ("float64", "float64"), ((2,), (2,)), 1, 3.0)
    assert found == tools.Difference(["new"], ["gone"], [change], 1)
    assert not found.same


@pytest.mark.parametrize("dtype", V2_DTYPES)
def test_slicing_makes_no_difference_and_values_do(path, dtype):
    w = random_tensor(dtype, (4, 6))
    assert diff(path, {"w": w}, pieces("w", w, [np.s_[0:4, 0:1], np.s_[0:4, 1:6]])).same
    assert diff(path, {"w": w}, {"w": w[::-1]}).changed[0].count > 1


@pytest.mark.parametrize(
    ("a", "b", "tolerances", "expected"),
    [
        ([np.nan, 0.0, np.inf], [-np.nan, -0.0, np.inf], {}, None),
        ([np.nan, 1], [1.0, 1], {"atol": np.inf}, (1, np.inf)),
        ([1.0], [np.inf], {"rtol": 1}, (1, np.inf)),
        ([100.0, 1], [101.0, 2], {"rtol": 0.01}, (1, 1)),
        ([100.0, 1], [101.0, 2], {"atol": 1}, None),
        ([2**62], [2**62 + 1], {}, (1, 1)),
        ([-(2**63)], [2**63 - 1], {}, (1, 2**64 - 1)),
        ([3j], [4 + 0j], {}, (1, 5)),
        (["a", "b"], ["a", "c"], {}, (1, None)),
        (np.ones(2, ml_dtypes.bfloat16), np.ones(2, np.float16), {}, (0, None)),
        ([1], ["1"], {}, (None, None)),
        ([1], [[1]], {}, (None, None)),
    ],
)
def test_what_counts_as_a_change(path, a, b, tolerances, expected):
    changes = diff(path, {"w": a}, {"w": b}, **tolerances).changed
    assert [(c.count, c.max_difference) for c in changes] == ([expected] if expected else [])


def test_all_blocks_of_a_large_tensor_count(path):
    b = np.zeros((3, 1 << 19), np.int8)
    b[:, -1] = 1, 9, 2
    (change,) = diff(path, {"w": np.zeros_like(b)}, {"w": b}).changed
    assert (change.count, change.max_difference) == (3, 9)


def test_negative_tolerance_is_refused(path):
    with pytest.raises(errors.InvalidArgumentError, match="0 or more"):
        tools.diff(path, path, atol=-1)
