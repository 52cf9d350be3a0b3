"""TensorFlow's variant values, and their encoding in a TensorProto."""

from typing import Any

import numpy as np

from tsckpt._core import messages
from tsckpt._core.dtypes import VARIANT, DType
from tsckpt._core.errors import DataLossError, InvalidArgumentError, UnimplementedError
from tsckpt._core.limits import MAX_PROTO_BYTES, MAX_VARIANT_NESTING
from tsckpt._core.types import Array
from tsckpt._kernels.encoding._wire import delimited
from tsckpt._values import tensor_proto
from tsckpt._values.arrays import to_array
from tsckpt._values.leaf_types import VariantBase

TENSOR_TYPE = "tensorflow::Tensor"


class Variant(VariantBase):
    """An element of a TensorFlow variant tensor: a nested tensor, or an opaque value.

    An object array of variants is saved as a variant tensor. An opaque value, such as the state of
    a `tf.data` iterator, comes from a checkpoint or from `from_bytes`, and is saved again
    unchanged.

    Args:
        tensor: The tensor to hold, which is not copied. It may itself hold variants, to a depth
            of 32.

    Raises:
        InvalidArgumentError: `tensor` cannot be converted to an array.

    Example:
        >>> import tsckpt
        >>> tsckpt.save("ragged", {"rows": [tsckpt.Variant([1, 2, 3]), tsckpt.Variant([4])]})
        >>> tsckpt.load("ragged")["rows"][1].tensor.tolist()
        [4]
    """

    __slots__ = ("_content", "_max_bytes")
    _content: tuple[Array, Any] | bytes  # a tensor and its DType, or a serialised message

    def __init__(self, tensor: Any) -> None:
        self._content, self._max_bytes = to_array(tensor), MAX_PROTO_BYTES

    @classmethod
    def from_bytes(cls, encoded: bytes, *, max_bytes: int = MAX_PROTO_BYTES) -> "Variant":
        """Wrap a serialised `VariantTensorDataProto`, which is parsed only when needed.

        Args:
            encoded: The serialised message, as `to_bytes` returns it.
            max_bytes: The largest size to which `tensor` pads a TensorProto that omits repeated
                values, as for `tensor_util.make_ndarray`.

        Returns:
            A variant with a copy of the bytes.
        """
        variant = cls.__new__(cls)
        variant._content, variant._max_bytes = bytes(memoryview(encoded)), max_bytes
        return variant

    def to_bytes(self) -> bytes:
        """Serialise this variant.

        Returns:
            The bytes of a `VariantTensorDataProto`.

        Raises:
            InvalidArgumentError: Variants nest over 32 deep, or the tensor needs 2 GiB or more.
            UnimplementedError: A TensorProto cannot hold the tensor's dtype.
        """
        return _encode_variant(self, depth=0)

    @property
    def type_name(self) -> str:
        """The name of the C++ type that TensorFlow decodes this into.

        Raises:
            DataLossError: The serialised variant is malformed.
        """
        if isinstance(self._content, bytes):
            return str(_parse(self._content).type_name)
        return TENSOR_TYPE

    @property
    def tensor(self) -> Array:
        """The tensor that this variant holds, as a NumPy array.

        Raises:
            UnimplementedError: It holds an opaque value.
            DataLossError: The serialised variant is malformed.
            InvalidArgumentError: The TensorProto in it cannot be decoded, or exceeds `max_bytes`.
        """
        if isinstance(self._content, bytes):
            message = _parse(self._content)
            if message.type_name != TENSOR_TYPE or len(message.tensors) != 1:
                raise UnimplementedError(
                    f"this variant holds a {message.type_name!r}, not a tensor"
                )
            (proto,) = message.tensors
            self._content = decode_tensor(proto, self._max_bytes), tensor_proto.dtype_of(proto)
        return self._content[0]

    def __eq__(self, other: object) -> bool:
        """Return whether two variants hold the same value. Tensors are compared bit for bit."""
        if not isinstance(other, Variant):
            return NotImplemented
        if self.to_bytes() == other.to_bytes():
            return True
        if not self.type_name == other.type_name == TENSOR_TYPE:
            return False
        # The same tensor has several encodings, so both are decoded and encoded our way.
        mine, theirs = self.tensor, other.tensor
        if mine.dtype.hasobject and theirs.dtype.hasobject:
            return mine.shape == theirs.shape and mine.tolist() == theirs.tolist()
        return self.to_bytes() == other.to_bytes()

    def __repr__(self) -> str:
        if isinstance(self._content, bytes):
            return f"<Variant of {len(self._content)} bytes>"
        return f"<Variant of {self._content[1].name} {self._content[0].shape}>"


def encode_tensor(array: Array, dtype: DType, as_content: bool, depth: int = 0) -> bytes:
    """Return a serialised TensorProto for an array of any dtype, including variants."""
    if dtype is VARIANT:
        encoded = [_encode_variant(variant, depth) for variant in array.reshape(-1)]
        array = np.array(encoded, object).reshape(array.shape)
    return tensor_proto.encode(array, dtype, as_content)


def decode_tensor(proto: Any, max_bytes: int) -> Array:
    """Return a TensorProto's values as an array, with variants wrapped in `Variant`."""
    array = tensor_proto.decode(proto, max_bytes)
    if tensor_proto.dtype_of(proto) is VARIANT:
        wrap = np.frompyfunc(lambda item: Variant.from_bytes(item, max_bytes=max_bytes), 1, 1)
        wrap(array.reshape(-1), out=array.reshape(-1))
    return array


def _encode_variant(variant: Variant, depth: int) -> bytes:
    if isinstance(variant._content, bytes):
        return variant._content
    _check_depth(depth)
    array, dtype = variant._content
    tensor = encode_tensor(array, dtype, as_content=dtype.kind != "O", depth=depth + 1)
    return delimited(1, TENSOR_TYPE.encode()) + delimited(3, tensor)


def copy_objects(array: Array, depth: int = 0) -> Array:
    """Replace the mutable objects in a freshly copied array with deep copies, and return it."""

    def copy(item: Any) -> Any:
        if not isinstance(item, Variant):
            return item.copy() if isinstance(item, bytearray) else item
        twin = Variant.from_bytes(b"", max_bytes=item._max_bytes)
        twin._content = content = item._content
        if not isinstance(content, bytes):
            _check_depth(depth)
            twin._content = copy_objects(content[0].copy(), depth + 1), content[1]
        return twin

    if array.dtype == object and not set(map(type, array.reshape(-1))) <= {bytes, str}:
        np.frompyfunc(copy, 1, 1)(array, out=array)
    return array


def _check_depth(depth: int) -> None:
    if depth >= MAX_VARIANT_NESTING:
        raise InvalidArgumentError(
            f"variants nest more than {MAX_VARIANT_NESTING} deep; does one hold itself?"
        )


def _parse(encoded: bytes) -> Any:
    try:
        return messages.parse("VariantTensorDataProto", encoded)
    except ValueError:
        raise DataLossError("this variant is malformed, or nests too deeply") from None
