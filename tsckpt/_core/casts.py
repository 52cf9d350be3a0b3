"""Dtype conversions that the user asked for. Only a cast to a float type may change a value."""

import sys

import numpy as np

from tsckpt._core.dtypes import DType
from tsckpt._core.errors import InvalidArgumentError
from tsckpt._core.types import Array


def cast(array: Array, source: DType, target: DType) -> Array:
    """Convert an array to `target`, and raise `InvalidArgumentError` if a value does not fit."""
    if source == target:
        return array
    if not array.size:
        return np.empty(array.shape, target.numpy)
    if "O" in (source.kind, target.kind) or (source.kind == "c" and target.kind != "c"):
        raise InvalidArgumentError(f"{source.name} cannot become {target.name}")
    array = computable(array, source)
    with np.errstate(all="ignore"):
        plain = target.numpy[0] if target.numpy.names else target.numpy
        result = array.astype(plain)
        after = computable(result, target)
        if target.is_inexact:
            lost = _out_of_range(array.real, after.real) | _out_of_range(array.imag, after.imag)
            if target.name == "float4_e2m1fn":  # has no infinity or NaN, so it saturates at 6
                lost |= np.abs(array) >= 7
        else:
            lost = (after != array) | (after.astype(array.dtype) != array)
    if lost.any():
        raise InvalidArgumentError(f"{target.name} cannot hold the value {array[lost][0]}")
    return result.view(target.numpy)


def computable(array: Array, dtype: DType) -> Array:
    """Return the values in one of NumPy's built-in dtypes, on which all arithmetic works."""
    if array.dtype.names:
        return array.view(array.dtype[0])
    if dtype.is_from_ml_dtypes:
        return array.astype(np.float32 if dtype.is_inexact else np.int8)
    return array


def checked_unicode(array: Array) -> Array:
    """Return the array, but raise `ValueError` if it has code points beyond Unicode's range.

    NumPy accepts those from a buffer, and fails only when the strings are used.
    """
    if array.dtype.kind == "U":
        code_points = np.frombuffer(array.tobytes(), f"{array.dtype.byteorder}u4")
        if code_points.max(initial=0) > sys.maxunicode:
            raise ValueError("it has letters that are not Unicode")
    return array


def _out_of_range(before: Array, after: Array) -> Array:
    """Return a mask of the values that a cast moved between finite, infinite and NaN."""
    changed: Array = np.isfinite(before) != np.isfinite(after)
    changed |= np.isnan(before) != np.isnan(after)
    return changed
