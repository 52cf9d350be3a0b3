"""The few classes, beside containers, whose values can be made from their records as mere data."""

import math
import os
import re
from collections.abc import Callable
from pathlib import Path, PurePath, PurePosixPath, PureWindowsPath
from typing import Any

import numpy as np

from tsckpt._core.casts import with_sound_text
from tsckpt._core.types import Array
from tsckpt._formats.pytorch.tensors import shape_in
from tsckpt._formats.pytorch.unpickling import Inert
from tsckpt._values import leaf_types
from tsckpt._values.tree_spec import Constant

_SIMPLE_DTYPE = re.compile(r"b1|[iu][1248]|f[248]|c8|c16|[SU][0-9]{1,8}")
_TORCH_DTYPE = re.compile(
    r"torch\.(bool|(?:b?float|q?u?int|complex)[0-9]{1,3}(?:_e[a-z0-9_]{1,12})?)"
)
_MAX_PATH_PARTS = 1000


def plain_value(record: Inert) -> Any:
    """Raises ValueError if it is of some other class, or is malformed."""
    if record.name not in _MAKERS or record.arguments is None:
        raise ValueError("it is no plain value")
    try:
        return _MAKERS[record.name](record, *record.arguments[: _MAX_PATH_PARTS + 1])
    except (TypeError, LookupError, AttributeError, OverflowError) as error:
        raise ValueError(str(error)) from None


def dtype_or_device(record: Inert) -> Constant | None:
    """Return the constant for one of PyTorch's dtypes or devices, or None for any other record."""
    if record.arguments is None and (dtype := _TORCH_DTYPE.fullmatch(record.name)):
        return Constant(dtype[1], leaf_types.TORCH_DTYPE)
    if record.name == "torch.device" and record.arguments and len(record.arguments) <= 2:
        kind, *index = record.arguments
        if type(kind) is str and all(type(n) is int and 0 <= n < 1000 for n in index):
            return Constant(":".join([kind[:100], *map(str, index)]), leaf_types.TORCH_DEVICE)
    return None


def _bytes(stated: Any = b"") -> bytes:
    """Protocol 2 spells them as a call that encodes text, and Python 2 as a string."""
    if isinstance(stated, Inert) and stated.arguments is not None:
        if stated.name == "_codecs.encode":
            return _latin(*stated.arguments[:3])
        if stated.name == "builtins.bytes" and not stated.arguments:
            return b""
    if isinstance(stated, str):
        return stated.encode("utf-8", "surrogateescape")
    if not isinstance(stated, bytes | bytearray | memoryview):
        raise TypeError("it has no bytes")
    return bytes(stated)


def _latin(text: Any, encoding: Any) -> bytes:
    if encoding not in ("latin1", "latin-1"):
        raise ValueError("its encoding is unusual")
    return str.encode(text, "latin-1")


def _elements(stated_dtype: Any, data: Any) -> Array:
    code, order = stated_dtype.arguments[0], stated_dtype.state[1]
    if stated_dtype.name != "numpy.dtype" or not _SIMPLE_DTYPE.fullmatch(code):
        raise ValueError("its dtype is unusual")
    elements = np.frombuffer(_bytes(data), np.dtype(code).newbyteorder(order))
    return with_sound_text(elements).astype(elements.dtype.newbyteorder("="))


def _array(data: Any, dtype: Any, shape: Any, order: Any) -> Array:
    elements, shape = _elements(dtype, data), shape_in(shape)
    if math.prod(shape) != len(elements):
        raise ValueError("its bytes do not fit its shape")
    return np.asarray(elements.reshape(shape, order=order), order="C")


def _reconstructed_array(record: Inert, array_class: Any, *_: Any) -> Array:
    if array_class.name != "numpy.ndarray":
        raise ValueError("it is of a subclass")
    _, shape, dtype, is_fortran, data = record.state
    return _array(data, dtype, shape, "F" if is_fortran else "C")


def _path(pure: type[PurePath], is_ours: bool) -> Callable[..., PurePath]:
    """A path of another system is only a name here."""

    def make(_: Inert, *parts: Any) -> PurePath:
        if len(parts) > _MAX_PATH_PARTS or sum(map(len, parts)) > 1 << 16:
            raise ValueError("it is too long a path")
        return (Path if is_ours else pure)(*parts)

    return make


def _numbers(*stated: Any) -> tuple[Any, ...]:
    if not all(type(n) is float or (type(n) is int and abs(n) < 2**64) for n in stated):
        raise TypeError("it is not made of numbers")
    return stated


_MAKERS: dict[str, Callable[..., Any]] = {
    "_codecs.encode": lambda record, *_: _bytes(record),
    "builtins.bytes": lambda record: b"",
    "builtins.bytearray": lambda _, *data: bytearray(_latin(*data) if data[1:] else _bytes(*data)),
    "builtins.complex": lambda _, *parts: complex(*_numbers(*parts)),
    "builtins.range": lambda _, *ends: range(*_numbers(*ends)),
    "builtins.xrange": lambda _, *ends: range(*_numbers(*ends)),
    "numpy._core.multiarray.scalar": lambda _, dtype, data: _array(data, dtype, (), "C")[()],
    "numpy._core.multiarray._reconstruct": _reconstructed_array,
    "numpy._core.numeric._frombuffer": lambda _, *arguments: _array(*arguments),
    "pathlib.PosixPath": _path(PurePosixPath, os.name == "posix"),
    "pathlib.WindowsPath": _path(PureWindowsPath, os.name == "nt"),
    "pathlib.PurePosixPath": _path(PurePosixPath, False),
    "pathlib.PureWindowsPath": _path(PureWindowsPath, False),
    "torch.Size": lambda record, _: shape_in(record),
}
