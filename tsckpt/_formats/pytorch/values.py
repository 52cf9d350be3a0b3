"""Rebuilds pickled values of a few safe classes, such as bytes, paths and NumPy arrays."""

import math
import os
import re
from collections.abc import Callable
from pathlib import Path, PurePath, PurePosixPath, PureWindowsPath
from typing import Any

import numpy as np

from tsckpt._core.casts import checked_unicode
from tsckpt._core.types import Array
from tsckpt._formats.pytorch.tensors import parse_shape
from tsckpt._formats.pytorch.unpickling import Inert
from tsckpt._values import leaf_types
from tsckpt._values.tree_spec import Constant

_SIMPLE_DTYPE = re.compile(r"b1|[iu][1248]|f[248]|c8|c16|[SU][0-9]{1,8}")
TORCH_DTYPE = re.compile(
    r"torch\.(bool|(?:b?float|q?u?int|complex)[0-9]{1,3}(?:_e[a-z0-9_]{1,12})?)"
)
_MAX_PATH_PARTS = 1000


def plain_value(record: Inert) -> Any:
    """Rebuild a record's value. Raise ValueError if its class is unknown or it is malformed."""
    if record.name not in _BUILDERS or record.arguments is None:
        raise ValueError("it is no plain value")
    try:
        return _BUILDERS[record.name](record, *record.arguments[: _MAX_PATH_PARTS + 1])
    except (TypeError, LookupError, AttributeError, OverflowError) as error:
        raise ValueError(str(error)) from None


def dtype_or_device(record: Inert) -> Constant | None:
    """Return the constant for one of PyTorch's dtypes or devices, or None for any other record."""
    if record.arguments is None and (dtype := TORCH_DTYPE.fullmatch(record.name)):
        return Constant(dtype[1], leaf_types.TORCH_DTYPE)
    if record.name == "torch.device" and record.arguments and len(record.arguments) <= 2:
        kind, *index = record.arguments
        if type(kind) is str and all(type(n) is int and 0 <= n < 1000 for n in index):
            return Constant(":".join([kind[:100], *map(str, index)]), leaf_types.TORCH_DEVICE)
    return None


def pickled_bytes(raw: Any = b"") -> bytes:
    """Return pickled bytes. Protocol 2 stores a call that encodes text, and Python 2 a string."""
    if isinstance(raw, Inert) and raw.arguments is not None:
        if raw.name == "_codecs.encode":
            return _latin1(*raw.arguments[:3])
        if raw.name == "builtins.bytes" and not raw.arguments:
            return b""
    if isinstance(raw, str):
        return raw.encode("utf-8", "surrogateescape")
    if not isinstance(raw, bytes | bytearray | memoryview):
        raise TypeError("it has no bytes")
    return bytes(raw)


def _latin1(text: Any, encoding: Any) -> bytes:
    if encoding not in ("latin1", "latin-1"):
        raise ValueError("its encoding is unusual")
    return str.encode(text, "latin-1")


def _elements(dtype: Any, data: Any) -> Array:
    """Return a flat array in native byte order, from a `numpy.dtype` record and its bytes."""
    code, order = dtype.arguments[0], dtype.state[1]
    if dtype.name != "numpy.dtype" or not _SIMPLE_DTYPE.fullmatch(code):
        raise ValueError("its dtype is unusual")
    elements = np.frombuffer(pickled_bytes(data), np.dtype(code).newbyteorder(order))
    return checked_unicode(elements).astype(elements.dtype.newbyteorder("="))


def _array(data: Any, dtype: Any, shape: Any, order: Any) -> Array:
    elements, shape = _elements(dtype, data), parse_shape(shape)
    if math.prod(shape) != len(elements):
        raise ValueError("its bytes do not fit its shape")
    return np.asarray(elements.reshape(shape, order=order), order="C")


def _reconstructed_array(record: Inert, array_class: Any, *_: Any) -> Array:
    if array_class.name != "numpy.ndarray":
        raise ValueError("it is of a subclass")
    _, shape, dtype, is_fortran, data = record.state
    return _array(data, dtype, shape, "F" if is_fortran else "C")


def _path_builder(pure: type[PurePath], is_native: bool) -> Callable[..., PurePath]:
    """Return a builder of paths. One from another operating system becomes a pure path."""

    def make(_: Inert, *parts: Any) -> PurePath:
        if len(parts) > _MAX_PATH_PARTS or sum(map(len, parts)) > 1 << 16:
            raise ValueError("it is too long a path")
        return (Path if is_native else pure)(*parts)

    return make


def _numbers(*raw: Any) -> tuple[Any, ...]:
    if not all(type(n) is float or (type(n) is int and abs(n) < 2**64) for n in raw):
        raise TypeError("it is not made of numbers")
    return raw


_BUILDERS: dict[str, Callable[..., Any]] = {
    "_codecs.encode": lambda record, *_: pickled_bytes(record),
    "builtins.bytes": lambda record: b"",
    "builtins.bytearray": lambda _, *data: bytearray(
        _latin1(*data) if data[1:] else pickled_bytes(*data)
    ),
    "builtins.complex": lambda _, *parts: complex(*_numbers(*parts)),
    "builtins.range": lambda _, *ends: range(*_numbers(*ends)),
    "builtins.xrange": lambda _, *ends: range(*_numbers(*ends)),
    "numpy._core.multiarray.scalar": lambda _, dtype, data: _array(data, dtype, (), "C")[()],
    "numpy._core.multiarray._reconstruct": _reconstructed_array,
    "numpy._core.numeric._frombuffer": lambda _, *arguments: _array(*arguments),
    "pathlib.PosixPath": _path_builder(PurePosixPath, os.name == "posix"),
    "pathlib.WindowsPath": _path_builder(PureWindowsPath, os.name == "nt"),
    "pathlib.PurePosixPath": _path_builder(PurePosixPath, False),
    "pathlib.PureWindowsPath": _path_builder(PureWindowsPath, False),
    "torch.Size": lambda record, _: parse_shape(record),
}
