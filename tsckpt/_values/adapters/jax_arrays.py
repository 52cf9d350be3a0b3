"""JAX's arrays, which may be sharded over devices and processes, and its typed random keys."""

import sys
from collections import defaultdict
from typing import Any

from tsckpt._core import dtypes
from tsckpt._core.errors import InvalidArgumentError
from tsckpt._core.slices import Box, Shape, whole_box
from tsckpt._core.types import Array
from tsckpt._values import leaf_types
from tsckpt._values.adapters.local import Local


def is_key(template: Any) -> bool:
    jax = sys.modules["jax"]
    return bool(jax.dtypes.issubdtype(template.dtype, jax.dtypes.prng_key))


def localise(array: Any) -> Local:
    jax = sys.modules["jax"]
    if isinstance(array, jax.core.Tracer):
        raise InvalidArgumentError("it is being traced; save it outside of jit")
    if array.is_deleted():
        raise InvalidArgumentError("it has been deleted, as a donated argument is")
    if is_key(array):
        return localise(jax.random.key_data(array))._replace(
            leaf_type=leaf_types.KEY + generator_of(array)
        )
    leaf_type = leaf_types.WEAK_JAX if array.weak_type else leaf_types.JAX
    if array.is_fully_addressable and (array.is_fully_replicated or not _can_be_sliced(array)):
        return Local([(None, array)], leaf_type=leaf_type)
    shards = {_box(shard.index, array.shape): shard.data for shard in array.addressable_shards}
    arrays = [(tuple(axis.start for axis in box), data) for box, data in shards.items()]
    return Local(list(arrays), array.shape, leaf_type)


def _can_be_sliced(array: Any) -> bool:
    """So that TensorFlow can read it. If no process holds all of it, there is no choice."""
    dtype = dtypes.from_numpy(array.dtype)
    return dtype is not None and dtype.tensorflow_joins


def generator_of(key: Any) -> str:
    """For a key or its template."""
    jax, found = sys.modules["jax"], []
    jax.eval_shape(lambda traced: found.append(jax.random.key_impl(traced)), _bare(key))
    return str(found[0])


def stored_like(template: Any) -> Any:
    """A template for the tensor that is stored for it, which for a key is that of its bits."""
    jax = sys.modules["jax"]
    return jax.eval_shape(jax.random.key_data, _bare(template)) if is_key(template) else template


def _bare(template: Any) -> Any:
    return sys.modules["jax"].ShapeDtypeStruct(template.shape, template.dtype)


def _box(index: tuple[slice, ...], shape: Shape) -> Box:
    """The bits of a key have more axes than its index."""
    whole = whole_box(shape)
    return (*(axis[part] for axis, part in zip(whole, index, strict=False)), *whole[len(index) :])


class Assembly:
    """A new array like a template, which is put together from the boxes that its devices need."""

    def __init__(self, template: Any) -> None:
        self._jax: Any = sys.modules["jax"]
        self._template, self.stored = template, stored_like(template)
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
        """None if it is not committed to any device, so that `jit` may still move it."""
        sharding, shardings = template.sharding, self._jax.sharding
        if isinstance(getattr(sharding, "mesh", None), shardings.AbstractMesh):
            mesh = shardings.get_mesh()
            return None if mesh.empty else shardings.NamedSharding(mesh, sharding.spec)
        is_loose = sharding is None or len(sharding.device_set) == 1
        return None if is_loose and not getattr(template, "committed", sharding) else sharding

    def put(self, box: Box, array: Array) -> None:
        jax = self._jax
        if jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
            raise InvalidArgumentError(f"JAX would cast its {array.dtype}; set jax_enable_x64")
        for device in self.devices_by_box[box]:
            place = device and jax.sharding.SingleDeviceSharding(
                device, memory_kind=self._sharding.memory_kind
            )
            self._shards.append(jax.device_put(array, place))

    def finish(self, is_weak: bool) -> Any:
        jax, sharding = self._jax, self._sharding
        array = self._shards[0] if self._shards else None
        if sharding is not None:
            array = jax.make_array_from_single_device_arrays(
                self.stored.shape, sharding, self._shards, dtype=self.stored.dtype
            )
        if is_key(self._template):
            return jax.random.wrap_key_data(array, impl=generator_of(self._template))
        return _weakened(array) if is_weak else array


def from_numpy(array: Array, generator: str | None, is_weak: bool) -> Any:
    """On the default device, or left as it is if JAX would change its dtype."""
    jax = sys.modules["jax"]
    if jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
        return array
    if generator:
        return jax.random.wrap_key_data(array, impl=generator)
    return _weakened(jax.device_put(array)) if is_weak else jax.device_put(array)


def _weakened(array: Any) -> Any:
    """Return the same values, weakly typed. No public function does that for a whole array."""
    convert = sys.modules["jax"].lax.convert_element_type_p
    return convert.bind(array, new_dtype=array.dtype, weak_type=True, sharding=None)
