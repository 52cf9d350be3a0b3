"""The interface of handlers, the base class for tensor handlers, and the handler registry."""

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
from tsckpt._core.versions import require_supported
from tsckpt._kernels.arrays._buffer import dlpack_type_code, relabel_as_unsigned
from tsckpt._values import leaf_types
from tsckpt._values.building import Builder
from tsckpt._values.leaf_types import SCALAR_TYPES, LeafType, from_python, with_dtype
from tsckpt._values.pieces import LazyTensor, Piece
from tsckpt._values.read_queue import Memory, Thunk
from tsckpt._values.restoring import Restore, Undo
from tsckpt._values.saved import Cursor
from tsckpt._values.tree_spec import Branch, Constant, Leaf

NamedValues: TypeAlias = list[tuple[str | None, Any]]  # the values of a state, with their paths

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
    """The data that this process saves for a leaf: the whole tensor, or its local shards."""

    arrays: list[tuple[Shape | None, Any]]  # (start, array); start is None for a whole tensor
    shape: Shape = ()  # of the whole tensor, if it is sharded
    leaf_type: LeafType = leaf_types.ARRAY
    identity: Hashable = None  # equal for tied weights, which are stored once


class Container(NamedTuple):
    """An unpacked container: its children, and how to describe and rebuild it."""

    branch: Branch  # its node for the tree spec, with no children yet
    children: dict[Any, Any]
    rebuild: Callable[[dict[Any, Any]], Any]  # makes a similar container with other children
    find: Callable[[Cursor, Any], Cursor] = Cursor.child  # returns the cursor for a key
    # Called once the whole state is flattened, to add to the branch what depends on other values.
    annotate: Callable[[Branch, NamedValues], None] | None = None
    is_jax_node: bool = False


class Wrapper(NamedTuple):
    """A value that is saved as another under the same path, as an object is saved as its state."""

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

    `flatten` saves a value. One of three methods restores it, depending on what the caller has:

        match    the value is in the template: fill it in place, or else plan its replacement
        build    the value is only an example, as in an object's state: plan a new one like it
        new      there is no value: plan a new one from the tree spec alone

    These three change nothing themselves. They queue reads and changes on the `Restore`, return a
    thunk for the value, and raise `InvalidArgumentError` for a mismatch. Their argument `saved` is
    the cursor at the value's path in the checkpoint.
    """

    # Exact classes that go to this handler without a call of `accepts`, for speed.
    types: tuple[type, ...] = ()
    # The saved nodes that `new` builds: the tags of leaf types, and the kinds of branches.
    tags: tuple[str, ...] = ()
    holds_elements = False  # whether its values are tensors
    packages: tuple[str, ...] = ()  # the frameworks that it needs a recent enough release of

    def accepts(self, value: Any) -> bool:
        """Return whether this handler takes a value. The registry asks its handlers in order."""
        return False

    def unpack(self, value: Any) -> Container | Wrapper | None:
        """Return a value's children or inner value, or None if it is a leaf."""
        return None

    def flatten(self, value: Any) -> Flat:
        """Return what to save for a value: children, an inner value, tensor data or a constant."""
        return self.unpack(value) or LocalShards([(None, value)])

    def is_plain(self, restore: Restore, value: Any, depth: int) -> bool:
        """Return whether a value consists only of Python scalars and containers."""
        return False

    def match(self, restore: Restore, saved: Cursor, template: Any) -> Thunk | None:
        """Plan to restore a value of a template. Returns None if it is restored in place."""
        return restore.replace(saved, template)

    def require_memory(self, restore: Restore, saved: Cursor, template: Any) -> None:
        """Record a mismatch for each tensor in an excluded value that would stay on `meta`."""

    def build(self, restore: Restore, saved: Cursor, like: Any) -> Thunk:
        """Plan a new value to replace `like`, which must not be changed."""
        return restore.new(saved)

    def new(self, builder: Builder, saved: Cursor, leaf_type: LeafType) -> Thunk:
        """Plan a new value with no template, for a node with one of this handler's `tags`."""
        raise NotImplementedError

    def update(self, restore: Restore, template: Any, new: Any) -> Any:
        """Write a restored value into the template, and return what the parent should hold."""
        return restore.copy_containers(new)

    def copy(self, value: Any, copy_child: Callable[[Any], Any]) -> Any:
        """Copy the mutable parts of a value, using `copy_child` for its children."""
        return value

    def are_equal(self, one: Any, other: Any, are_equal: Callable[[Any, Any], bool]) -> bool:
        """Return whether two values of one class are equal. `are_equal` compares children."""
        first, second = self.unpack(one), self.unpack(other)
        if isinstance(first, Wrapper) and isinstance(second, Wrapper):
            return are_equal(first.inner, second.inner)
        if isinstance(first, Container) and isinstance(second, Container):
            own, others = first.children, second.children
            return own.keys() == others.keys() and all(are_equal(own[k], others[k]) for k in own)
        return repr(one) == repr(other) or one == other  # repr for NaNs, == for reordered sets


class TensorHandler(Handler):
    """The base class for tensor handlers. By itself, it saves whatever NumPy can convert."""

    holds_elements = True

    def accepts(self, value: Any) -> bool:
        return is_tensor(value) and not isinstance(value, type)

    def to_numpy(self, value: Any) -> Array:
        """Return a tensor as a NumPy array, without a copy where possible."""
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
        """Return a `LazyTensor` if a full copy of the tensor should be avoided, or else None."""
        return None

    def digest_on_device(self, value: Any) -> bytes | None:
        """Hash a tensor on its accelerator, or return None if it is to be hashed on the host.

        The result may have any length. Tensors of one shape and dtype get the same only if they
        have the same bits, except by a chance below 2**-128.
        """
        return None

    def freeze_storage(self, value: Any) -> None:
        """Keep a tensor's memory from ever moving, so that a view of it stays valid."""

    def memory(self, value: Any) -> Memory | None:
        """Return the location of a tensor's elements if they are writable, and otherwise None."""
        return None

    def checksum(self, value: Any) -> int:
        """Return a hash of a tensor's elements, to detect that a load wrote to them."""
        array = self.to_numpy(value)
        return hash(tuple(array.flat)) if array.dtype.hasobject else zlib.crc32(array.tobytes())

    def are_equal(self, one: Any, other: Any, are_equal: Callable[[Any, Any], bool]) -> bool:
        with contextlib.suppress(
            TypeError, RuntimeError, InvalidArgumentError
        ):  # not readable here
            a, b = self.to_numpy(one), self.to_numpy(other)
            if (a.shape, a.dtype) == (b.shape, b.dtype):
                if a.dtype.hasobject:
                    return bool(a.tolist() == b.tolist())
                return a.tobytes() == b.tobytes()
        return False

    def describe(self, value: Any) -> tuple[Shape, DType]:
        """Return a tensor's shape and stored dtype, if possible without reading it."""
        if hasattr(value, "dtype_name"):
            return value.shape, dtypes.resolve(value.dtype_name)
        # If this fails, the conversion below finds the answer or raises a clearer error.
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
        """Plan to read the tensor `name`, or the box that `piece` covers, into the target."""
        raise InvalidArgumentError(
            f"a value of type {type(target).__name__} cannot be filled in place; "
            "give a NumPy array, a PyTorch tensor or a JAX array, or use like="
        )

    def announce_fill(self, target: Any) -> None:
        """Tell the framework that the target's memory is about to be written."""

    def back_up(self, target: Any) -> Undo:
        """Copy a target's values, and return the function that restores them."""
        raise NotImplementedError

    def build(self, restore: Restore, saved: Cursor, like: Any) -> Thunk:
        if adapted := self.build_adapted(restore, saved, like):
            return adapted
        name = self.consume_array(restore, saved, like)
        if name is None or 0 in getattr(like, "shape", (0,)):  # an empty example accepts any value
            return restore.new(saved)
        return restore.reads.array(name)

    def needs_adapting(self, restore: Restore, saved: Cursor, like: Any) -> bool:
        """Return whether the tensor at a cursor is to be cast or resized to match `like`."""
        rules = restore.rules
        if not (rules.options.cast or rules.resizable) or (name := saved.tensor) is None:
            return False
        has_elements = 0 not in getattr(like, "shape", (0,))
        return has_elements and rules.adapts(
            name, restore.reads.describe(name), self.describe(like)
        )

    def build_adapted(self, restore: Restore, saved: Cursor, like: Any) -> Thunk | None:
        """Plan a copy of `like` that is filled with the stored values, if those need adapting."""
        if not self.needs_adapting(restore, saved, like):
            return None
        restore.consume([name := saved.tensor or ""])
        self.fill(restore, name, new := self.copy(like, restore.copy), None)
        return lambda: new

    def consume_array(self, restore: Restore, saved: Cursor, like: Any) -> str | None:
        """Consume the saved array that replaces `like`, and return its name, or None if none does.

        Any difference from `like` is recorded as a soft mismatch.
        """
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
        """Record a soft mismatch if shape or dtype differ, and watch the memory of `like`."""
        stored, own, memory = restore.reads.describe(name), self.describe(like), self.memory(like)
        checksum = functools.partial(self.checksum, like)
        if stored != own:
            restore.soft_mismatches.found.append(restore.rules.mismatch(name, stored, own))
        if memory and stored == own:
            restore.record_object_memory(name, memory, checksum)
        elif memory and stored[0] == own[0]:  # copying into it would cast
            restore.changes.guarded[name] = checksum


class Registry:
    """Finds the handler for a live value, or for a saved node."""

    def __init__(self, handlers: Sequence[Handler], fallback: TensorHandler) -> None:
        """Index the handlers. `fallback` gets all other values, and raises once they are used."""
        self._handlers, self._fallback = handlers, fallback
        self._by_type = {kind: one for one in handlers for kind in one.types}
        self._by_tag = {tag: one for one in handlers for tag in one.tags}
        self._supported: set[Handler] = set()

    def for_value(self, value: Any) -> Handler:
        return self._by_type.get(type(value)) or self._first(self._handlers, value)

    def for_tensor(self, value: Any) -> TensorHandler:
        """Return the handler that converts a value to one array."""
        handler = self.for_value(value)
        return handler if isinstance(handler, TensorHandler) else self._fallback

    def after(self, handler: Handler, value: Any) -> Handler:
        """Return the handler that a value would get if `handler` did not accept it."""
        return self._first(self._handlers[self._handlers.index(handler) + 1 :], value)

    def for_leaf_type(self, leaf_type: LeafType) -> Handler:
        return self._by_tag[leaf_types.tag_of(leaf_type)]

    def _first(self, handlers: Sequence[Handler], value: Any) -> Handler:
        for handler in handlers:
            if handler.accepts(value):
                if handler not in self._supported:
                    self._require_supported(handler)
                return handler
        return self._fallback

    def _require_supported(self, handler: Handler) -> None:
        for package in handler.packages:
            require_supported(package)
        self._supported.add(handler)


def is_tensor(value: Any) -> bool:
    """Return whether a value is an array of any framework, by the protocols that it supports."""
    return hasattr(value, "__array__") or hasattr(value, "__dlpack__")


def hash_keys(count: int, dtype: np.dtype[Any]) -> Array:
    """Return random integers for `digest_on_device`, which are the same in every process."""
    return np.random.PCG64(0).random_raw(count).astype(dtype)


def export_to_numpy(value: Any) -> Array:
    """Convert any object with `__array__` or `__dlpack__` to a NumPy array."""
    if not hasattr(value, "__array__"):
        return _from_dlpack(value)
    try:
        return np.asarray(value)
    except TypeError:  # PyTorch raises this for dtypes that NumPy lacks
        if not hasattr(value, "__dlpack__"):
            raise
        return _from_dlpack(value)


class _CapsuleWrapper:
    """Passes an existing DLPack capsule to `np.from_dlpack`, which wants an exporter."""

    def __init__(self, capsule: object) -> None:
        self._capsule = capsule

    def __dlpack__(self, **_: object) -> Any:
        return self._capsule


def _from_dlpack(value: Any) -> Array:
    """Import a CPU tensor through DLPack, even with a dtype that NumPy cannot import."""
    if value.__dlpack_device__()[0] not in _DLPACK_CPU_DEVICES:
        raise ValueError("it is not in CPU memory; move it there first")
    capsule = value.__dlpack__()
    name = _DLPACK_TYPES_BEYOND_NUMPY.get(dlpack_type_code(capsule))
    if name:
        relabel_as_unsigned(capsule)
    array = np.from_dlpack(_CapsuleWrapper(capsule))
    return array.view(dtypes.BY_NAME[name].numpy) if name else array
