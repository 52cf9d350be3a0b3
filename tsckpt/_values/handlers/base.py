"""The protocol that each kind of value implements, and the registry that finds its handler."""

import contextlib
import functools
import zlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tsckpt._core import dtypes
from tsckpt._core.dtypes import DType
from tsckpt._core.errors import InvalidArgumentError
from tsckpt._core.slices import Shape, checked_shape
from tsckpt._core.types import Array
from tsckpt._kernels.arrays import _dlpack
from tsckpt._values import leaf_types
from tsckpt._values.building import Builder
from tsckpt._values.leaf_types import LeafType
from tsckpt._values.pieces import LazyTensor, Piece
from tsckpt._values.read_queue import Memory, Thunk, difference
from tsckpt._values.restoring import Restore, Undo
from tsckpt._values.saved import Cursor
from tsckpt._values.scalars import SCALAR_TYPES, from_python, with_dtype
from tsckpt._values.tree_spec import Branch, Constant, Leaf

NamedValues: TypeAlias = list[tuple[str | None, Any]]  # the values of a state, by their paths


_DLPACK_CPU_DEVICES = (1, 3)  # plain and pinned memory
_DLPACK_TYPES_BEYOND_NUMPY = {
    4: "bfloat16",
    9: "float8_e4m3b11fnuz",
    10: "float8_e4m3fn",
    11: "float8_e4m3fnuz",
    12: "float8_e5m2",
    13: "float8_e5m2fnuz",
}


class LocalShards(NamedTuple):
    """The boxes of a tensor that this process holds."""

    arrays: list[tuple[Shape | None, Any]]  # each with its start, or None if it is the whole
    shape: Shape = ()  # of the whole, if there are starts
    leaf_type: LeafType = leaf_types.ARRAY
    identity: Hashable = None  # the same for tied weights, which are stored once


class Container(NamedTuple):
    """A value that holds others, taken apart."""

    branch: Branch  # describes it, but has no children yet
    children: dict[Any, Any]
    rebuild: Callable[[dict[Any, Any]], Any]  # makes a new one like it, with other children
    find: Callable[[Cursor, Any], Cursor] = Cursor.child  # gives a key's place in a saved one
    # Adds to the branch what depends on the rest of the state.
    annotate: Callable[[Branch, NamedValues], None] | None = None
    is_jax_node: bool = False


class Wrapper(NamedTuple):
    """A value that is saved as another one, under the same name."""

    inner: Any
    rebuild: Callable[[Any], Any] = lambda inner: inner
    is_state_dict: bool = False  # see `Branch`


class Streamed(NamedTuple):
    """A mapping that may load each value on demand, and so is saved one value at a time."""

    branch: Branch
    mapping: Any


Flat: TypeAlias = Container | Wrapper | Streamed | LocalShards | Constant


class Handler:
    """Saves and restores one kind of value.

    A value is restored in one of three ways, by how much of it the program has:

        match    it is in the template: fill it in place, or else plan its replacement
        build    it is only an example, as in an object's state: plan a new value like it
        new      there is none: plan a new value from the saved structure alone

    These change nothing themselves. They plan reads and changes on the `Restore`, return a function
    that gives the value later, and raise `InvalidArgumentError` for a mismatch.
    """

    # Exact classes that go to this handler without a call of `accepts`, for speed.
    types: tuple[type, ...] = ()
    # What `new` builds: leaves by the first word of their form, and branches by their kind.
    tags: tuple[str, ...] = ()
    holds_elements = False  # whether its values are tensors

    def accepts(self, value: Any) -> bool:
        """Whether a value is of this kind. The registry asks its handlers in order."""
        return False

    def unpack(self, value: Any) -> Container | Wrapper | None:
        """Take a value apart, or return None for a leaf."""
        return None

    def flatten(self, value: Any) -> Flat:
        """Say how a value is saved."""
        return self.unpack(value) or LocalShards([(None, value)])

    def is_plain(self, restore: Restore, value: Any, depth: int) -> bool:
        """Whether a value is made of Python's scalars and containers alone."""
        return False

    def match(self, restore: Restore, saved: Cursor, template: Any) -> Thunk | None:
        """Plan to restore a value of a template. Returns None if it is restored in place."""
        return restore.replace(saved, template)

    def build(self, restore: Restore, saved: Cursor, like: Any) -> Thunk:
        """Plan a new value that is to take the place of `like`, which must not change."""
        return restore.new(saved)

    def new(self, builder: Builder, saved: Cursor, leaf_type: LeafType) -> Thunk:
        """Plan a new value where there is no template, for one of `tags`."""
        raise NotImplementedError

    def update(self, restore: Restore, template: Any, new: Any) -> Any:
        """Write a restored value into a mutable template. Returns what its parent is to hold."""
        return restore.copy_containers(new)

    def copy(self, value: Any, copy_child: Callable[[Any], Any]) -> Any:
        """Copy a value, as far as it can change."""
        return value

    def are_equal(self, one: Any, other: Any, are_equal: Callable[[Any, Any], bool]) -> bool:
        """Whether two values of one class are the same, given a test for their children."""
        first, second = self.unpack(one), self.unpack(other)
        if isinstance(first, Wrapper) and isinstance(second, Wrapper):
            return are_equal(first.inner, second.inner)
        if isinstance(first, Container) and isinstance(second, Container):
            own, others = first.children, second.children
            return own.keys() == others.keys() and all(are_equal(own[k], others[k]) for k in own)
        return repr(one) == repr(other) or one == other  # a NaN, or a set in another order


class TensorHandler(Handler):
    """Handles a kind of tensor. As it stands, it saves whatever NumPy can convert."""

    holds_elements = True

    def accepts(self, value: Any) -> bool:
        return is_tensor(value) and not isinstance(value, type)

    def to_numpy(self, value: Any) -> Array:
        """Return its elements, without a copy where the memory allows it."""
        if isinstance(value, (*SCALAR_TYPES, list, tuple)):
            return from_python(value)
        if not is_tensor(value):
            raise InvalidArgumentError(
                f"a value of type {type(value).__name__} is not a tensor, and nothing is pickled; "
                "leave it out, save arrays, numbers or strings in its place, or give its class "
                "state_dict() and load_state_dict()"
            )
        return export_to_numpy(value)

    def to_lazy(self, value: Any) -> LazyTensor | None:
        """Return its elements a run at a time, if a copy of the whole should be avoided."""
        return None

    def freeze_storage(self, value: Any) -> None:
        """Keep its memory in place for good, so that a view of it can outlive the call."""

    def memory(self, value: Any) -> Memory | None:
        """Return where its elements lie, if they can be written."""
        return None

    def checksum(self, value: Any) -> int:
        array = self.to_numpy(value)
        return hash(tuple(array.flat)) if array.dtype.hasobject else zlib.crc32(array.tobytes())

    def are_equal(self, one: Any, other: Any, are_equal: Callable[[Any, Any], bool]) -> bool:
        with contextlib.suppress(TypeError, RuntimeError, InvalidArgumentError):  # it is not here
            a, b = self.to_numpy(one), self.to_numpy(other)
            if (a.shape, a.dtype) == (b.shape, b.dtype):
                if a.dtype.hasobject:
                    return bool(a.tolist() == b.tolist())
                return a.tobytes() == b.tobytes()
        return False

    def describe(self, value: Any) -> tuple[Shape, DType]:
        """Return the shape and dtype that it is stored with, if possible without reading it."""
        if hasattr(value, "dtype_name"):
            return value.shape, dtypes.resolve(value.dtype_name)
        # If this fails, converting it gives either the answer or the better message.
        with contextlib.suppress(AttributeError, TypeError, ValueError, RuntimeError):
            if value.dtype != np.dtype(object):
                return checked_shape(value.shape), dtypes.resolve(value.dtype)
        array, dtype = with_dtype(self.to_numpy(value))
        return array.shape, dtype

    def match(self, restore: Restore, saved: Cursor, template: Any) -> Thunk | None:
        if (name := saved.tensor) is None:
            if isinstance(node := saved.node, Constant) and is_tensor(node.value):
                return restore.replace(saved, template)  # a small array in a pickle
            restore.mismatches.add_missing(saved.path)
            restore.consume(saved.values())
            return None
        restore.require_unique_path(saved)
        restore.consume([name])
        self.fill(restore, name, template, None)
        return None

    def fill(self, restore: Restore, name: str, target: Any, piece: Piece | None) -> None:
        """Plan to read a tensor, or the box that a piece stands for, into the target's memory."""
        raise InvalidArgumentError(
            f"a value of type {type(target).__name__} cannot be filled in place; "
            "give a NumPy array, a PyTorch tensor or a JAX array, or use like="
        )

    def announce_fill(self, target: Any) -> None:
        """Tell the framework that the target's memory is about to be written."""

    def back_up(self, target: Any) -> Undo:
        """Copy a target's values, and return the function that puts them back."""
        raise NotImplementedError

    def build(self, restore: Restore, saved: Cursor, like: Any) -> Thunk:
        name = self.consume_array(restore, saved, like)
        if name is None or 0 in getattr(like, "shape", (0,)):  # an empty one takes anything
            return restore.new(saved)
        return restore.reads.array(name)

    def consume_array(self, restore: Restore, saved: Cursor, like: Any) -> str | None:
        """Claim the saved array that is to replace `like`, and note any doubt about its fit."""
        node, has_elements = saved.node, 0 not in getattr(like, "shape", (0,))
        if not isinstance(node, Leaf) or not leaf_types.is_array_leaf_type(node.leaf_type):
            if has_elements and node is not None:
                restore.soft_mismatches.add(
                    saved.path, "what is saved there is no array, but into has one"
                )
            return None
        name = saved.tensor or ""
        restore.consume([name])
        if has_elements and getattr(like, "dtype", None) != np.dtype(object):
            self._compare(restore, name, like)
        return name

    def _compare(self, restore: Restore, name: str, like: Any) -> None:
        stored, own, memory = restore.reads.describe(name), self.describe(like), self.memory(like)
        checksum = functools.partial(self.checksum, like)
        if stored != own:
            restore.soft_mismatches.add(name, difference(stored, own))
        if memory and stored == own:
            restore.record_object_memory(name, memory, checksum)
        elif memory and stored[0] == own[0]:  # copying into it would cast
            restore.changes.guarded[name] = checksum


class Registry:
    """Finds the handler for a live value, or for a saved one."""

    def __init__(self, handlers: Sequence[Handler], fallback: TensorHandler) -> None:
        """The fallback refuses its values, but only when they are converted or filled."""
        self._handlers, self._fallback = handlers, fallback
        self._by_type = {kind: one for one in handlers for kind in one.types}
        self._by_tag = {tag: one for one in handlers for tag in one.tags}

    def for_value(self, value: Any) -> Handler:
        return self._by_type.get(type(value)) or self._first(self._handlers, value)

    def for_tensor(self, value: Any) -> TensorHandler:
        """Return the handler that converts a value to one array."""
        handler = self.for_value(value)
        return handler if isinstance(handler, TensorHandler) else self._fallback

    def after(self, handler: Handler, value: Any) -> Handler:
        """Return the handler that a value would have if that one declined it."""
        return self._first(self._handlers[self._handlers.index(handler) + 1 :], value)

    def for_leaf_type(self, leaf_type: LeafType) -> Handler:
        return self._by_tag[leaf_types.tag_of(leaf_type)]

    def _first(self, handlers: Sequence[Handler], value: Any) -> Handler:
        for handler in handlers:
            if handler.accepts(value):
                return handler
        return self._fallback


def is_tensor(value: Any) -> bool:
    return hasattr(value, "__array__") or hasattr(value, "__dlpack__")


def export_to_numpy(value: Any) -> Array:
    if not hasattr(value, "__array__"):
        return _from_dlpack(value)
    try:
        return np.asarray(value)
    except TypeError:  # PyTorch's answer for the dtypes that NumPy lacks
        if not hasattr(value, "__dlpack__"):
            raise
        return _from_dlpack(value)


class _CapsuleWrapper:
    """Offers NumPy a DLPack capsule that has been taken already."""

    def __init__(self, capsule: object) -> None:
        self._capsule = capsule

    def __dlpack__(self, **_: object) -> Any:
        return self._capsule


def _from_dlpack(value: Any) -> Array:
    if value.__dlpack_device__()[0] not in _DLPACK_CPU_DEVICES:
        raise ValueError("it is not in CPU memory; move it there first")
    capsule = value.__dlpack__()
    name = _DLPACK_TYPES_BEYOND_NUMPY.get(_dlpack.type_code(capsule))
    if name:
        _dlpack.relabel_as_unsigned(capsule)
    array = np.from_dlpack(_CapsuleWrapper(capsule))
    return array.view(dtypes.BY_NAME[name].numpy) if name else array
