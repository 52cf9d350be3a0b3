"""Dtype conversions that the user asked for. Only a cast to a float type may change a value."""

import sys

import numpy as np

from tsckpt._core.dtypes import DType
from tsckpt._core.errors import InvalidArgumentError
from tsckpt._core.types import Array
from tsckpt._kernels.arrays import _floats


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


@np.errstate(all="ignore")
def cast_floats(array: Array, source: DType, out: Array, target: DType) -> None:
    """Convert floats into `out`, and raise `InvalidArgumentError` if one overflows.

    This is `cast` without its temporary arrays.
    """
    has_kernel = (source.name, target.name) == ("float32", "bfloat16")
    is_contiguous = array.flags.c_contiguous and out.flags.c_contiguous
    if not (has_kernel and is_contiguous and _floats.round_to_bfloat16(array, out)):
        require_in_range(array, source, target)
        np.copyto(out, computable(array, source), "unsafe")


@np.errstate(all="ignore")
def require_in_range(array: Array, source: DType, target: DType) -> None:
    """Raise `InvalidArgumentError` if a float would overflow in a cast to another float type."""
    if not may_overflow(source, target):
        return
    numbers = computable(array, source)
    extremes = np.array([numbers.min(initial=0), numbers.max(initial=0)])
    # Casting the extremes is enough, unless a NaN or an infinity hides the finite ones.
    cast(extremes.astype(array.dtype) if np.isfinite(extremes).all() else array, source, target)


def may_overflow(source: DType, target: DType) -> bool:
    """Return whether a cast between two float types needs its values checked."""
    return target.itemsize < 4 or target.itemsize < source.itemsize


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
