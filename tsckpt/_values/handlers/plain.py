"""Handlers for Python's scalars and constants, and for enums, dtypes and functions."""

import copy
import enum
import functools
import inspect
import sys
from collections.abc import Callable
from types import NoneType
from typing import Any

import numpy as np

from tsckpt._core import dtypes
from tsckpt._core.errors import DataLossError, InvalidArgumentError
from tsckpt._values import leaf_types
from tsckpt._values.building import Builder
from tsckpt._values.handlers.base import Flat, Handler, LocalShards, is_tensor
from tsckpt._values.keys import EnumName
from tsckpt._values.leaf_types import SCALAR_TYPES, LeafType
from tsckpt._values.read_queue import Thunk
from tsckpt._values.restoring import Restore
from tsckpt._values.saved import Cursor
from tsckpt._values.tree_spec import Branch, Constant, Leaf, is_constant
from tsckpt._values.tree_spec_json import encode_constant

SIMPLE_TYPES: frozenset[type] = frozenset({bool, int, float, complex, str, bytes, NoneType})


class PlainHandler(Handler):
    """The base class for simple values, which are replaced by whatever was saved."""

    def is_plain(self, restore: Restore, value: Any, depth: int) -> bool:
        return True


class Scalars(PlainHandler):
    """Handles numbers and text, which are stored as tensors, and the tree spec's constants."""

    types = tuple(SIMPLE_TYPES)
    tags = (*leaf_types.SCALAR_TAGS, leaf_types.LIST, leaf_types.CONSTANT)

    def accepts(self, value: Any) -> bool:
        return isinstance(value, SCALAR_TYPES) or is_constant(value)

    def flatten(self, value: Any) -> Flat:
        if not is_constant(value):
            return LocalShards([(None, value)], leaf_type=leaf_types.leaf_type_of(value))
        encode_constant(value)  # raises now if the tree spec could not store it later
        if not isinstance(value, set | frozenset):
            return Constant(value)
        return Constant((set if isinstance(value, set) else frozenset)(map(_by_name, value)))

    def match(self, restore: Restore, saved: Cursor, template: Any) -> Thunk | None:
        if template is None and saved.node is None and not saved.tree.is_recorded:
            return None  # a checkpoint with no tree spec omits None
        if isinstance(template, np.generic) and (new := _cast_scalar(restore, saved, template)):
            return new
        if isinstance(template, SCALAR_TYPES):
            _require_scalar(restore, saved, template)
        return restore.replace(saved, template)

    def build(self, restore: Restore, saved: Cursor, like: Any) -> Thunk:
        if like is None and saved.node is None and not saved.tree.is_recorded:
            return lambda: None
        new = isinstance(like, SCALAR_TYPES) and read_untyped(restore, saved, like, is_listed=False)
        return cast_like(like, new or restore.new(saved))

    def new(self, builder: Builder, saved: Cursor, leaf_type: LeafType) -> Thunk:
        if isinstance(node := saved.node, Constant):
            return lambda: builder.with_members(node.value, saved)
        new = builder.scalar(saved.tensor or "", leaf_type)
        if leaf_types.SCALAR_ENUM not in str(leaf_type):
            return new
        return lambda: builder.with_scalar_members(new(), leaf_type, saved)

    def update(self, restore: Restore, template: Any, new: Any) -> Any:
        if isinstance(template, set) and isinstance(new, set):
            template.clear()
            template.update(new)
        elif isinstance(template, bytearray) and isinstance(new, bytearray):
            template[:] = new
        else:
            return restore.copy_containers(new)
        restore.mark_updated(template)
        return template

    def copy(self, value: Any, copy_child: Callable[[Any], Any]) -> Any:
        return copy.copy(value) if isinstance(value, set | bytearray) else value


def _by_name(item: Any) -> Any:
    """Return a set's item as an `EnumName` if it is a member of an `IntEnum` or the like."""
    is_scalar_member = isinstance(item, enum.Enum) and isinstance(item, int | float | str)
    if is_scalar_member and (name := EnumName.of(item)).stands_for(item):
        return EnumName.parse(name.qualified, item.value)
    return item


def _cast_scalar(restore: Restore, saved: Cursor, template: Any) -> Thunk | None:
    """Plan to replace a NumPy float with a saved one of another type, if casts are allowed."""
    handler = restore.handlers.for_tensor(array := np.asarray(template))
    if new := handler.build_adapted(restore, saved, array):
        restore.has_new_values = True
    return new and (lambda: new()[()])


def _require_scalar(restore: Restore, saved: Cursor, template: Any) -> None:
    """Raise unless what is saved is a single value that suits the template.

    Only a NumPy scalar must keep its dtype. A Python number need not: a loss may start as the int
    0.
    """
    if isinstance(node := saved.node, Branch):
        raise InvalidArgumentError(f"it is saved as a {node.kind}, but into has {template!r:.60}")
    if (name := saved.tensor) is not None:
        has_dtype = isinstance(template, np.generic) and not isinstance(template, str | bytes)
        if has_dtype or restore.reads.describe(name)[0]:
            shape, dtype = restore.handlers.for_tensor(template).describe(template)
            restore.fit(name, shape, dtype)


def read_untyped(restore: Restore, saved: Cursor, like: Any, is_listed: bool) -> Thunk | None:
    """Plan to read an array with no recorded leaf type as a scalar or list, like `like`.

    Returns None unless the saved array has axes if `is_listed`, and none otherwise.
    """
    if not isinstance(node := saved.node, Leaf) or node.leaf_type != leaf_types.ARRAY:
        return None
    shape, dtype = restore.reads.describe(name := saved.tensor or "")
    if bool(shape) != is_listed:
        return None
    restore.consume([name])
    return restore.scalar(name, leaf_types.leaf_type_like(like, shape, dtype))


def cast_like(like: Any, new: Thunk) -> Thunk:
    """Wrap a thunk so that its value gets the subclass that `like` has, such as `torch.Size`."""
    if type(like).__module__ == "builtins" or isinstance(like, np.generic):
        return new

    def convert() -> Any:
        value = new()
        if type(value) not in (int, float, str, list, tuple) or not isinstance(like, type(value)):
            return value
        try:
            return type(like)(value)
        except (TypeError, ValueError) as error:
            raise InvalidArgumentError(error) from None

    return convert


class Enums(PlainHandler):
    """Handles enum members, which are saved by name. Their classes come from the template."""

    tags = (leaf_types.ENUM, leaf_types.SCALAR_ENUM)

    def accepts(self, value: Any) -> bool:
        return isinstance(value, enum.Enum)

    def flatten(self, value: Any) -> Flat:
        if isinstance(value, SCALAR_TYPES):
            return Scalars().flatten(value)
        if not (name := EnumName.of(value)).stands_for(value):
            raise InvalidArgumentError(f"{value!r} has bits with no name; save its value")
        return LocalShards([(None, str(name))], leaf_type=leaf_types.ENUM + name.qualified)

    def match(self, restore: Restore, saved: Cursor, template: Any) -> Thunk | None:
        _require_scalar(
            restore, saved, template if isinstance(template, SCALAR_TYPES) else template.name
        )
        return restore.replace(saved, template)

    def build(self, restore: Restore, saved: Cursor, like: Any) -> Thunk:
        node, kind = saved.node, type(like)
        if isinstance(node, Leaf) and leaf_types.tag_of(node.leaf_type) in self.tags:
            name = _name_in(node.leaf_type)
            if name.class_name == kind.__name__ or str(name) in kind.__members__:
                member = name.member_of(kind)
                restore.consume([saved.tensor or ""])
                return lambda: member
        new = read_untyped(restore, saved, "", is_listed=False) or restore.new(saved)
        return lambda: member_for(kind, new())

    def new(self, builder: Builder, saved: Cursor, leaf_type: LeafType) -> Thunk:
        value, name = builder.scalar(saved.tensor or "", leaf_type), _name_in(leaf_type)
        is_scalar = leaf_types.tag_of(leaf_type) == leaf_types.SCALAR_ENUM
        return lambda: builder.member(name, saved, value() if is_scalar else None)


def member_for(kind: type[enum.Enum], value: Any) -> Any:
    """Return the member of `kind` for a saved value or name that was stored without its class."""
    if value is None or isinstance(value, enum.Enum):
        return value
    if isinstance(value, str) and not issubclass(kind, str) and value in kind.__members__:
        return kind[value]
    try:
        return kind(value)
    except ValueError as error:
        raise InvalidArgumentError(error) from None


def _name_in(leaf_type: LeafType) -> EnumName:
    return EnumName.parse(str(leaf_type).partition(":")[2])


class NumpyDtypes(PlainHandler):
    """Handles NumPy dtypes and scalar classes such as `jnp.bfloat16`, which are saved by name."""

    tags = (leaf_types.NUMPY_DTYPE,)

    def accepts(self, value: Any) -> bool:
        return isinstance(value, np.dtype) or _is_scalar_class(value)

    def flatten(self, value: Any) -> Flat:
        dtype = dtypes.from_numpy(value := np.dtype(value))
        if dtype is None or dtype.numpy != value:
            raise InvalidArgumentError(f"the dtype {value} is none that a checkpoint can name")
        return Constant(dtype.name, leaf_types.NUMPY_DTYPE)

    def build(self, restore: Restore, saved: Cursor, like: Any) -> Thunk:
        new = restore.new(saved)

        def in_kind() -> Any:
            if not isinstance(dtype := new(), np.dtype) or isinstance(like, np.dtype):
                return dtype
            home = sys.modules[like.__module__]  # NumPy's module, or JAX's
            return dtype.type if issubclass(like, np.generic) else getattr(home, dtype.name, dtype)

        return in_kind

    def new(self, builder: Builder, saved: Cursor, leaf_type: LeafType) -> Thunk:
        node = saved.as_constant
        if node.value not in dtypes.BY_NAME:
            reason = f"it is the unknown dtype {node.value!r:.100}"
            raise DataLossError(reason, path=builder.reads.path, tensor=saved.path)
        return lambda: dtypes.BY_NAME[node.value].numpy


def _is_scalar_class(value: Any) -> bool:
    """Return whether a value is one of NumPy's or JAX's scalar classes, such as `np.float32`."""
    if not isinstance(value, type):
        return False
    is_numpys = value.__module__ in ("numpy", "ml_dtypes") and value.__name__ in dtypes.BY_NAME
    return is_numpys or isinstance(vars(value).get("dtype"), np.dtype)


class Functions(Handler):
    """Handles functions and classes in JAX trees. Code is not saved, but kept from the template."""

    tags = (leaf_types.FUNCTION, leaf_types.UNKNOWN)

    def accepts(self, value: Any) -> bool:
        return is_function(value)

    def flatten(self, value: Any) -> Flat:
        return Constant(None, leaf_types.FUNCTION)

    def match(self, restore: Restore, saved: Cursor, template: Any) -> Thunk | None:
        if self._keeps_template(saved):
            return None
        raise InvalidArgumentError("a value is saved there, but into has a function")

    def build(self, restore: Restore, saved: Cursor, like: Any) -> Thunk:
        return (lambda: like) if self._keeps_template(saved) else restore.new(saved)

    def new(self, builder: Builder, saved: Cursor, leaf_type: LeafType) -> Thunk:
        node = saved.as_constant
        return lambda: builder.placeholder(node, saved)

    def _keeps_template(self, saved: Cursor) -> bool:
        """Return whether the checkpoint has nothing here, or only a placeholder for code."""
        node = saved.node
        return node is None or (isinstance(node, Constant) and node.leaf_type in self.tags)


def is_function(value: Any) -> bool:
    """Return whether a value is pure code. Any other callable may have state that would be lost."""
    if isinstance(value, functools.partial):
        return not any(
            is_tensor(a) and not callable(a) for a in (*value.args, *value.keywords.values())
        )
    if _is_scalar_class(value):
        return False
    is_from_jax = type(value).__module__.partition(".")[0] in ("jax", "jaxlib")
    return callable(value) and (
        inspect.isroutine(value) or isinstance(value, type | np.ufunc) or is_from_jax
    )
