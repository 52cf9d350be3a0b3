"""TensorFlow's tensors and variables."""

from typing import Any

import numpy as np

from tsckpt._core import dtypes
from tsckpt._core.types import Array


def owns(value: Any) -> bool:
    return hasattr(value, "numpy") and hasattr(getattr(value, "dtype", None), "as_datatype_enum")


def to_numpy(value: Any) -> Array:
    """TensorFlow's `__array__` drops quantized types, and fails for some scalars."""
    if value.dtype.name in ("variant", "resource"):
        raise ValueError("TensorFlow does not export its values")
    dtype = dtypes.resolve(value.dtype).numpy
    if dtype.hasobject:
        return np.array(value.numpy(), object)
    return np.asarray(value.numpy()).view(dtype)
