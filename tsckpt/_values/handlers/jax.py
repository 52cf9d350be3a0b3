"""Handlers for JAX arrays and pytree nodes. A restore replaces both, and changes neither."""

import functools
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tsckpt._core import casts, dtypes
from tsckpt._core.dtypes import DType
from tsckpt._core.errors import DataLossError, InvalidArgumentError, error_context
from tsckpt._core.slices import Box, Shape, shape_of, view, whole_box
from tsckpt._core.types import Array
from tsckpt._values import leaf_types
from tsckpt._values.adaptation import Fit
from tsckpt._values.building import Builder
from tsckpt._values.handlers.base import (
    Container,
    Flat,
    Handler,
    LocalShards,
    TensorHandler,
    Wrapper,
    hash_keys,
    is_tensor,
)
from tsckpt._values.handlers.numpy_arrays import new_array
from tsckpt._values.handlers.records import RecordHandler
from tsckpt._values.leaf_types import LeafType
from tsckpt._values.read_queue import Thunk
from tsckpt._values.restoring import Restore
from tsckpt._values.saved import Cursor
from tsckpt._values.tree_spec import Branch, Constant, Leaf

_KINDS_FOR_NUMBERS = {"bool": "b", "int": "iu", "float": "f"}  # leaf type -> dtype kinds
_MIN_HASHED_BYTES = 1 << 20  # a smaller array is downloaded, which is quicker than compiling for it
_HASHED_WORDS = 1 << 16  # in a block
_HASH_COUNT = 8  # of each block; any one misses a difference by a chance of at most 2**-17


class JaxArrays(TensorHandler):
    """Handles arrays, typed random keys, and the `ShapeDtypeStruct`s that stand for them."""

    tags = (leaf_types.JAX, leaf_types.tag_of(leaf_types.WEAK_JAX), leaf_types.KEY)
    packages = ("jax",)

    def accepts(self, value: Any) -> bool:
        jax = sys.modules.get("jax")
        return jax is not None and isinstance(value, jax.Array | jax.ShapeDtypeStruct)

    def flatten(self, value: Any) -> Flat:
        is_array = isinstance(value, sys.modules["jax"].Array)
        return _local_shards(value) if is_array else super().flatten(value)

    def digest_on_device(self, value: Any) -> bytes | None:
        is_plain = value.dtype.kind not in "bc" and _bits_of(value.dtype) >= 8
        is_large = value.nbytes >= _MIN_HASHED_BYTES and _is_on_accelerator(value)
        if not (is_plain and is_large and value.is_fully_replicated):
            return None
        return np.asarray(_block_hasher()(value.addressable_data(0))).tobytes()

    def describe(self, value: Any) -> tuple[Shape, DType]:
        return super().describe(_stored_like(value))

    def match(self, restore: Restore, saved: Cursor, template: Any) -> Thunk | None:
        if not isinstance(node := saved.node, Leaf):
            return super().match(restore, saved, template)
        restore.require_unique_path(saved)
        restore.has_new_values = True
        return self._like(restore, saved, node.leaf_type, template)

    def build(self, restore: Restore, saved: Cursor, like: Any) -> Thunk:
        if isinstance(node := saved.node, Constant) and isinstance(node.value, np.ndarray):
            restore.consume(saved.values())
            return self.new(restore, saved, leaf_types.JAX)
        if isinstance(node, Leaf) and (
            _is_number_for(node.leaf_type, like) or self.needs_adapting(restore, saved, like)
        ):
            return self._like(restore, saved, node.leaf_type, like)
        if (name := self.consume_array(restore, saved, like)) is None or not isinstance(node, Leaf):
            return restore.new(saved)
        if restore.reads.describe(name) == self.describe(like):
            return self._like(restore, saved, node.leaf_type, like)
        return self.new(restore, saved, node.leaf_type)

    def new(self, builder: Builder, saved: Cursor, leaf_type: LeafType) -> Thunk:
        if sys.modules.get("jax") is None:
            return new_array(builder, saved)
        impl = _saved_key_impl(leaf_type)
        path, name = builder.reads.path, saved.tensor

        def convert(array: Array) -> Any:
            try:
                return _from_numpy(array, impl, leaf_type == leaf_types.WEAK_JAX)
            except (TypeError, ValueError) as error:
                reason = f"JAX does not take it as {leaf_type!r:.100}: {error}"
                raise DataLossError(reason, path=path, tensor=name) from None

        return new_array(builder, saved, convert)

    def _like(self, restore: Restore, saved: Cursor, leaf_type: LeafType, template: Any) -> Thunk:
        """Plan an array with the template's sharding, reading only this process's shards."""
        reads, name, assembler = restore.reads, saved.tensor or "", _ArrayAssembler(template)
        restore.consume([name])
        dtype, is_number = assembler.stored.dtype, _is_number_for(leaf_type, template)
        fit = Fit(None) if is_number else restore.fit(name, *self.describe(template))
        if not fit.is_covered and (
            _is_key(template) or not hasattr(template, "addressable_shards")
        ):
            raise InvalidArgumentError(
                "it has no values for what lies beyond the stored shape; give an initialised array"
            )
        impl = _saved_key_impl(leaf_type)
        if impl is not None and _is_key(template) and impl != (own := _key_impl(template)):
            raise InvalidArgumentError(f"it is a key of {impl!r}, but into has one of {own!r}")

        def put(box: Box, array: Array) -> None:
            with error_context(reads.path, name):
                if is_number:
                    array = _number_as(dtype, array)
                elif array.dtype != dtype:
                    array = casts.cast(array, reads.describe(name)[1], dtypes.resolve(dtype))
                assembler.put(box, array)

        for box in assembler.devices_by_box:
            limits = zip(box, fit.box or box, strict=True)
            common = tuple(range(min(a.start, b.stop), min(a.stop, b.stop)) for a, b in limits)
            reads.read(name, common, functools.partial(put, box))
        is_weak = leaf_type == leaf_types.WEAK_JAX if saved.tree.is_recorded else template.weak_type
        return functools.partial(assembler.finish, is_weak=is_number or is_weak)


def _is_number_for(leaf_type: LeafType, template: Any) -> bool:
    """Return whether a Python number was saved where the template has a scalar array.

    That is common, since `jit` turns a step counter into an array.
    """
    kinds = _KINDS_FOR_NUMBERS.get(str(leaf_type), "")
    return not template.shape and bool(kinds) and getattr(template.dtype, "kind", "?") in kinds


def _number_as(dtype: np.dtype[Any], number: Array) -> Array:
    """Cast a number to the template's dtype. Raises if an integer does not fit."""
    if dtype.kind != "f" and number.astype(dtype) != number:
        raise InvalidArgumentError(f"into has {dtype}, which cannot hold {number}")
    return number.astype(dtype)


def _is_key(template: Any) -> bool:
    """Return whether an array or its template is a typed random key."""
    jax = sys.modules["jax"]
    return bool(jax.dtypes.issubdtype(template.dtype, jax.dtypes.prng_key))


def _local_shards(array: Any) -> LocalShards:
    """Return the shards of an array that this process holds, or the whole array."""
    jax = sys.modules["jax"]
    if isinstance(array, jax.core.Tracer):
        raise InvalidArgumentError("it is being traced; save it outside of jit")
    if array.is_deleted():
        raise InvalidArgumentError("it has been deleted, as a donated argument is")
    if _is_key(array):
        bits = _local_shards(jax.random.key_data(array))
        return bits._replace(leaf_type=leaf_types.KEY + _key_impl(array))
    leaf_type = leaf_types.WEAK_JAX if array.weak_type else leaf_types.JAX
    if array.is_fully_addressable and (array.is_fully_replicated or not _can_be_sliced(array)):
        return LocalShards([(None, array)], leaf_type=leaf_type)
    shards = {_box(shard.index, array.shape): shard.data for shard in array.addressable_shards}
    arrays = [(tuple(axis.start for axis in box), data) for box, data in shards.items()]
    return LocalShards(list(arrays), array.shape, leaf_type)


def _can_be_sliced(array: Any) -> bool:
    """Return whether TensorFlow can read this dtype from slices.

    If not, the array is saved whole, provided that one process holds all of it.
    """
    dtype = dtypes.from_numpy(array.dtype)
    return dtype is not None and dtype.tensorflow_joins


def _is_on_accelerator(array: Any) -> bool:
    return any(device.platform != "cpu" for device in array.devices())


def _bits_of(dtype: np.dtype[Any]) -> int:
    numbers = sys.modules["jax"].numpy
    is_float = numbers.issubdtype(dtype, numbers.floating)
    return int((numbers.finfo if is_float else numbers.iinfo)(dtype).bits)


@functools.cache
def _block_hasher() -> Any:
    """Return a compiled function that hashes each block of an array.

    This is multilinear hashing: the sum of each 16-bit word times a random 32-bit key, since JAX
    may lack wider integers. As in UMAC, each hash uses the last one's keys shifted by one.
    """
    jax, keys = sys.modules["jax"], hash_keys(_HASHED_WORDS + _HASH_COUNT, np.dtype(np.uint32))

    def hash_blocks(array: Any) -> Any:
        word = np.uint8 if array.dtype.itemsize == 1 else np.uint16
        words = jax.lax.bitcast_convert_type(array, word).reshape(-1)
        blocks = jax.numpy.pad(words, (0, -words.size % _HASHED_WORDS)).reshape(-1, _HASHED_WORDS)
        shifted = (keys[shift : shift + _HASHED_WORDS] for shift in range(_HASH_COUNT))
        return jax.numpy.stack([(blocks * row).sum(1, np.uint32) for row in shifted])

    return jax.jit(hash_blocks)


def _saved_key_impl(leaf_type: LeafType) -> str | None:
    """Return the PRNG implementation that a leaf type records, or None if it is no key's."""
    is_key = leaf_types.tag_of(leaf_type) == leaf_types.KEY
    return str(leaf_type).removeprefix(leaf_types.KEY) if is_key else None


def _key_impl(key: Any) -> str:
    """Return the name of the PRNG implementation of a key or its template."""
    jax, found = sys.modules["jax"], []
    jax.eval_shape(lambda traced: found.append(jax.random.key_impl(traced)), _abstract(key))
    return str(found[0])


def _stored_like(template: Any) -> Any:
    """Return a template for the tensor that is stored, which for a key is its raw bits."""
    jax = sys.modules["jax"]
    return (
        jax.eval_shape(jax.random.key_data, _abstract(template)) if _is_key(template) else template
    )


def _abstract(template: Any) -> Any:
    return sys.modules["jax"].ShapeDtypeStruct(template.shape, template.dtype)


def _box(index: tuple[slice, ...], shape: Shape) -> Box:
    """Convert a shard's index to a box. A key's raw bits have more axes than its index."""
    whole = whole_box(shape)
    return (*(axis[part] for axis, part in zip(whole, index, strict=False)), *whole[len(index) :])


class _ArrayAssembler:
    """Assembles a new array like a template, from the boxes that the local devices need."""

    def __init__(self, template: Any) -> None:
        self._jax: Any = sys.modules["jax"]
        self._template, self.stored = template, _stored_like(template)
        self._sharding = self._sharding_of(template)
        self._shards: list[Any] = []
        self.devices_by_box: dict[Box, list[Any]] = defaultdict(list)
        if self._sharding is None:
            self.devices_by_box[whole_box(self.stored.shape)] = [None]
        else:
            indices = self._sharding.addressable_devices_indices_map(template.shape)
            for device, index in indices.items():
                self.devices_by_box[_box(index, self.stored.shape)].append(device)

    def _sharding_of(self, template: Any) -> Any:
        """Return the sharding, or None for an uncommitted array that `jit` may still move."""
        sharding, shardings = template.sharding, self._jax.sharding
        if isinstance(getattr(sharding, "mesh", None), shardings.AbstractMesh):
            mesh = shardings.get_mesh()
            return None if mesh.empty else shardings.NamedSharding(mesh, sharding.spec)
        is_loose = sharding is None or len(sharding.device_set) == 1
        return None if is_loose and not getattr(template, "committed", sharding) else sharding

    def put(self, box: Box, array: Array) -> None:
        """Copy a box to each device that needs it. What `array` lacks comes from the template."""
        jax = self._jax
        if array.shape != shape_of(box):
            shards = self._template.addressable_shards
            own = next(one for one in shards if _box(one.index, self.stored.shape) == box)
            start, array = array, np.array(own.data)
            view(array, whole_box(start.shape))[...] = start
        if jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
            raise InvalidArgumentError(f"JAX would cast its {array.dtype}; set jax_enable_x64")
        for device in self.devices_by_box[box]:
            target = device and jax.sharding.SingleDeviceSharding(
                device, memory_kind=self._sharding.memory_kind
            )
            self._shards.append(jax.device_put(array, target))

    def finish(self, is_weak: bool) -> Any:
        """Return the array, once every box in `devices_by_box` has been `put`."""
        jax, sharding = self._jax, self._sharding
        array = self._shards[0] if self._shards else None
        if sharding is not None:
            array = jax.make_array_from_single_device_arrays(
                self.stored.shape, sharding, self._shards, dtype=self.stored.dtype
            )
        if _is_key(self._template):
            return jax.random.wrap_key_data(array, impl=_key_impl(self._template))
        return _weakened(array) if is_weak else array


def _from_numpy(array: Array, impl: str | None, is_weak: bool) -> Any:
    """Put an array on the default device, or return it as it is if JAX would change its dtype."""
    jax = sys.modules["jax"]
    if jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
        return array
    if impl:
        return jax.random.wrap_key_data(array, impl=impl)
    return _weakened(jax.device_put(array)) if is_weak else jax.device_put(array)


def _weakened(array: Any) -> Any:
    """Return the same values, weakly typed. No public function does that for a whole array."""
    convert = sys.modules["jax"].lax.convert_element_type_p
    return convert.bind(array, new_dtype=array.dtype, weak_type=True, sharding=None)


class JaxVariables(Handler):
    """Handles pytree nodes that stand for the one value they hold, such as Flax NNX variables."""

    packages = ("jax", "flax")

    def accepts(self, value: Any) -> bool:
        is_variable = isinstance(value, getattr(sys.modules.get("flax.nnx"), "Variable", ()))
        return _is_node(value) and (is_variable or is_tensor(value)) and len(_split(value)[0]) == 1

    def unpack(self, value: Any) -> Wrapper:
        ((_, inner),), definition = _split(value)
        return Wrapper(inner, lambda new: definition.unflatten([new]))

    def match(self, restore: Restore, saved: Cursor, template: Any) -> Thunk | None:
        return self._plan(restore, restore.match, saved, template)

    def build(self, restore: Restore, saved: Cursor, like: Any) -> Thunk:
        return self._plan(restore, restore.build, saved, like) or (lambda: like)

    def _plan(
        self,
        restore: Restore,
        step: Callable[[Cursor, Any], Thunk | None],
        saved: Cursor,
        variable: Any,
    ) -> Thunk | None:
        """Plan the inner value with `step`.

        A variable that occurs twice is still shared afterwards.
        """
        key, wrapper = ("variable", id(variable)), self.unpack(variable)
        keys = list(saved.branch.children) if saved.branch else []
        if keys in (["value"], ["raw_value"]) and not _is_node(wrapper.inner):
            saved = saved.child(keys[0])  # Orbax stores a variable as a container
        if saved.node is not None and restore.earlier_occurrence(saved, variable):
            return restore.tied.get(key)
        if new := step(saved, wrapper.inner):
            restore.tied[key] = functools.cache(lambda: wrapper.rebuild(new()))
        return restore.tied.get(key)


class JaxNodes(RecordHandler):
    """Handles classes registered as pytree nodes. Their static data comes from the template."""

    packages = ("jax", "flax")

    def accepts(self, value: Any) -> bool:
        is_builtin = isinstance(value, dict | list | tuple | deque)
        if not _is_node(value) or is_tensor(value) or is_builtin:
            return False
        # If JAX keys a mapping by position, leave it to `Mappings`, which gives better names.
        keyed = sys.modules["jax.tree_util"].DictKey
        return not isinstance(value, Mapping) or all(
            isinstance(e, keyed) for e, _ in _split(value)[0]
        )

    def branch(self, value: Any) -> Branch:
        return Branch()

    def children(self, value: Any) -> dict[Any, Any]:
        pairs = _split(value)[0]
        children = {_key_of(entry): child for entry, child in pairs}
        if len(children) < len(pairs):
            raise InvalidArgumentError(f"two children of this {type(value).__name__} have one key")
        return children

    def rebuild(self, old: Any, children: dict[Any, Any]) -> Any:
        return _split(old)[1].unflatten(children.values())

    def container(self, value: Any) -> Container:
        return super().container(value)._replace(is_jax_node=True)

    def update(self, restore: Restore, template: Any, new: Any) -> Any:
        return new


def _is_node(value: Any) -> bool:
    trees = sys.modules.get("jax.tree_util")
    return trees is not None and not trees.all_leaves([value])


def _split(node: Any) -> tuple[list[tuple[Any, Any]], Any]:
    """Return a node's children, each with its JAX key, and the treedef that rebuilds the node."""
    trees = sys.modules["jax.tree_util"]
    children, definition = trees.tree_flatten_with_path(node, lambda child: child is not node)
    return [(entry, child) for (entry,), child in children], definition


def _key_of(entry: Any) -> Any:
    """Return the plain key in a JAX key entry. Beside JAX's four types, a class may use any."""
    field = next((name for name in ("name", "key", "idx") if hasattr(entry, name)), None)
    return getattr(entry, field) if field else str(entry)
