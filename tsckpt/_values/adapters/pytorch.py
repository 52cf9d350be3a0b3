"""PyTorch's tensors."""

import functools
import sys
from typing import Any

import numpy as np

from tsckpt._core import dtypes
from tsckpt._core.dtypes import DType
from tsckpt._core.errors import InvalidArgumentError, UnimplementedError
from tsckpt._core.types import Array
from tsckpt._values.adapters import generic, pytorch_storages
from tsckpt._values.reader import Memory

_MAX_COPIED_BYTES = 16 << 10
_TYPES_WITHOUT_ADDRESSES = ("lazy", "xla")


def is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_sparse(tensor: Any) -> bool:
    layout = tensor.layout
    return layout is not sys.modules["torch"].strided and "sparse" in str(layout)


def is_on_host(tensor: Any) -> bool:
    return bool(tensor.is_cpu)


def is_host(device: Any) -> bool:
    return bool(sys.modules["torch"].device(device).type == "cpu")


def is_uninitialised(tensor: Any) -> bool:
    """As the parameters of a lazy module are, until it is first called."""
    return isinstance(tensor, sys.modules["torch"].nn.parameter.UninitializedTensorMixin)


def to_numpy(value: Any) -> Array:
    """Return its elements for reading. PyTorch exports no gradients, and no lazy sign flips."""
    if not oddity(value):
        require_storage(value)  # before anything reads it
        if _numpy_dtype(value.dtype) is not None:
            if not value.is_cpu or value.is_conj() or value.is_neg():
                return view(value.cpu().resolve_conj().resolve_neg())
            if value.nbytes <= _MAX_COPIED_BYTES and value.untyped_storage().resizable():
                return _view(value, address_of(value), None).copy()  # quicker than a hold
            hold = pytorch_storages.hold(value)
            return _view(value, address_of(value), hold)
    return generic.to_numpy(value.detach().resolve_conj().resolve_neg())


def from_numpy(array: Array, device: Any = "cpu") -> Any:
    """Make a tensor of an array in C order, or return the array if PyTorch lacks its dtype.

    On the CPU it has the array's memory.
    """
    torch = sys.modules["torch"]
    if (dtype := dtype_for(array.dtype)) is None:
        return array
    if not array.size:
        return empty(array.shape, array.dtype, device)
    tensor = torch.from_numpy(array.reshape(-1).view(np.uint8)).view(dtype).reshape(array.shape)
    return tensor if device == "cpu" else tensor.to(device)


def assign(target: Any, source: Any) -> None:
    """Copy into a tensor, even a parameter or one that was made for inference."""
    with sys.modules["torch"].inference_mode():
        target.copy_(source)


def empty(shape: tuple[int, ...], dtype: np.dtype[Any], device: Any) -> Any:
    return sys.modules["torch"].empty(shape, dtype=dtype_for(dtype), device=device)


def empty_like(tensor: Any, dtype: np.dtype[Any]) -> Any:
    return sys.modules["torch"].empty_like(tensor, dtype=dtype_for(dtype))


@functools.cache
def dtype_for(dtype: np.dtype[Any]) -> Any:
    """None for strings, and for TensorFlow's quantized types, which have no scale."""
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
    if _numpy_dtype(tensor.dtype) is None:
        raise InvalidArgumentError(f"{tensor.dtype} is not a dtype that a checkpoint can hold")
    return dtypes.resolve(tensor.dtype)


def require_fillable(tensor: Any) -> None:
    if obstacle := _obstacle(tensor):
        raise InvalidArgumentError(f"this tensor cannot be filled in place, since it {obstacle}")
    if _numpy_dtype(tensor.dtype) is None:
        dtype_of(tensor)


def memory_of(tensor: Any) -> Memory | None:
    """Describe where its elements lie, if it has any and its device has addresses."""
    dtype = _numpy_dtype(tensor.dtype)
    if dtype is None or oddity(tensor) or not tensor.numel() or not (address := address_of(tensor)):
        return None
    strides = tuple(step * dtype.itemsize for step in tensor.stride())
    return Memory(str(tensor.device), address, tuple(tensor.shape), strides, dtype)


def address_of(tensor: Any) -> int:
    """Return `data_ptr()`, or 0 if it has none, without copying a copy-on-write storage."""
    if not tensor.is_cpu:
        return 0 if tensor.device.type in _TYPES_WITHOUT_ADDRESSES else int(tensor.data_ptr())
    start = pytorch_storages.address_of(tensor)
    return start and start + tensor.storage_offset() * tensor.element_size()


def require_storage(tensor: Any) -> None:
    if _has_lost_its_storage(tensor):
        raise InvalidArgumentError(
            "this tensor has lost its storage, as sharded training's do; gather it first"
        )


def pin(value: Any) -> None:
    """Stop its storage from ever being resized, which would leave a view of it dangling."""
    if not oddity(value) and is_on_host(value):
        pytorch_storages.as_bytes(value.untyped_storage()).numpy()


def view(value: Any) -> Array:
    """Return a NumPy view through which a CPU tensor can be written.

    `numpy()` lacks bfloat16, and would stop the storage from being resized.
    """
    return _view(value, value.data_ptr(), None)


def _view(value: Any, address: int, hold: object) -> Array:
    dtype = _numpy_dtype(value.dtype)
    assert dtype is not None
    if not value.numel():
        return np.empty(value.shape, dtype)
    return np.asarray(_ArrayInterface(value, address, hold)).view(dtype)


def _obstacle(value: Any) -> str | None:
    if reason := oddity(value):
        return reason
    if value.is_conj() or value.is_neg():
        return "is a conjugated or negated view"
    return "has lost its storage" if _has_lost_its_storage(value) else None


def oddity(value: Any) -> str | None:
    """Why its elements do not simply lie in its storage."""
    torch = sys.modules["torch"]
    if is_uninitialised(value):
        return "has not been initialised"
    if value.is_meta:
        return "is on the device meta, which has no memory; call to_empty() on its module first"
    if value.layout is not torch.strided or value.is_nested or value.is_quantized:
        return "is nested or quantized, or has no strides"
    if type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return f"is a {type(value).__name__}, which keeps its values elsewhere"
    return None


def _has_lost_its_storage(value: Any) -> bool:
    if not value.is_cpu and value.device.type in _TYPES_WITHOUT_ADDRESSES:
        return False
    span = count = value.numel()
    if not value.is_contiguous():
        span = 1 + sum((n - 1) * step for n, step in zip(value.shape, value.stride(), strict=True))
    needed = (value.storage_offset() + span) * value.element_size()
    has_room = value.untyped_storage().nbytes() >= needed
    return bool(count) and not (has_room and pytorch_storages.address_of(value))


class _ArrayInterface:
    """A tensor's elements as NumPy takes them, with no type but their size."""

    def __init__(self, tensor: Any, address: int, hold: object) -> None:
        size, self._owners = tensor.element_size(), (tensor.untyped_storage(), hold)
        strides = None if tensor.is_contiguous() else tuple(n * size for n in tensor.stride())
        self.__array_interface__ = {
            "version": 3,
            "data": (address, False),
            "shape": tuple(tensor.shape),
            "strides": strides,
            "typestr": f"|V{size}",
        }
