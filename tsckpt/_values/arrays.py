"""Turns whatever users save into NumPy arrays, without copying where the memory allows it."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tsckpt._core import dtypes
from tsckpt._core.dtypes import STRING, VARIANT, DType
from tsckpt._core.errors import CheckpointError, InvalidArgumentError
from tsckpt._core.limits import MAX_ARRAY_RANK
from tsckpt._core.slices import Box, Shape, checked_shape, whole_numbers
from tsckpt._core.types import Array
from tsckpt._kernels import _strings
from tsckpt._values import adapters
from tsckpt._values.adapters import jax_arrays, pytorch_devices
from tsckpt._values.lazy import Elements, Lazy

_MIN_STAGED_BYTES = 128 << 10  # of a tensor on an accelerator; a smaller one is simply copied
_WAYS_OUT = {  # for the random generators, by an attribute of theirs
    "bit_generator": "save its bit_generator.state",
    "get_state": "save what its get_state() gives",
    "getstate": "save what its getstate() gives",
}
_USUAL_WAY_OUT = (
    "leave it out, save arrays, numbers or strings in its place, or give its class state_dict() "
    "and load_state_dict()"
)


class VariantBase:
    """Marks `Variant`, which holds a tensor, and so must be defined above this module."""

    __slots__ = ()


TEXT_TYPES = (str, bytes, bytearray)
SCALAR_TYPES = (bool, int, float, complex, np.generic, VariantBase, *TEXT_TYPES)


class Piece:
    """The box of a tensor of shape `shape` that begins at `start` and holds `array`."""

    __slots__ = ("array", "shape", "start")

    def __init__(self, array: Any, *, shape: Iterable[int], start: Iterable[int]) -> None:
        self.array = array
        self.shape = checked_shape(shape)
        self.start = whole_numbers("start", start)

    def __repr__(self) -> str:
        return f"Piece({self.array!r}, shape={self.shape}, start={self.start})"


class Tie(NamedTuple):
    """A tensor or `Piece` that an earlier name has too, so that a format may store it once."""

    first: str
    value: Any


def array_in(value: Any) -> Any:
    """Without any `Tie` or `Piece` around it."""
    value = value.value if isinstance(value, Tie) else value
    return value.array if isinstance(value, Piece) else value


def with_array(value: Any, array: Any) -> Any:
    """That array, in whatever `array_in` takes off the value."""
    if isinstance(value, Tie):
        return Tie(value.first, with_array(value.value, array))
    return Piece(array, shape=value.shape, start=value.start) if isinstance(value, Piece) else array


def is_tensor(value: Any) -> bool:
    return hasattr(value, "__array__") or hasattr(value, "__dlpack__")


def box_of_piece(piece: Piece, size: Shape) -> Box:
    """Where a piece whose array has the shape `size` lies in its tensor."""
    if len(size) == len(piece.start) == len(piece.shape):
        box = tuple(range(at, at + n) for at, n in zip(piece.start, size, strict=True))
        if all(a.start >= 0 and a.stop <= dim for a, dim in zip(box, piece.shape, strict=True)):
            return box
    raise InvalidArgumentError(
        f"a piece of shape {size} at {piece.start} does not fit the shape {piece.shape}"
    )


def to_array(value: Any) -> tuple[Array, DType]:
    """The value's elements and their type. Strings come as an object array of bytes."""
    array_and_dtype = to_brief_array(value)
    adapters.pin(value)
    return array_and_dtype


def to_brief_array(value: Any) -> tuple[Array, DType]:
    """As `to_array`, for a caller that is done before the user can free a tensor's memory."""
    array = value if type(value) is np.ndarray else _convert(value)
    dtype = dtypes.from_numpy(array.dtype)
    if dtype is None:
        raise InvalidArgumentError(f"TensorFlow has no dtype for {array.dtype}")
    if dtype is STRING and getattr(value, "dtype_name", None) == VARIANT.name:
        return array, VARIANT  # a stored tensor knows its type even if it is empty
    return _to_objects(array) if dtype is STRING else (array, dtype)


def to_elements(value: Any) -> tuple[Elements, DType]:
    """As `to_brief_array`, but leaves a large tensor on its accelerator until it is written."""
    if pytorch_devices.is_on_accelerator(value) and value.nbytes >= _MIN_STAGED_BYTES:
        elements = pytorch_devices.elements_of(value)
        return elements, elements.dtype
    return to_brief_array(value)


def is_copy(array: Elements, value: Any) -> bool:
    """Whether `to_elements` took memory for it, which holding on to the array would keep."""
    if isinstance(array, Lazy):
        return False
    if isinstance(value, np.ndarray) and value.dtype == array.dtype:
        return False
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array.base is None


def describe(value: Any) -> tuple[Shape, DType]:
    """The shape and type that `to_array` would give, if possible without touching the elements."""
    if hasattr(value, "dtype_name"):
        return value.shape, dtypes.resolve(value.dtype_name)
    if jax_arrays.is_template(value):
        value = jax_arrays.stored_like(value)
    # If this fails, converting it gives either the answer or the better message.
    with contextlib.suppress(AttributeError, TypeError, ValueError, RuntimeError):
        if value.dtype != np.dtype(object):
            return checked_shape(value.shape), dtypes.resolve(value.dtype)
    array, dtype = to_brief_array(value)
    return array.shape, dtype


def _convert(value: Any) -> Array:
    if isinstance(value, (*SCALAR_TYPES, list, tuple)):
        return _from_python(value)
    if isinstance(value, np.ndarray) and hasattr(value, "mask"):
        raise InvalidArgumentError(
            "a masked array would lose its mask; save `.filled()`, or `.data` and `.mask`"
        )
    if not is_tensor(value):
        ways_out = (way for name, way in _WAYS_OUT.items() if hasattr(type(value), name))
        raise InvalidArgumentError(
            f"a value of type {type(value).__name__} is not a tensor, and nothing is pickled; "
            + next(ways_out, _USUAL_WAY_OUT)
        )
    try:
        return adapters.to_numpy(value)
    except CheckpointError:
        raise
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
        kind = f"{type(value).__name__} of {getattr(value, 'dtype', 'values')}"
        raise InvalidArgumentError(f"this {kind} cannot become a NumPy array: {error}") from error


def _from_python(value: Any) -> Array:
    """Converts a scalar or nested lists of them, refusing what NumPy would silently distort."""
    if isinstance(value, (*TEXT_TYPES, VariantBase)):
        array = np.empty((), object)
        array[()] = value
        return array
    items = list(_scalars(value))
    kinds = set(map(type, items))
    if any(map(adapters.pytorch.owns, kinds)):  # NumPy would read them without any check
        return _from_python(_with_arrays(value))
    has_objects = any(issubclass(kind, (*TEXT_TYPES, VariantBase)) for kind in kinds)
    try:
        array = np.array(value, object if has_objects else None)
    except ValueError:
        raise InvalidArgumentError("its rows differ in length") from None
    integer_kinds = tuple(kind for kind in kinds if issubclass(kind, int | np.integer))
    if integer_kinds and not has_objects and array.dtype.kind not in "biu":
        if len(integer_kinds) == len(kinds):
            if all(0 <= item < 2**64 for item in items):
                return np.array(value, np.uint64)
            raise InvalidArgumentError("no 64-bit integer type can hold it")
        for item, stored in zip(items, array.ravel().tolist(), strict=True):
            if isinstance(item, integer_kinds) and int(item) != stored:
                raise InvalidArgumentError(f"{item} would be rounded beside the floats in it")
    return array


def _with_arrays(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_with_arrays, value))
    return _convert(value) if adapters.pytorch.owns(value) else value


def _scalars(value: Any, depth: int = 0) -> Iterator[Any]:
    if not isinstance(value, list | tuple):
        yield value
    elif depth == MAX_ARRAY_RANK:
        raise InvalidArgumentError(f"its lists nest more than {MAX_ARRAY_RANK} deep")
    elif any(issubclass(kind, list | tuple) for kind in set(map(type, value))):
        for item in value:
            yield from _scalars(item, depth + 1)
    else:
        yield from value


def _to_objects(array: Array) -> tuple[Array, DType]:
    if array.dtype == object and array.size:
        array = np.asarray(array, order="C")
        if _strings.all_bytes(array):
            return array, STRING
        if all(isinstance(item, VariantBase) for item in array.reshape(-1)):
            return array, VARIANT
    array = array.astype(object, order="C")
    try:
        _strings.to_bytes(array)
    except (TypeError, UnicodeEncodeError) as error:
        raise InvalidArgumentError(
            f"it is not a tensor of numbers, of strings or of variants: {error}"
        ) from None
    return array, STRING
