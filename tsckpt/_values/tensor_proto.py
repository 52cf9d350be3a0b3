"""Converts arrays to and from TensorProto.

A TensorProto has its values either in `tensor_content` or in the repeated field for its dtype.
Numbers are handled as encoded bytes, since going through Python values would be slow and would
change signalling NaNs. Variants are encoded bytes here too; `variant.py` wraps and unwraps them.
"""

import math
from typing import Any

import numpy as np

from tsckpt._core import dtypes
from tsckpt._core.dtypes import STRING, VARIANT, DType
from tsckpt._core.errors import CheckpointError, InvalidArgumentError, UnimplementedError
from tsckpt._core.limits import MAX_ARRAY_RANK, MAX_PROTO_BYTES
from tsckpt._core.slices import Shape, checked_shape
from tsckpt._core.types import Array
from tsckpt._kernels.encoding import _index, _strings, _wire
from tsckpt._kernels.encoding._wire import delimited

_CONTENT_FIELD, _FLOAT8_FIELD = 4, 18
_MAX_VARINT_BYTES = 10
_VARIANT_OBJECT_BYTES = 64
_SUB_BYTE_INTEGERS = ("int4", "uint4", "int2", "uint2")


def encode(array: Array, dtype: DType, as_content: bool) -> bytes:
    """Return a serialised TensorProto, with the values in `tensor_content` if `as_content`."""
    if dtype is dtypes.E8M0:
        raise UnimplementedError(f"a TensorProto cannot hold {dtype.name}")
    if dtype.kind != "O":  # fail before encoding; a varint takes at least a byte
        _check_size(array.nbytes if as_content or dtype.is_raw_in_proto else array.size)
    flat = np.ascontiguousarray(array, dtype.numpy).reshape(-1)
    values = encode_content(flat) if as_content else encode_field(flat, dtype)
    _check_size(len(values))
    return b"\x08" + _wire.encode_varint(dtype.code) + _index.shape_field(2, array.shape) + values


def encode_content(flat: Array) -> bytes:
    """Return a flat array encoded as the `tensor_content` field."""
    if flat.dtype.hasobject:
        _strings.measure(flat, lengths := np.empty(len(flat), np.uint64))
        content = _encode_varints(lengths, "u") + _strings.join(flat)
    elif flat.dtype == bool:
        content = (flat.view(np.uint8) != 0).tobytes()
    else:
        content = flat.tobytes()
    return delimited(_CONTENT_FIELD, content) if content else b""


def encode_field(flat: Array, dtype: DType) -> bytes:
    """Return a flat array encoded as the repeated field for its dtype."""
    if dtype.kind == "O":
        return _strings.join(flat, dtype.field)
    if dtype.is_raw_in_proto or dtype.field == _FLOAT8_FIELD:
        packed = flat.tobytes()
    else:
        widened = flat.astype(np.int8) if dtype.name in _SUB_BYTE_INTEGERS else flat
        packed = _encode_varints(widened, dtype.kind)
    return delimited(dtype.field, packed) if packed else b""


def dtype_of(proto: Any) -> DType:
    if dtypes.BY_CODE.get(proto.dtype) not in dtypes.TENSORFLOW_DTYPES:
        raise UnimplementedError(
            f"NumPy has no dtype for a TensorProto of {dtypes.name_of(proto.dtype)}"
        )
    return dtypes.BY_CODE[proto.dtype]


def shape_of(proto: Any) -> Shape:
    if proto.tensor_shape.unknown_rank:
        raise InvalidArgumentError("the TensorProto has an unknown rank")
    if len(proto.tensor_shape.dim) > MAX_ARRAY_RANK:
        raise UnimplementedError(f"NumPy allows no more than {MAX_ARRAY_RANK} axes")
    return checked_shape(dim.size for dim in proto.tensor_shape.dim)


def field_of(proto: Any, dtype: DType) -> Any:
    """Return the proto's repeated field for a dtype, such as `float_val`."""
    return getattr(proto, proto.DESCRIPTOR.fields_by_number[dtype.field].name)


def decode(proto: Any, max_bytes: int = MAX_PROTO_BYTES) -> Array:
    """Return a TensorProto's values as a new array.

    `max_bytes` limits the size to which a proto that omits trailing values is padded.
    """
    dtype, shape = dtype_of(proto), shape_of(proto)
    count = math.prod(shape)
    try:
        if content := proto.tensor_content:
            flat = _decode_content(content, dtype, count)
        else:
            flat = _padded(decode_field(proto, dtype)[:count], dtype, count, max_bytes)
        return flat.reshape(shape)
    except ValueError as error:
        kind = type(error) if isinstance(error, CheckpointError) else InvalidArgumentError
        raise kind(f"this TensorProto of {dtype.name} {shape} cannot be decoded: {error}") from None


def decode_field(proto: Any, dtype: DType) -> Array:
    """Return the values in the repeated field, unpadded, as a flat array that may be read-only.

    Variants stay encoded.
    """
    if dtype is STRING:
        return np.array(list(proto.string_val), object)
    if dtype is VARIANT:
        return np.array([variant.SerializeToString() for variant in proto.variant_val], object)
    if not len(field_of(proto, dtype)):
        return np.empty(0, dtype.numpy)
    plain = type(proto)()
    plain.CopyFrom(proto)
    plain.DiscardUnknownFields()
    packed = _wire.decode_fields(plain.SerializeToString())[dtype.field]
    assert isinstance(packed, bytes)
    if dtype.is_raw_in_proto or dtype.field == _FLOAT8_FIELD:
        return np.frombuffer(packed, dtype.numpy, len(packed) // dtype.itemsize)
    is_sub_byte = dtype.name in _SUB_BYTE_INTEGERS
    flat = np.empty(_wire.count_complete(packed)[0], np.int8 if is_sub_byte else dtype.numpy)
    _wire.decode(packed, dtype.kind, dtype.itemsize, flat)
    return flat.astype(dtype.numpy, copy=False)


def _decode_content(content: bytes, dtype: DType, count: int) -> Array:
    if dtype.kind != "O":
        if len(content) != count * dtype.itemsize:
            raise ValueError(f"its content has {len(content)} bytes, not {count * dtype.itemsize}")
        if dtype.kind == "b" and np.frombuffer(content, np.uint8).max() > 1:
            raise ValueError("its content has a bool that is neither 0 nor 1")
        return np.frombuffer(content, dtype.numpy).copy()
    if len(content) < count:
        raise ValueError(f"its content has only {len(content)} bytes")
    lengths, strings = np.empty(count, np.uint64), np.empty(count, object)
    used = _wire.decode(content, "u", 8, lengths)
    stops = np.cumsum(lengths)
    if int(stops[-1:].sum()) != len(content) - used:
        raise ValueError("its lengths do not add up to its content")
    _strings.split(memoryview(content)[used:], 0, stops - lengths, stops, strings)
    return strings


def _padded(values: Array, dtype: DType, count: int, max_bytes: int) -> Array:
    """Pad the values to `count` by repeating the last one, or with zeros if there is none."""
    size = count * (_VARIANT_OBJECT_BYTES if dtype is VARIANT else dtype.itemsize)
    if len(values) < count and size > max_bytes:
        raise ValueError(
            f"its {len(values)} values would fill {size} bytes, over the limit of {max_bytes}; "
            "make_ndarray takes a higher max_bytes"
        )
    flat = np.zeros(count, dtype.numpy)
    flat[: len(values)] = values
    if len(values):
        flat[len(values) :] = values[-1:]
    elif dtype.kind == "O":
        flat[:] = b""
    return flat


def _encode_varints(items: Array, kind: str) -> bytes:
    room = np.empty(len(items) * _MAX_VARINT_BYTES, np.uint8)
    return room[: _wire.encode(items, kind, items.itemsize, room)].tobytes()


def _check_size(size: int) -> None:
    if size >= MAX_PROTO_BYTES:
        raise InvalidArgumentError(f"a TensorProto holds under 2 GiB, and this needs {size} bytes")
