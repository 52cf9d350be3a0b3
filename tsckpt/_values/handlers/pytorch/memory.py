"""Finds where a PyTorch tensor's memory is, and views it as a NumPy array if it is on the host."""

import contextlib
import functools
import sys
import weakref
from collections.abc import Hashable
from typing import Any

import numpy as np

from tsckpt._core import dtypes
from tsckpt._core.dtypes import DType
from tsckpt._core.errors import InvalidArgumentError, UnimplementedError
from tsckpt._core.types import Array
from tsckpt._kernels.arrays._buffer import OwnedMemory, prefer_huge_pages
from tsckpt._values import leaf_types
from tsckpt._values.handlers.base import LocalShards, export_to_numpy
from tsckpt._values.handlers.pytorch.dtensors import shard_of
from tsckpt._values.read_queue import Memory

_MAX_COPIED_BYTES = 16 << 10  # a smaller tensor is copied, which is quicker than guarding it
_DEVICES_WITHOUT_ADDRESSES = ("lazy", "xla")
_BACKENDS = {"lazy": "torch._lazy.ts_backend", "xla": "torch_xla"}  # with no `torch.<device>`


# Tensors as NumPy arrays.


def is_torch_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_sparse(tensor: Any) -> bool:
    if type(tensor).__name__ == "ShardedTensor":  # the first question that any tensor is asked
        raise InvalidArgumentError(
            "a ShardedTensor is not supported; use FSDP1's full state dict, or DTensors"
        )
    layout = tensor.layout
    return layout is not sys.modules["torch"].strided and "sparse" in str(layout)


def is_on_host(tensor: Any) -> bool:
    return bool(tensor.is_cpu)


def is_host(device: Any) -> bool:
    return bool(sys.modules["torch"].device(device).type == "cpu")


def is_uninitialised(tensor: Any) -> bool:
    """Return whether a tensor is a parameter or buffer of a lazy module that has not run yet."""
    return isinstance(tensor, sys.modules["torch"].nn.parameter.UninitializedTensorMixin)


def to_numpy(value: Any) -> Array:
    """Return a tensor's elements for reading, as a view where possible.

    PyTorch does not export a tensor that requires gradients or is lazily conjugated or negated, so
    those are resolved first.
    """
    if not why_not_plain(value):
        require_storage(value)  # before anything reads it
        if _numpy_dtype(value.dtype) is not None:
            if not value.is_cpu or value.is_conj() or value.is_neg():
                return view(value.cpu().resolve_conj().resolve_neg())
            if value.nbytes <= _MAX_COPIED_BYTES and value.untyped_storage().resizable():
                return _view(value, address_of(value), None).copy()
            guard = _guard_storage(value)
            return _view(value, address_of(value), guard)
    return export_to_numpy(value.detach().resolve_conj().resolve_neg())


def from_numpy(array: Array, device: Any = "cpu") -> Any:
    """Convert a C-ordered array to a tensor, or return the array if PyTorch lacks its dtype.

    On the CPU, the tensor shares the array's memory.
    """
    torch = sys.modules["torch"]
    if (dtype := dtype_for(array.dtype)) is None:
        return array
    if not array.size:
        return empty(array.shape, array.dtype, device)
    tensor = torch.from_numpy(array.reshape(-1).view(np.uint8)).view(dtype).reshape(array.shape)
    return tensor if device == "cpu" else tensor.to(device)


def assign(target: Any, source: Any) -> None:
    """Copy `source` into `target`, even if that is a parameter or an inference tensor."""
    with sys.modules["torch"].inference_mode():
        target.copy_(source)


def empty(shape: tuple[int, ...], dtype: np.dtype[Any], device: Any) -> Any:
    return sys.modules["torch"].empty(shape, dtype=dtype_for(dtype), device=device)


def empty_like(tensor: Any, dtype: np.dtype[Any]) -> Any:
    return sys.modules["torch"].empty_like(tensor, dtype=dtype_for(dtype))


def empty_on(device: Any, like: Any) -> Any:
    """Allocate a tensor with the shape, dtype, strides and sharding of `like` on another device."""
    torch = sys.modules["torch"]
    if (
        type(like) is torch.Tensor and like.is_contiguous()
    ):  # on `meta`, `empty_like` runs in Python
        tensor = torch.empty(like.shape, dtype=like.dtype, device=device)
    else:
        tensor = torch.empty_like(like, device=device)
    if (local := getattr(tensor, "_local_tensor", tensor)).is_cpu and not why_not_plain(local):
        prefer_huge_pages(local.data_ptr(), local.nbytes)
    return tensor


@functools.cache
def dtype_for(dtype: np.dtype[Any]) -> Any:
    """Return PyTorch's dtype for a NumPy dtype.

    That is None for strings, and for TensorFlow's quantized types, which have no scale.
    """
    torch = sys.modules["torch"]
    found = None if dtype.names else getattr(torch, dtype.name, None)
    return found if isinstance(found, torch.dtype) else None


@functools.cache
def _numpy_dtype(dtype: Any) -> np.dtype[Any] | None:
    try:
        return dtypes.resolve(dtype).numpy
    except UnimplementedError:
        return None


def dtype_of(tensor: Any) -> DType:
    """Return the dtype that a tensor is stored with, or raise if there is none."""
    if _numpy_dtype(tensor.dtype) is None:
        raise InvalidArgumentError(f"{tensor.dtype} is not a dtype that a checkpoint can hold")
    return dtypes.resolve(tensor.dtype)


def require_fillable(tensor: Any) -> None:
    """Raise unless a checkpoint's data can be read directly into the tensor."""
    if obstacle := _why_not_fillable(tensor):
        raise InvalidArgumentError(f"this tensor cannot be filled in place, since it {obstacle}")
    if _numpy_dtype(tensor.dtype) is None:
        dtype_of(tensor)


def memory_of(tensor: Any) -> Memory | None:
    """Return the location of a tensor's elements, or None if it has none that can be addressed."""
    dtype = _numpy_dtype(tensor.dtype)
    if (
        dtype is None
        or why_not_plain(tensor)
        or not tensor.numel()
        or not (address := address_of(tensor))
    ):
        return None
    strides = tuple(step * dtype.itemsize for step in tensor.stride())
    return Memory(str(tensor.device), address, tuple(tensor.shape), strides, dtype)


def address_of(tensor: Any) -> int:
    """Return `data_ptr()`, or 0 if there is none, without copying a copy-on-write storage."""
    if not tensor.is_cpu:
        return 0 if tensor.device.type in _DEVICES_WITHOUT_ADDRESSES else int(tensor.data_ptr())
    start = _storage_address(tensor)
    return start and start + tensor.storage_offset() * tensor.element_size()


def require_storage(tensor: Any) -> None:
    if _has_lost_its_storage(tensor):
        raise InvalidArgumentError(
            "this tensor has lost its storage, as sharded training's do; gather it first"
        )


def freeze_storage(value: Any) -> None:
    """Stop a CPU tensor's storage from ever being resized, which would leave a view dangling."""
    if not why_not_plain(value) and is_on_host(value):
        _as_bytes(value.untyped_storage()).numpy()


def view(value: Any) -> Array:
    """Return a writable NumPy view of a CPU tensor.

    `Tensor.numpy()` lacks bfloat16, and would stop the storage from being resized.
    """
    return _view(value, value.data_ptr(), None)


def _view(value: Any, address: int, guard: object) -> Array:
    dtype = _numpy_dtype(value.dtype)
    assert dtype is not None
    if not value.numel():
        return np.empty(value.shape, dtype)
    strides = None if value.is_contiguous() else [n * dtype.itemsize for n in value.stride()]
    memory: Any = OwnedMemory(address, _span_of(value), (value.untyped_storage(), guard))
    return np.ndarray(value.shape, dtype, memory, 0, strides)


def _why_not_fillable(value: Any) -> str | None:
    """Return the reason that a tensor cannot be filled in place, or None if it can."""
    if reason := why_not_plain(value):
        return reason
    if value.is_conj() or value.is_neg():
        return "is a conjugated or negated view"
    return "has lost its storage" if _has_lost_its_storage(value) else None


def why_not_plain(value: Any) -> str | None:
    """Return the reason that a tensor is not a plain strided view of its storage, or None."""
    torch = sys.modules["torch"]
    if is_uninitialised(value):
        return "has not been initialised"
    if value.is_meta:
        return "is on the device meta, which has no memory"
    if value.layout is not torch.strided or value.is_nested or value.is_quantized:
        return "is nested or quantized, or has no strides"
    if type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return f"is a {type(value).__name__}, which keeps its values elsewhere"
    return None


def _has_lost_its_storage(value: Any) -> bool:
    """Return whether a tensor's storage was freed, or shrunk below what the tensor spans."""
    if not value.is_cpu and value.device.type in _DEVICES_WITHOUT_ADDRESSES:
        return False
    if not value.numel():
        return False
    needed = value.storage_offset() * value.element_size() + _span_of(value)
    return value.untyped_storage().nbytes() < needed or not _storage_address(value)


def _span_of(value: Any) -> int:
    """Return the bytes from a tensor's first element to the end of its last. It must have some."""
    if value.is_contiguous():
        return int(value.nbytes)
    reach = sum((n - 1) * step for n, step in zip(value.shape, value.stride(), strict=True))
    return int((1 + reach) * value.element_size())


# Keeping a storage alive during a save.


class _StorageGuard:
    """Keeps a CPU tensor's memory valid during a save, even if the program frees its storage.

    Offloading and sharded training may call `untyped_storage().resize_(0)` at any time. A
    copy-on-write clone shares the memory and outlives that, and the storage stays resizable. When
    the guard is deleted, the storage becomes an ordinary one again.
    """

    def __init__(self, tensor: Any, address: int) -> None:
        self._torch, self._address, self._clone = sys.modules["torch"], address, None
        self._tensor = tensor.detach()  # keeps this storage, even if the original gets another
        self._clone = self._torch._lazy_clone(self._tensor)

    def __del__(self) -> None:
        if self._clone is None:
            return
        self._clone, storage = None, self._tensor.untyped_storage()
        # A storage that is resized while it is copy-on-write keeps that flag, and then fails at
        # every write (PyTorch 2.13). Cloning it again repairs that, though the call raises.
        if self._torch._C._data_address(self._tensor) != self._address:
            with contextlib.suppress(RuntimeError):
                self._torch._lazy_clone(_as_bytes(storage))
        storage.data_ptr()  # clears the flag; with no clone left, that copies nothing


# Views of one storage share a guard, since releasing one of two would copy the memory.
_guards: weakref.WeakValueDictionary[tuple[int, int], _StorageGuard] = weakref.WeakValueDictionary()


def _guard_storage(tensor: Any) -> object:
    """Return an object that keeps a tensor's current memory valid, or None if none is needed."""
    storage = tensor.untyped_storage()
    if not storage.resizable() or not (address := _storage_address(tensor)):
        return None
    if (found := _guards.get(key := (storage._cdata, address))) is None:
        with contextlib.suppress(RuntimeError):  # shared memory cannot be cloned lazily
            found = _guards[key] = _StorageGuard(tensor, address)
    return found


def _storage_address(tensor: Any) -> int:
    """Return the address of a tensor's storage. `data_ptr()` would copy a guarded storage."""
    return int(sys.modules["torch"]._C._data_address(tensor))


def _as_bytes(storage: Any) -> Any:
    """Return a uint8 tensor that views a whole storage."""
    torch = sys.modules["torch"]
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)


# The device that a tensor is on.


def is_on_accelerator(value: Any) -> bool:
    return is_torch_tensor(value) and not is_on_host(value) and not why_not_plain(value)


def leaf_type_of(tensor: Any) -> str:
    """Return the leaf type that records a tensor's device.

    The current device is recorded without its index, so each rank loads the tensor onto its own.
    """
    if tensor.is_cpu:
        return leaf_types.TORCH
    device = tensor.device
    current = getattr(module_for(device.type), "current_device", lambda: device.index)()
    return f"{leaf_types.TORCH}:{device.type if device.index == current else device}"


def has_device(device: str) -> bool:
    """Return whether this process has a device. The name comes from a file, so import nothing."""
    kind, _, index = device.partition(":")
    if kind == "cpu" or kind in _BACKENDS:
        return kind == "cpu" or sys.modules.get(_BACKENDS[kind]) is not None
    module = module_for(kind)
    return hasattr(module, "device_count") and module.device_count() > int(index or 0)


def module_for(kind: str) -> Any:
    """Return the module for a device type, such as `torch.cuda`, or None."""
    torch = sys.modules["torch"]
    with contextlib.suppress(RuntimeError):
        return vars(torch).get(torch.device(kind).type)
    return None


# The part of a tensor that this process holds.


def is_sharded(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def local_shards(tensor: Any) -> LocalShards:
    """Return the part of a tensor that this process holds: all of it, or a `DTensor`'s shard."""
    if not is_sharded(tensor):
        return LocalShards([(None, tensor)], (), leaf_type_of(tensor), _identity_of(tensor))
    local, start = shard_of(tensor)
    identity = _identity_of(local)
    arrays = [] if start is None else [(start, local)]
    shape = tuple(tensor.shape)
    return LocalShards(
        list(arrays), shape, leaf_types.SHARDED_TORCH, identity and (identity, start, shape)
    )


def meta_identity(tensor: Any) -> Hashable:
    """Return a key that is equal for identical views on `meta`, where there are no addresses."""
    local = tensor._local_tensor if is_sharded(tensor) else tensor
    storage = local.untyped_storage()._cdata
    return storage, local.storage_offset(), local.dtype, local.shape, local.stride()


def _identity_of(tensor: Any) -> Hashable:
    """Return a key that is equal for identical views of the same memory, or None if unknown."""
    if tensor.is_meta and not is_uninitialised(tensor) and not is_sparse(tensor):
        return meta_identity(tensor)
    if why_not_plain(tensor) or not tensor.numel() or not (address := address_of(tensor)):
        return None
    signs = tensor.is_conj(), tensor.is_neg()
    return tensor.device, address, tensor.dtype, tensor.shape, tensor.stride(), signs
