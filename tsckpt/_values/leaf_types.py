"""Converts Python's scalars, and nested lists of them, to tensors and back.

A leaf type records what a value was before it became a tensor. It is a string such as "int" or
"torch:cuda". For a list or tuple of scalars it is a tuple: "list" or "tuple", then the items' leaf
types, or just one if all are the same. Its tag is the part up to and including the first colon, and
selects the handler.
"""

import enum
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np

from tsckpt._core import dtypes
from tsckpt._core.dtypes import STRING, VARIANT, DType
from tsckpt._core.errors import InvalidArgumentError
from tsckpt._core.limits import MAX_ARRAY_RANK, MAX_NESTING
from tsckpt._core.slices import Shape
from tsckpt._core.types import Array
from tsckpt._kernels.encoding import _strings
from tsckpt._values.keys import EnumName

LeafType: TypeAlias = str | tuple[Any, ...]

ARRAY = "array"
TORCH = "torch"  # on the CPU; otherwise "torch:<device>"
SHARDED_TORCH = "torch:sharded"  # a DTensor
JAX = "jax"
WEAK_JAX = "jax:weak"  # weakly typed: its dtype yields to that of the other operand
KEY = "key:"  # a JAX random key; followed by the name of its implementation
NUMPY = "numpy:"  # a NumPy scalar; followed by its dtype
ELEMENT = "element"  # any other scalar, as indexing its array returns it
# Each is followed by "Class.MEMBER", which is only compared with the classes in a template.
ENUM = "enum:"  # stored as the member's name
SCALAR_ENUM = "scalar enum:"  # a member that is also a number or a string, and is stored as that

# The leaf types of constants. The first three are stored by name, and the others as None.
TORCH_DTYPE = "torch.dtype"
TORCH_DEVICE = "torch.device"
NUMPY_DTYPE = "numpy.dtype"
FUNCTION = "function"
UNKNOWN = "unknown"  # a pickled object that was not run

# These two tags are never stored. They select the handler for lists of scalars and other constants.
LIST = "scalars"
CONSTANT = "constant"

_TORCH_LEAF_TYPE = re.compile(r"torch(:[a-z_]{1,30}(:[0-9]{1,3})?)?")
_SEQUENCES: dict[str, type[Any]] = {"list": list, "tuple": tuple}


class VariantBase:
    """The base of `Variant`, for `isinstance` checks in the modules that `variant.py` imports."""

    __slots__ = ()


TEXT_TYPES = (str, bytes, bytearray)
SCALAR_TYPES = (bool, int, float, complex, np.generic, VariantBase, *TEXT_TYPES)


def _to_int(number: Any) -> Any:
    """Convert to int, but keep a fraction: 0.1.0's `average` wrote those for lists of ints."""
    return int(number.real) if number == int(number.real) else number


_PYTHON: dict[str, tuple[type, Callable[[Any], Any]]] = {  # a bool is an int too, so it is first
    "bool": (bool, lambda number: bool(number.real)),
    "int": (int, _to_int),
    "float": (float, lambda number: float(number.real)),
    "complex": (complex, complex),
    "str": (str, lambda text: bytes.decode(text, "utf-8", "surrogateescape")),
    "bytes": (bytes, bytes.__bytes__),
    "bytearray": (bytearray, lambda text: bytearray(bytes.__bytes__(text))),
}

SCALAR_TAGS = (*_PYTHON, NUMPY, ELEMENT)


def is_array_leaf_type(leaf_type: LeafType) -> bool:
    return leaf_type == ARRAY or is_torch_leaf_type(leaf_type) or is_jax_leaf_type(leaf_type)


def is_jax_leaf_type(leaf_type: LeafType) -> bool:
    is_key = isinstance(leaf_type, str) and leaf_type.startswith(KEY)
    return is_key or leaf_type in (JAX, WEAK_JAX)


def is_torch_leaf_type(leaf_type: LeafType) -> bool:
    return isinstance(leaf_type, str) and _TORCH_LEAF_TYPE.fullmatch(leaf_type) is not None


def tag_of(leaf_type: LeafType) -> str:
    """Return the part of a leaf type that selects its handler: "numpy:" for "numpy:int8"."""
    return "".join(leaf_type.partition(":")[:2]) if isinstance(leaf_type, str) else LIST


def is_known(tag: str) -> bool:
    """Return whether a string is a valid leaf type for a `Leaf`."""
    return is_array_leaf_type(tag) or is_scalar_leaf_type(tag) or tag_of(tag) == ENUM


def is_scalar_leaf_type(tag: str) -> bool:
    is_numpy = tag.startswith(NUMPY) and tag.removeprefix(NUMPY) in dtypes.BY_NAME
    return is_numpy or tag in _PYTHON or tag == ELEMENT or tag.startswith(SCALAR_ENUM)


def leaf_type_of(value: Any) -> LeafType:
    """Return the leaf type of a scalar, or of nested lists and tuples of scalars."""
    if isinstance(value, enum.Enum) and (name := EnumName.of(value)).stands_for(value):
        return SCALAR_ENUM + name.qualified
    if not isinstance(value, list | tuple):
        return _scalar_leaf_type(type(value))
    kind, types = "list" if isinstance(value, list) else "tuple", set(map(type, value))
    if len(types) == 1 and not isinstance(value[0], list | tuple | enum.Enum):
        return kind, _scalar_leaf_type(types.pop())
    leaf_types = list(map(leaf_type_of, value))
    are_alike = len(set(leaf_types)) == 1 and not _is_empty(leaf_types[0])
    return (kind, leaf_types[0]) if are_alike else (kind, *leaf_types)


def leaf_type_like(old: Any, shape: Shape, dtype: DType) -> LeafType:
    """Choose a leaf type for a tensor that has none and replaces the scalar or list `old`."""
    kinds = []
    while isinstance(old, list | tuple):
        kinds.append("list" if isinstance(old, list) else "tuple")
        old = next(iter(old), None)
    leaf_type: LeafType = ELEMENT
    if dtype is dtypes.STRING:
        leaf_type = _scalar_leaf_type(type(old)) if isinstance(old, str | bytearray) else "bytes"
    elif not isinstance(old, np.generic) and dtype.kind != "O" and not dtype.numpy.names:
        leaf_type = (
            "float" if dtype.is_float else {"b": "bool", "c": "complex"}.get(dtype.kind, "int")
        )
    for axis in reversed(range(len(shape))):
        kind = kinds[axis] if axis < len(kinds) else "list"
        leaf_type = (kind, leaf_type) if shape[axis] else (kind,)
    return leaf_type


def _scalar_leaf_type(kind: type) -> str:
    if kind in (int, float, str):
        return kind.__name__
    if issubclass(kind, np.number | np.bool) or kind.__module__ == "ml_dtypes":
        return NUMPY + np.dtype(kind).name
    return next((tag for tag, (base, _) in _PYTHON.items() if issubclass(kind, base)), ELEMENT)


def _is_empty(leaf_type: LeafType) -> bool:
    """Return whether a leaf type is that of an empty list, at any depth.

    Empty rows are listed one by one, since otherwise a tiny file could ask for any number of them.
    """
    return isinstance(leaf_type, tuple) and (len(leaf_type) == 1 or _is_empty(leaf_type[1]))


def in_leaf_type(array: Array, leaf_type: LeafType) -> Any:
    """Convert an array to the scalar, list or tuple that `leaf_type` describes.

    Raises ValueError if the array does not fit it.
    """
    try:
        return _in_leaf_type(array, leaf_type)
    except (TypeError, AttributeError, OverflowError) as error:
        raise ValueError(str(error)) from None


def python_values(items: list[Any], tags: list[str]) -> list[Any]:
    """Convert numbers and bytes to the Python types in `tags`: one for each item, or one for all.

    Raises ValueError if an item cannot be converted.
    """
    if len(tags) == 1 and set(map(type, items)) == {_PYTHON[tags[0]][0]}:
        return items
    try:
        return [_PYTHON[tag][1](item) for tag, item in zip(itertools.cycle(tags), items)]
    except (TypeError, AttributeError, OverflowError) as error:
        raise ValueError(str(error)) from None


def _in_leaf_type(array: Array, leaf_type: LeafType) -> Any:
    if isinstance(leaf_type, str):
        if array.ndim:
            raise ValueError("it has too many axes")
        return _scalars(array.reshape(1), leaf_type)[0]
    kind, *leaf_types = leaf_type
    if not array.ndim or not (
        len(leaf_types) == len(array) or (len(leaf_types) == 1 and array.size)
    ):
        raise ValueError("it has another shape")
    if array.ndim == len(leaf_types) == 1 and isinstance(leaf_types[0], str):
        return _SEQUENCES[kind](_scalars(array, leaf_types[0]))
    rows = (
        _in_leaf_type(array[i, ...], leaf_types[i % len(leaf_types)]) for i in range(len(array))
    )
    return _SEQUENCES[kind](rows)


def _scalars(array: Array, tag: str) -> list[Any]:
    """Convert a flat array to a list of scalars of one leaf type."""
    if tag_of(tag) in (ENUM, SCALAR_ENUM):
        tag = str(leaf_type_like("", (), dtypes.resolve(array.dtype)))
    if tag == ELEMENT:
        return list(array)
    if tag in _PYTHON:
        return list(map(_PYTHON[tag][1], array.tolist()))
    dtype = dtypes.BY_NAME[tag.removeprefix(NUMPY)]
    return list((array if dtype.kind == "c" else array.real).astype(dtype.numpy))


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
    items = list(_flat_scalars(value))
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


def _flat_scalars(value: Any, depth: int = 0) -> Iterator[Any]:
    """Yield the scalars in nested lists and tuples, in C order."""
    if not isinstance(value, list | tuple):
        yield value
    elif depth == MAX_ARRAY_RANK:
        raise InvalidArgumentError(f"its lists nest more than {MAX_ARRAY_RANK} deep")
    elif any(issubclass(kind, list | tuple) for kind in set(map(type, value))):
        for item in value:
            yield from _flat_scalars(item, depth + 1)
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
