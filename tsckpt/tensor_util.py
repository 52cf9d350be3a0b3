"""Copying, joining and splitting tensors, and TensorFlow's TensorProto message."""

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
from tsckpt._core.slices import checked_shape, whole_numbers
from tsckpt._core.types import Array
from tsckpt._values import tensor_proto
from tsckpt._values.arrays import to_array
from tsckpt._values.variant import decode_tensor, encode_tensor, unshare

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
TensorProto.__doc__ = "TensorFlow's TensorProto message, in a descriptor pool of tsckpt's own."

_COMPRESSIBLE = {*range(1, 7), *range(8, 20), 22, 23}  # as in TensorFlow
_NUMBER_BYTES_BY_FIELD = {6: 8, 10: 8, 11: 1, 12: 8, 17: 8}  # in memory; 4 in the other fields
_STEP_ELEMENTS = 1 << 16


def deep_copy(t: Any) -> Array:
    """A C-ordered copy that shares nothing mutable with `t`, not even through nested variants."""
    return unshare(_as_given(t)[0].copy())


def concat(tensors: Iterable[Any]) -> Array:
    """Joins tensors of one dtype along their first axis, into a deep copy."""
    parts = []
    for i, tensor in enumerate(tensors):
        try:
            parts.append(_as_given(tensor))
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"tensor {i}: {error}") from error.__cause__
    if not parts:
        raise InvalidArgumentError("concat needs at least one tensor")
    # An empty array of objects passes for both strings and variants.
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
    if len({array.dtype.kind for array in arrays}) > 1:  # strings, held in different ways
        arrays = [to_array(array)[0] for array in arrays]
    return unshare(np.ascontiguousarray(np.concatenate(arrays)))


def split(t: Any, sizes: Iterable[int]) -> list[Array]:
    """Cuts a tensor along its first axis into deep copies with those numbers of rows."""
    array, _ = _as_given(t)
    if not array.ndim:
        raise InvalidArgumentError("a scalar has no axis to split along")
    counts = list(whole_numbers("sizes", sizes))
    if min(counts, default=0) < 0 or sum(counts) != len(array):
        raise InvalidArgumentError(
            f"the sizes {counts} do not add up to {len(array)} rows, or are negative"
        )
    bounds = itertools.pairwise(itertools.accumulate(counts, initial=0))
    return [unshare(array[start:stop].copy()) for start, stop in bounds]


def create_tensor_proto(
    values: Any, shape: Iterable[int] | None = None, *, dtype: Any = None, as_content: bool = False
) -> Any:
    """A TensorProto with the values in their dtype's field, or else in `tensor_content`.

    `shape` must have just as many elements. A float `dtype` rounds, but otherwise a value that
    it cannot hold is refused.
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
    """A new array from a TensorProto, ours or TensorFlow's.

    If the proto has too few values, its last one fills the rest. A result that is filled so, and
    larger than `max_bytes` (2 GiB), is refused.
    """
    return decode_tensor(_checked(proto), max_bytes)


def num_values(proto: Any) -> int:
    """How many values the dtype's field holds. A complex pair is one; content is none."""
    dtype = tensor_proto.dtype_of(_checked(proto))
    return len(tensor_proto.field_of(proto, dtype)) // _numbers_per_value(dtype)


def compress_tensor_proto(
    proto: Any, min_num_elements: int = 64, min_compression_ratio: float = 2.0
) -> bool:
    """Shrinks a TensorProto in place, losslessly, and says whether it did.

    It cuts a final run of identical values to one, or moves narrow values into `tensor_content`,
    if that makes the values at least `min_compression_ratio` times smaller in memory.
    """
    if not min_compression_ratio > 0:
        raise InvalidArgumentError("min_compression_ratio must be above 0")
    if _checked(proto).dtype not in _COMPRESSIBLE:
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


def _as_given(t: Any) -> tuple[Array, DType]:
    """Like `to_array`, but an array keeps its own way of holding strings."""
    array, dtype = to_array(t)
    return (np.asarray(t) if isinstance(t, np.ndarray) else array), dtype


def _checked(proto: Any) -> Any:
    if getattr(getattr(proto, "DESCRIPTOR", None), "full_name", "") != "tensorflow.TensorProto":
        raise InvalidArgumentError(f"expected a TensorProto, got {type(proto).__name__}")
    return proto


def _numbers_per_value(dtype: DType) -> int:
    return 2 if dtype.kind == "c" else 1


def _field_bytes(dtype: DType) -> int:
    return _NUMBER_BYTES_BY_FIELD.get(dtype.field, 4) * _numbers_per_value(dtype)


def _length_without_final_run(values: Array) -> int:
    """Keeps one value of the run. Compares bits, so -0.0 differs from 0.0, and NaN from NaN."""
    words = values.view(f"u{min(values.itemsize, 8)}")
    width = len(words) // len(values)
    for stop in range(len(words), width, -_STEP_ELEMENTS):
        start = max(stop - _STEP_ELEMENTS, width)
        changes = words[start:stop] != words[start - width : stop - width]
        if changes.any():
            return (stop - 1 - int(changes[::-1].argmax())) // width + 1
    return 1
