"""Converts any tensor-like value to a NumPy array, without a copy where possible."""

from typing import Any

import numpy as np

from tsckpt._core.dtypes import STRING, VARIANT, DType, from_numpy
from tsckpt._core.errors import CheckpointError, InvalidArgumentError
from tsckpt._core.limits import MAX_ARRAY_RANK
from tsckpt._core.slices import Shape
from tsckpt._core.types import Array
from tsckpt._kernels.encoding import _strings
from tsckpt._values.handlers import HANDLERS
from tsckpt._values.handlers.base import TensorHandler, is_tensor
from tsckpt._values.leaf_types import SCALAR_TYPES, has_only_scalars, with_dtype
from tsckpt._values.pieces import Elements, LazyTensor


def to_array(value: Any) -> tuple[Array, DType]:
    """Return a value as an array that stays valid indefinitely, and its stored dtype.

    Strings are returned as an object array of bytes.
    """
    (handler := HANDLERS.for_tensor(value)).freeze_storage(value)
    return _to_array(handler, value)


def to_elements(value: Any) -> tuple[Elements, DType]:
    """Return a value's elements and stored dtype, for use during one save.

    A large tensor on an accelerator is returned as a `LazyTensor`, which downloads it on demand.
    """
    if type(value) is np.ndarray and (dtype := from_numpy(value.dtype)) and dtype is not STRING:
        return value, dtype  # the usual case needs no handler
    if isinstance(value, LazyTensor):
        return value, value.dtype
    handler = HANDLERS.for_tensor(value)
    return (lazy, lazy.dtype) if (lazy := handler.to_lazy(value)) else _to_array(handler, value)


def is_copy(array: Elements, value: Any) -> bool:
    """Return whether `to_elements` allocated `array`, so that keeping it costs extra memory."""
    if isinstance(array, LazyTensor):
        return False
    if isinstance(value, np.ndarray) and value.dtype == array.dtype:
        return False
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array.base is None


def describe(value: Any) -> tuple[Shape, DType]:
    """Return the shape and dtype that `to_array` would produce, if possible without converting."""
    if isinstance(value, LazyTensor):
        return value.shape, value.dtype
    handler = HANDLERS.for_tensor(value)
    if hasattr(value, "dtype") and not isinstance(value, list | tuple):
        return handler.describe(value)
    array, dtype = _to_array(handler, value)
    return array.shape, dtype


def _to_array(handler: TensorHandler, value: Any) -> tuple[Array, DType]:
    array = value if type(value) is np.ndarray else _convert(handler, value)
    if getattr(value, "dtype_name", None) == VARIANT.name:
        return array, VARIANT  # a stored tensor knows its type even if it is empty
    return with_dtype(array)


def _convert(handler: TensorHandler, value: Any) -> Array:
    if isinstance(value, list | tuple) and not has_only_scalars(value):
        value = _with_arrays(value)
    try:
        return handler.to_numpy(value)
    except CheckpointError:
        raise
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
        kind = f"{type(value).__name__} of {getattr(value, 'dtype', 'values')}"
        raise InvalidArgumentError(f"this {kind} cannot become a NumPy array: {error}") from error


def _with_arrays(value: Any, depth: int = 0) -> Any:
    """Convert the tensors in nested lists, which NumPy would read without any check."""
    if is_tensor(value) and not isinstance(value, SCALAR_TYPES):
        return _convert(HANDLERS.for_tensor(value), value)
    if not isinstance(value, list | tuple):
        return value
    if depth == MAX_ARRAY_RANK:
        raise InvalidArgumentError(f"its lists nest more than {MAX_ARRAY_RANK} deep")
    return [_with_arrays(item, depth + 1) for item in value]


def lengths_of(strings: Array) -> Array:
    """Return a flat array with the length of each element of an object array of `bytes`."""
    lengths = np.empty(strings.size, np.uint64)
    _strings.measure(np.ascontiguousarray(strings), lengths)
    return lengths
