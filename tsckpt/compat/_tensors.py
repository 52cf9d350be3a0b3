"""Minimal versions of TensorFlow's dtypes and tensors, enough to pass values in and out."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from tsckpt._core import casts, dtypes
from tsckpt._core.errors import CheckpointError, UnimplementedError
from tsckpt._core.types import Array
from tsckpt._values.arrays import to_array


class DType:
    """An element type, such as `tf.float32`. It compares equal to its name and its NumPy type.

    Args:
        type_enum: The type's value in TensorFlow's DataType enum.

    Attributes:
        name: TensorFlow's name for the type, such as "float32".
        as_datatype_enum: The same as `type_enum`.
        base_dtype: The type itself.
        is_bool, is_complex, is_floating, is_integer, is_quantized, is_unsigned: Its category.

    Example:
        >>> from tsckpt import compat as tf
        >>> tf.DType(1), tf.float32 == "float32", tf.float32.size
        (tf.float32, True, 4)
    """

    name: str
    as_datatype_enum: int
    base_dtype: "DType"
    is_bool: bool
    is_complex: bool
    is_floating: bool
    is_integer: bool
    is_quantized: bool
    is_unsigned: bool

    def __init__(self, type_enum: int) -> None:
        self.as_datatype_enum, self.name = type_enum, dtypes.name_of(type_enum)
        self.is_floating, self.is_complex = "float" in self.name, "complex" in self.name
        self.is_integer = self.name.startswith(("int", "uint"))
        self.is_unsigned = self.name.startswith("uint")
        self.is_quantized, self.is_bool = self.name.startswith("q"), self.name == "bool"
        self.base_dtype = self

    @property
    def as_numpy_dtype(self) -> Any:
        """The matching NumPy type: `object` for strings and variants."""
        dtype = dtypes.resolve(self).numpy
        if dtype.hasobject:
            return object
        return dtype if dtype.names else dtype.type

    @property
    def size(self) -> int:
        """The number of bytes in one element, or 0 for strings and variants."""
        dtype = dtypes.resolve(self)
        return 0 if dtype.kind == "O" else dtype.itemsize

    def __eq__(self, other: object) -> bool:
        try:
            return as_dtype(other).as_datatype_enum == self.as_datatype_enum
        except TypeError:
            return False

    def __hash__(self) -> int:
        return self.as_datatype_enum

    def __repr__(self) -> str:
        return f"tf.{self.name}"

    def __str__(self) -> str:
        return f"<dtype: {self.name!r}>"


def as_dtype(type_value: Any) -> DType:
    """Return the `DType` that a value stands for.

    Args:
        type_value: A `DType`, a name, a DataType enum value or a NumPy type.

    Raises:
        TypeError: It is not a dtype that a checkpoint can hold.

    Example:
        >>> from tsckpt import compat as tf
        >>> tf.as_dtype("int32")
        tf.int32
    """
    if isinstance(type_value, DType):
        return type_value
    try:
        return DType(dtypes.resolve(np.float32 if type_value is float else type_value).code)
    except (CheckpointError, ValueError):
        raise TypeError(f"{type_value!r} is not a dtype that a checkpoint can hold") from None


class _Shape(tuple[int, ...]):
    """The parts of `tf.TensorShape` that scripts which read checkpoints use."""

    rank = ndims = property(len)

    def as_list(self) -> list[int]:
        return list(self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | tuple) and list(self) == list(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = tuple.__hash__


class Tensor:
    """A tensor, as `constant`, `cast` and the restore ops return it.

    It can be indexed and compared, but has no arithmetic: call `numpy()` for that.

    Attributes:
        dtype: Its `DType`.
        shape: Its shape, as a tuple that also has `rank`, `ndims` and `as_list()`.
    """

    dtype: DType
    shape: _Shape

    def __init__(self, array: Array, dtype: DType) -> None:
        self._array, self.dtype, self.shape = array, dtype, _Shape(array.shape)

    def numpy(self) -> Any:
        """Return a copy of the values: an array, or for a scalar, a NumPy scalar or bytes."""
        return to_tensorflow_value(self._array.copy())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(
            to_tensorflow_value(self._array),
            dtype or (object if self._array.dtype.hasobject else None),
            copy=copy,
        )

    def __getitem__(self, index: Any) -> "Tensor":
        return Tensor(np.asarray(self._array[index], self._array.dtype), self.dtype)

    def __len__(self) -> int:
        return len(self._array)

    def __eq__(self, other: object) -> Any:
        return constant(self._array == constant(other, self.dtype)._array)

    def __ne__(self, other: object) -> Any:
        return constant(~(self == other)._array)

    def __bool__(self) -> bool:
        return bool(self.numpy())

    def __int__(self) -> int:
        return int(self.numpy())

    def __float__(self) -> float:
        return float(self.numpy())

    def __repr__(self) -> str:
        return f"<tf.Tensor: shape={self.shape}, dtype={self.dtype.name}, numpy={self.numpy()!r}>"


def to_tensorflow_value(array: Array) -> Any:
    """Convert an array as TensorFlow does: quantized types to plain integers, 0-d to a scalar."""
    return (array.view(array.dtype[0]) if array.dtype.names else array)[()]


def constant(value: Any, dtype: Any = None, shape: Any = None, name: str = "Const") -> Tensor:
    """Return a `Tensor` with a copy of a value.

    Args:
        value: An array, a scalar, or nested lists.
        dtype: The dtype to convert to. As in TensorFlow, Python's floats default to float32, and
            its integers to int32 if they fit.
        shape: A shape to reshape to, or to fill with a single value.
        name: Ignored. TensorFlow's ops take it.

    Raises:
        InvalidArgumentError: `value` is not a tensor, or `dtype` cannot hold it.

    Example:
        >>> from tsckpt import compat as tf
        >>> tf.constant(7, shape=[2]).numpy()
        array([7, 7], dtype=int32)
    """
    array, found = to_array(_unwrap(value))
    wanted = found if dtype is None else dtypes.resolve(as_dtype(dtype))
    if dtype is None and not _has_own_dtype(value):
        if found.name == "int64" and (array == array.astype(np.int32)).all():
            wanted = dtypes.BY_NAME["int32"]
        elif found.name == "float64":
            wanted = dtypes.BY_NAME["float32"]
    array = casts.cast(array, found, wanted)
    if shape is not None:
        array = (
            np.broadcast_to(array.reshape(()), shape) if array.size == 1 else array.reshape(shape)
        )
    return Tensor(array.copy(), DType(wanted.code))


def cast(x: Any, dtype: Any, name: str | None = None) -> Tensor:
    """Return a `Tensor` in another dtype. As in TensorFlow, values are rounded or truncated.

    Args:
        x: A tensor, or anything that `constant` accepts.
        dtype: The dtype to convert to.
        name: Ignored. TensorFlow's ops take it.

    Raises:
        UnimplementedError: The cast is to or from strings or variants.

    Example:
        >>> from tsckpt import compat as tf
        >>> tf.cast([1.7, -1.7], tf.int8).numpy()
        array([ 1, -1], dtype=int8)
    """
    array, source = to_array(to_op_input(x))
    target = dtypes.resolve(as_dtype(dtype))
    if source is not target and "O" in (source.kind, target.kind):
        raise UnimplementedError(f"{source.name} cannot be cast to {target.name}")
    numbers = casts.computable(array, source)
    if source.kind == "c" and target.kind not in "cb":
        numbers = numbers.real
    with np.errstate(all="ignore"):
        result = numbers.astype(target.numpy[0] if target.numpy.names else target.numpy)
    return Tensor(result.view(target.numpy), DType(target.code))


def device(device_name: str | None) -> AbstractContextManager[None]:
    """Return a context manager that does nothing, since all tensors here are in host memory.

    Args:
        device_name: Ignored.

    Example:
        >>> from tsckpt import compat as tf
        >>> with tf.device("/cpu:0"):
        ...     x = tf.constant(1)
    """
    return nullcontext()


def _has_own_dtype(value: Any) -> bool:
    """Return whether a value, or the first item of nested lists, has a `dtype` attribute."""
    if isinstance(value, list | tuple):
        return bool(value) and _has_own_dtype(value[0])
    return hasattr(value, "dtype")


def _unwrap(value: Any) -> Any:
    """Return the array of a `Tensor`, or any other value as it is."""
    return value._array if isinstance(value, Tensor) else value


def to_op_input(value: Any) -> Any:
    """Convert an op's input as TensorFlow would, without copying what is already an array."""
    return _unwrap(value if hasattr(value, "dtype") else constant(value))
