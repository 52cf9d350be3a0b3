"""Converts Python scalars, strings and nested lists of them to NumPy arrays."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from tsckpt._core import dtypes
from tsckpt._core.dtypes import STRING, VARIANT, DType
from tsckpt._core.errors import InvalidArgumentError
from tsckpt._core.limits import MAX_ARRAY_RANK, MAX_NESTING
from tsckpt._core.types import Array
from tsckpt._kernels.encoding import _strings


class VariantBase:
    """The base of `Variant`, for `isinstance` checks in the modules that `variant.py` imports."""

    __slots__ = ()


TEXT_TYPES = (str, bytes, bytearray)

SCALAR_TYPES = (bool, int, float, complex, np.generic, VariantBase, *TEXT_TYPES)


def has_only_scalars(items: list[Any] | tuple[Any, ...], depth: int = 0) -> bool:
    """Return whether all items are scalars, or nested lists and tuples of scalars."""
    if depth > MAX_NESTING or _is_more_than_its_items(type(items)):
        return False
    kinds = {kind for kind in set(map(type, items)) if not issubclass(kind, SCALAR_TYPES)}
    return not kinds or (
        all(issubclass(kind, list | tuple) for kind in kinds)
        and all(has_only_scalars(item, depth + 1) for item in items if type(item) in kinds)
    )


def _is_more_than_its_items(kind: type) -> bool:
    """Return whether a list or tuple class is a named tuple, or has a `state_dict`."""
    return hasattr(kind, "_fields") or hasattr(kind, "state_dict")


def is_one_tensor(items: list[Any] | tuple[Any, ...]) -> bool:
    """Return whether one array can hold the items, as for `[1, 2.5]` but not `[1, "a"]`."""
    if not has_only_scalars(items):
        return False
    if set(map(type, items)) <= {float, bool}:
        return True
    try:
        with_dtype(from_python(items))
    except InvalidArgumentError:
        return False
    return True


def with_dtype(array: Array) -> tuple[Array, DType]:
    """Return the array and its stored dtype. Strings are converted to an object array of bytes."""
    dtype = dtypes.from_numpy(array.dtype)
    if dtype is None:
        raise InvalidArgumentError(f"TensorFlow has no dtype for {array.dtype}")
    return _to_objects(array) if dtype is STRING else (array, dtype)


def from_python(value: Any) -> Array:
    """Convert a scalar or nested lists to an array. Raises where NumPy would change a value."""
    if isinstance(value, (*TEXT_TYPES, VariantBase)):
        array = np.empty((), object)
        array[()] = value
        return array
    items = list(_scalars(value))
    kinds = set(map(type, items))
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


def _scalars(value: Any, depth: int = 0) -> Iterator[Any]:
    """Yield the scalars in nested lists and tuples, in C order."""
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
    """Convert an array of text or objects to an object array of bytes, or of variants."""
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


def lengths_of(strings: Array) -> Array:
    """Return a flat array with the length of each element of an object array of `bytes`."""
    lengths = np.empty(strings.size, np.uint64)
    _strings.measure(np.ascontiguousarray(strings), lengths)
    return lengths
