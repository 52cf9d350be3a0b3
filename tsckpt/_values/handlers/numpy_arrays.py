"""Handlers for NumPy arrays, for `Piece`s and for TensorFlow tensors."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from tsckpt._core import casts, dtypes
from tsckpt._core.errors import InvalidArgumentError
from tsckpt._core.slices import view
from tsckpt._core.types import Array
from tsckpt._values import leaf_types
from tsckpt._values.building import Builder
from tsckpt._values.handlers.base import TensorHandler
from tsckpt._values.leaf_types import LeafType
from tsckpt._values.pieces import Piece
from tsckpt._values.read_queue import Memory, Thunk
from tsckpt._values.restoring import PendingLoad, Restore, Undo
from tsckpt._values.saved import Cursor
from tsckpt._values.tree_spec import Constant


class NumpyArrays(TensorHandler):
    types = (np.ndarray,)
    tags = (leaf_types.ARRAY,)

    def accepts(self, value: Any) -> bool:
        return isinstance(value, np.ndarray)

    def to_numpy(self, value: Any) -> Array:
        if hasattr(value, "mask"):
            raise InvalidArgumentError(
                "a masked array would lose its mask; save `.filled()`, or `.data` and `.mask`"
            )
        return np.asarray(value)

    def match(self, restore: Restore, saved: Cursor, template: Any) -> Thunk | None:
        node = saved.node if saved.tensor is None else None
        if not isinstance(node, Constant) or not (copy := _copier(restore, saved, template)):
            return super().match(restore, saved, template)
        restore.consume(saved.values())
        restore.changes.loads.append(
            PendingLoad(saved.path, copy, lambda: self.back_up(template), False)
        )
        return None

    def fill(self, restore: Restore, name: str, target: Any, piece: Piece | None) -> None:
        if type(target) is not np.ndarray and hasattr(target, "mask"):
            return super().fill(restore, name, target, piece)
        fill_array(restore, name, np.asarray(target), piece)
        return restore.changes.filled.append((self, target))

    def memory(self, value: Any) -> Memory | None:
        return Memory.of(value) if value.flags.writeable else None

    def back_up(self, target: Any) -> Undo:
        return functools.partial(np.copyto, target, target.copy())

    def new(self, builder: Builder, saved: Cursor, leaf_type: LeafType) -> Thunk:
        return new_array(builder, saved)

    def copy(self, value: Any, copy_child: Callable[[Any], Any]) -> Any:
        return value.copy()


def _copier(restore: Restore, saved: Cursor, out: Array) -> Callable[[], None] | None:
    """Return a function that copies a small array from a pickle into `out`, if that can take it."""
    value, name = saved.as_constant.value, saved.path or ""
    if not isinstance(value, np.ndarray) or not out.flags.writeable:
        return None
    if (value.shape, value.dtype) == (out.shape, out.dtype):
        return functools.partial(np.copyto, out, value)
    source, target = dtypes.from_numpy(value.dtype), dtypes.from_numpy(out.dtype)
    if not (source and target):
        return None
    stored, own = (value.shape, source), (out.shape, target)
    if not restore.rules.adapts(name, stored, own):
        return None  # it is replaced, like any plain value
    box, part, _ = restore.rules.fit(name, stored, own)
    common = casts.cast(view(value, box) if box else value, source, target)
    return functools.partial(np.copyto, view(out, part) if part else out, common)


def new_array(
    builder: Builder, saved: Cursor, convert: Callable[[Array], Any] | None = None
) -> Thunk:
    """Plan a new array, from a tensor or from a constant."""
    if isinstance(node := saved.node, Constant):
        return lambda: convert(node.value) if convert else node.value
    return builder.reads.array(saved.tensor or "", convert)


def fill_array(restore: Restore, name: str, out: Array, piece: Piece | None) -> None:
    """Check an array against a stored tensor, and plan to read into it."""
    if not out.flags.writeable:
        raise InvalidArgumentError("its array is read-only; use like= for a new one")
    if not out.flags.forc:
        require_no_overlap(out.strides, out.shape, out.itemsize)
    shape, stored = restore.reads.describe(name)
    box = None
    if piece is not None or out.shape != shape or out.dtype != stored.numpy:
        # An object array can take strings or variants, whatever it holds now.
        dtype = dtypes.STRING if out.dtype == object else dtypes.resolve(out.dtype)
        box, part, _ = restore.fit(name, out.shape, dtype, piece)
        if out.dtype != dtype.numpy:
            raise InvalidArgumentError(
                f"an array of {out.dtype.str} cannot be filled in place; give one of {dtype.numpy}"
            )
        out = view(out, part) if part else out
    restore.reads.fill(name, box, out)


def require_no_overlap(strides: tuple[int, ...], shape: tuple[int, ...], itemsize: int) -> None:
    """Raise if an array's elements may share memory. Those of a slice or a transpose never do."""
    reach = itemsize
    for step, count in sorted(zip(map(abs, strides), shape, strict=True)):
        if count > 1 and step < reach and 0 not in shape:
            raise InvalidArgumentError(
                "its elements share memory, as those of an expanded tensor do"
            )
        reach += step * (count - 1)


class Pieces(TensorHandler):
    """Handles a `Piece` in a template, whose array is filled with its box of the stored tensor."""

    types = (Piece,)

    def accepts(self, value: Any) -> bool:
        return isinstance(value, Piece)

    def fill(self, restore: Restore, name: str, target: Any, piece: Piece | None) -> None:
        restore.handlers.for_tensor(target.array).fill(restore, name, target.array, target)


class TensorflowTensors(TensorHandler):
    """Handles TensorFlow tensors and variables, which can be saved but not filled."""

    def accepts(self, value: Any) -> bool:
        dtype = getattr(value, "dtype", None)
        return hasattr(dtype, "as_datatype_enum") and hasattr(value, "numpy")

    def to_numpy(self, value: Any) -> Array:
        """Convert with `numpy()`: `__array__` drops quantized types, and fails for some scalars."""
        if value.dtype.name in ("variant", "resource"):
            raise ValueError("TensorFlow does not export its values")
        dtype = dtypes.resolve(value.dtype).numpy
        if dtype.hasobject:
            return np.array(value.numpy(), object)
        return np.asarray(value.numpy()).view(dtype)
