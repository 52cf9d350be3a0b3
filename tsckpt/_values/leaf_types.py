"""What a leaf was before it became a tensor, and how it becomes that again.

A form is a word, or for a list or tuple of scalars, its kind and then the forms of its items. If
all items have the same form, that is given once.
"""

import enum
import itertools
import re
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from tsckpt._core import dtypes
from tsckpt._core.dtypes import DType
from tsckpt._core.slices import Shape
from tsckpt._core.types import Array
from tsckpt._values.keys import EnumName

LeafType: TypeAlias = str | tuple[Any, ...]

ARRAY = "array"
TORCH = "torch"  # on the CPU; for any other device, ":" and the device follow
SHARDED_TORCH = "torch:sharded"  # a DTensor
JAX = "jax"
WEAK_JAX = "jax:weak"  # its dtype gives way to that of the other operand
KEY = "key:"  # and then the name of the random generator
NUMPY = "numpy:"  # and then the dtype of a NumPy scalar
ELEMENT = "element"  # of an array, as indexing gives it
# Each is followed by "Class.MEMBER", which is only compared with the classes in a template.
ENUM = "enum:"  # stored as the member's name
SCALAR_ENUM = "scalar enum:"  # a member that is also a number or a string, and is stored as that

# The forms of constants. The first three are stored by name, and the others as None.
TORCH_DTYPE = "torch.dtype"
TORCH_DEVICE = "torch.device"
NUMPY_DTYPE = "numpy.dtype"
FUNCTION = "function"
UNKNOWN = "unknown"  # a pickled object that was not run

# These two are never stored. They name the handlers of lists of scalars, and of other constants.
LIST = "scalars"
CONSTANT = "constant"

_TORCH_LEAF_TYPE = re.compile(r"torch(:[a-z_]{1,30}(:[0-9]{1,3})?)?")
_SEQUENCES: dict[str, type[Any]] = {"list": list, "tuple": tuple}


def _to_int(number: Any) -> Any:
    """Keep a fraction, which `average` wrote for a list of whole numbers in format 2."""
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
    """Return the part of a form that says which kind of value it is, with any colon."""
    return "".join(leaf_type.partition(":")[:2]) if isinstance(leaf_type, str) else LIST


def is_known(tag: str) -> bool:
    return is_array_leaf_type(tag) or is_scalar_leaf_type(tag) or tag_of(tag) == ENUM


def is_scalar_leaf_type(tag: str) -> bool:
    is_numpy = tag.startswith(NUMPY) and tag.removeprefix(NUMPY) in dtypes.BY_NAME
    return is_numpy or tag in _PYTHON or tag == ELEMENT or tag.startswith(SCALAR_ENUM)


def leaf_type_of(value: Any) -> LeafType:
    """Of a scalar, or of lists and tuples of them."""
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
    """For a tensor with no recorded form, which is to take the place of a scalar or a list."""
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
    """Empty rows are each listed, or a tiny file could ask for any number of them."""
    return isinstance(leaf_type, tuple) and (len(leaf_type) == 1 or _is_empty(leaf_type[1]))


def in_leaf_type(array: Array, leaf_type: LeafType) -> Any:
    """The scalar, list or tuple that the array holds. Raises ValueError if it is none such."""
    try:
        return _in_leaf_type(array, leaf_type)
    except (TypeError, AttributeError, OverflowError) as error:
        raise ValueError(str(error)) from None


def python_values(items: list[Any], tags: list[str]) -> list[Any]:
    """Convert numbers and bytes, each to its form, or all to the one form that is given.

    Raises ValueError if one is of another kind.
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
    if tag_of(tag) in (ENUM, SCALAR_ENUM):
        tag = str(leaf_type_like("", (), dtypes.resolve(array.dtype)))
    if tag == ELEMENT:
        return list(array)
    if tag in _PYTHON:
        return list(map(_PYTHON[tag][1], array.tolist()))
    dtype = dtypes.BY_NAME[tag.removeprefix(NUMPY)]
    return list((array if dtype.kind == "c" else array.real).astype(dtype.numpy))
