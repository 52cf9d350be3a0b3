"""Copying, joining and splitting of tensors, and conversion to and from TensorFlow's TensorProto.

A tensor here is an array, or anything that `tsckpt.save` stores as one: numbers, strings or
variants.
"""

import itertools
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from tsckpt._core import dtypes, messages
from tsckpt._core.casts import cast
from tsckpt._core.dtypes import DType
from tsckpt._core.errors import InvalidArgumentError
from tsckpt._core.limits import MAX_PROTO_BYTES
from tsckpt._core.slices import checked_ints, checked_shape
from tsckpt._core.types import Array
from tsckpt._values import tensor_proto
from tsckpt._values.arrays import to_array
from tsckpt._values.variant import copy_objects, decode_tensor, encode_tensor

__all__ = [
    "TensorProto",
    "compress_tensor_proto",
    "concat",
    "create_tensor_proto",
    "deep_copy",
    "make_ndarray",
    "num_values",
    "split",
]

TensorProto: Any = messages.message_class("TensorProto")
TensorProto.__module__ = __name__  # for pickle
TensorProto.__doc__ = """TensorFlow's TensorProto message, with the same wire and text forms.

It has its own descriptor pool, so it can share a process with TensorFlow. Make one with
`create_tensor_proto`, and decode one with `make_ndarray`.
"""

_COMPRESSIBLE = {*range(1, 7), *range(8, 20), 22, 23}  # the dtype codes that TensorFlow compresses
_NUMBER_BYTES_BY_FIELD = {6: 8, 10: 8, 11: 1, 12: 8, 17: 8}  # in memory; 4 in the other fields
_STEP_ELEMENTS = 1 << 16


def deep_copy(t: Any) -> Array:
    """Copy a tensor, including any tensors nested in its variants.

    Args:
        t: The tensor.

    Returns:
        A C-ordered array that shares nothing mutable with `t`.

    Raises:
        InvalidArgumentError: `t` is not a tensor.

    Example:
        >>> from tsckpt import tensor_util
        >>> tensor_util.deep_copy([1, 2])
        array([1, 2])
    """
    return copy_objects(_to_array_keeping_strings(t)[0].copy())


def concat(tensors: Iterable[Any]) -> Array:
    """Join tensors along their first axis.

    Args:
        tensors: One or more tensors with the same dtype, and the same shape after the first axis.

    Returns:
        An array that shares nothing mutable with the inputs.

    Raises:
        InvalidArgumentError: There is no tensor, one is a scalar, or their dtypes or shapes differ.

    Example:
        >>> from tsckpt import tensor_util
        >>> tensor_util.concat([[1, 2], [3]])
        array([1, 2, 3])
    """
    parts = []
    for i, tensor in enumerate(tensors):
        try:
            parts.append(_to_array_keeping_strings(tensor))
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"tensor {i}: {error}") from error.__cause__
    if not parts:
        raise InvalidArgumentError("concat needs at least one tensor")
    # An empty object array is compatible with both strings and variants.
    first, dtype = next((part for part in parts if part[0].size), parts[0])
    for i, (array, other) in enumerate(parts):
        if not array.ndim:
            raise InvalidArgumentError(f"tensor {i} is a scalar, which has no axis to join along")
        fits_dtype = other == dtype or (not array.size and other.kind == dtype.kind == "O")
        if not fits_dtype or array.shape[1:] != first.shape[1:]:
            raise InvalidArgumentError(
                f"tensor {i} is {other.name} {array.shape}, which cannot be joined to "
                f"{dtype.name} {first.shape}; nothing is cast"
            )
    arrays = [array for array, _ in parts]
    if len({array.dtype.kind for array in arrays}) > 1:  # strings in different NumPy dtypes
        arrays = [to_array(array)[0] for array in arrays]
    return copy_objects(np.ascontiguousarray(np.concatenate(arrays)))


def split(t: Any, sizes: Iterable[int]) -> list[Array]:
    """Split a tensor along its first axis.

    Args:
        t: The tensor.
        sizes: The number of rows in each part.

    Returns:
        One array for each size. They share nothing mutable with `t`.

    Raises:
        InvalidArgumentError: `t` is a scalar, or the sizes are negative or do not sum to `len(t)`.

    Example:
        >>> from tsckpt import tensor_util
        >>> tensor_util.split([1, 2, 3], [2, 1])
        [array([1, 2]), array([3])]
    """
    array, _ = _to_array_keeping_strings(t)
    if not array.ndim:
        raise InvalidArgumentError("a scalar has no axis to split along")
    counts = list(checked_ints("sizes", sizes))
    if min(counts, default=0) < 0 or sum(counts) != len(array):
        raise InvalidArgumentError(
            f"the sizes {counts} do not add up to {len(array)} rows, or are negative"
        )
    bounds = itertools.pairwise(itertools.accumulate(counts, initial=0))
    return [copy_objects(array[start:stop].copy()) for start, stop in bounds]


def create_tensor_proto(
    values: Any, shape: Iterable[int] | None = None, *, dtype: Any = None, as_content: bool = False
) -> Any:
    """Encode a tensor as a `TensorProto`.

    Args:
        values: The tensor.
        shape: A shape to record instead of that of `values`, with the same number of elements.
        dtype: A dtype to convert to: a name, or a dtype of NumPy, TensorFlow or PyTorch. A float
            dtype rounds. Any other must hold each value exactly.
        as_content: Whether to store the values as bytes in `tensor_content`, instead of in the
            dtype's own field, such as `float_val`.

    Returns:
        A new `TensorProto`.

    Raises:
        InvalidArgumentError: The values do not fit `shape`, `dtype` or protobuf's limit of 2 GiB.
        UnimplementedError: `dtype` is not one of TensorFlow's.

    Example:
        >>> from tsckpt import tensor_util
        >>> list(tensor_util.create_tensor_proto([1, 2], dtype="float32").float_val)
        [1.0, 2.0]
    """
    array, actual = to_array(values)
    wanted = actual if dtype is None else dtypes.resolve(dtype)
    if shape is not None:
        if math.prod(shape := checked_shape(shape)) != array.size:
            raise InvalidArgumentError(f"{array.size} values do not fit the shape {shape}")
        try:
            array = array.reshape(shape)
        except ValueError as error:
            raise InvalidArgumentError(f"NumPy cannot hold the shape {shape}: {error}") from None
    encoded = encode_tensor(cast(array, actual, wanted), wanted, as_content)
    try:
        return messages.parse("TensorProto", encoded)
    except ValueError:
        raise InvalidArgumentError("a variant in it is malformed, or nests too deeply") from None


def make_ndarray(proto: Any, *, max_bytes: int = MAX_PROTO_BYTES) -> Array:
    """Decode a `TensorProto`. If it has fewer values than its shape, the last one fills the rest.

    Args:
        proto: The message, either tsckpt's or TensorFlow's.
        max_bytes: The largest array that may be made by such filling, by default 2 GiB. This keeps
            a small message from claiming all memory.

    Returns:
        A new array.

    Raises:
        InvalidArgumentError: The message is malformed, or filling would exceed `max_bytes`.
        UnimplementedError: NumPy cannot represent its dtype or rank.

    Example:
        >>> from tsckpt import tensor_util
        >>> tensor_util.make_ndarray(tensor_util.create_tensor_proto([1, 2], [1, 2]))
        array([[1, 2]])
    """
    return decode_tensor(_checked_proto(proto), max_bytes)


def num_values(proto: Any) -> int:
    """Count the values that a `TensorProto` stores in its dtype's field, such as `float_val`.

    Args:
        proto: The message, either tsckpt's or TensorFlow's.

    Returns:
        The count. A complex number counts as one value, and `tensor_content` as none.

    Raises:
        InvalidArgumentError: `proto` is not a `TensorProto`.
        UnimplementedError: NumPy cannot represent its dtype.

    Example:
        >>> from tsckpt import tensor_util
        >>> tensor_util.num_values(tensor_util.create_tensor_proto([1j, 2j]))
        2
    """
    dtype = tensor_proto.dtype_of(_checked_proto(proto))
    return len(tensor_proto.field_of(proto, dtype)) // _numbers_per_value(dtype)


def compress_tensor_proto(
    proto: Any, min_num_elements: int = 64, min_compression_ratio: float = 2.0
) -> bool:
    """Shrink a `TensorProto` in place, without changing the tensor that it decodes to.

    This cuts a trailing run of identical values down to one, or moves narrow values into
    `tensor_content`. It compares bits, so it preserves -0.0 and NaN payloads.

    Args:
        proto: The message, either tsckpt's or TensorFlow's.
        min_num_elements: A tensor with fewer elements is left alone.
        min_compression_ratio: How many times smaller the values must become, in memory.

    Returns:
        Whether the message was compressed.

    Raises:
        InvalidArgumentError: `proto` is not a valid `TensorProto`, or the ratio is not positive.

    Example:
        >>> from tsckpt import tensor_util
        >>> proto = tensor_util.create_tensor_proto([1.5] * 100)
        >>> tensor_util.compress_tensor_proto(proto), tensor_util.num_values(proto)
        (True, 1)
    """
    if not min_compression_ratio > 0:
        raise InvalidArgumentError("min_compression_ratio must be above 0")
    if _checked_proto(proto).dtype not in _COMPRESSIBLE:
        return False
    dtype, count = tensor_proto.dtype_of(proto), math.prod(tensor_proto.shape_of(proto))
    if count < max(min_num_elements, 1):
        return False
    content = proto.tensor_content
    if content and len(content) == count * dtype.itemsize:
        values, size = np.frombuffer(content, dtype.numpy), len(content)
    elif not content and num_values(proto) == count:
        values, size = tensor_proto.decode_field(proto, dtype), count * _field_bytes(dtype)
    else:
        return False
    if dtype.kind == "b" and values.view(np.uint8).max() > 1:
        return False  # malformed, like content of the wrong size

    kept = _length_without_final_run(values)
    as_field = kept * _field_bytes(dtype)
    if (as_field if content else min(as_field, values.nbytes)) > size / min_compression_ratio:
        return False
    proto.ClearField("tensor_content")
    del tensor_proto.field_of(proto, dtype)[:]
    if content or as_field <= values.nbytes:
        for start in range(0, kept, _STEP_ELEMENTS):  # so that the encoded bytes stay in cache
            step = values[start : min(start + _STEP_ELEMENTS, kept)]
            proto.MergeFromString(tensor_proto.encode_field(step, dtype))
    else:
        proto.MergeFromString(tensor_proto.encode_content(values))
    return True


def _to_array_keeping_strings(t: Any) -> tuple[Array, DType]:
    """Convert as `to_array` does, but leave a NumPy array of strings in its own dtype."""
    array, dtype = to_array(t)
    return (np.asarray(t) if isinstance(t, np.ndarray) else array), dtype


def _checked_proto(proto: Any) -> Any:
    if getattr(getattr(proto, "DESCRIPTOR", None), "full_name", "") != "tensorflow.TensorProto":
        raise InvalidArgumentError(f"expected a TensorProto, got {type(proto).__name__}")
    return proto


def _numbers_per_value(dtype: DType) -> int:
    return 2 if dtype.kind == "c" else 1


def _field_bytes(dtype: DType) -> int:
    """Return the bytes of memory that one value takes in the dtype's repeated field."""
    return _NUMBER_BYTES_BY_FIELD.get(dtype.field, 4) * _numbers_per_value(dtype)


def _length_without_final_run(values: Array) -> int:
    """Return how many values remain when a trailing run of equal ones is cut down to one.

    Bits are compared, so -0.0 differs from 0.0, and NaNs with different payloads differ too.
    """
    words = values.view(f"u{min(values.itemsize, 8)}")
    width = len(words) // len(values)
    for stop in range(len(words), width, -_STEP_ELEMENTS):
        start = max(stop - _STEP_ELEMENTS, width)
        changes = words[start:stop] != words[start - width : stop - width]
        if changes.any():
            return (stop - 1 - int(changes[::-1].argmax())) // width + 1
    return 1
