"""PyTorch's tensors."""

import functools
import sys
from typing import Any

import numpy as np

from tsckpt._core import dtypes
from tsckpt._core.errors import InvalidArgumentError, UnimplementedError
from tsckpt._core.types import Array
from tsckpt._values.adapters import generic

_TYPES_WITHOUT_ADDRESSES = ("lazy", "xla")


def owns(value: Any) -> bool:
    return hasattr(value, "resolve_conj")


def is_tensor(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def is_on_host(tensor: Any) -> bool:
    return bool(tensor.is_cpu)


def is_host(device: Any) -> bool:
    return bool(sys.modules["torch"].device(device).type == "cpu")


def is_uninitialised(tensor: Any) -> bool:
    """As the parameters of a lazy module are, until it is first called."""
    return isinstance(tensor, sys.modules["torch"].nn.parameter.UninitializedTensorMixin)


def to_numpy(value: Any) -> Array:
    """PyTorch exports no gradients, and no sign flips that it has put off."""
    if is_tensor(value) and not oddity(value):
        require_storage(value)  # before anything reads it
        if _numpy_dtype(value.dtype) is not None:
            is_as_stored = value.is_cpu and not value.is_conj() and not value.is_neg()
            return view(value if is_as_stored else value.cpu().resolve_conj().resolve_neg())
    return generic.to_numpy(value.detach().resolve_conj().resolve_neg())


def from_numpy(array: Array) -> Any:
    """A tensor with the memory of an array in C order, or the array if PyTorch lacks its dtype."""
    torch = sys.modules["torch"]
    if (dtype := dtype_for(array.dtype)) is None:
        return array
    if not array.size:
        return empty(array.shape, array.dtype, "cpu")
    return torch.from_numpy(array.reshape(-1).view(np.uint8)).view(dtype).reshape(array.shape)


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


def writable_view(value: Any) -> Array:
    require_fillable(value)
    if _numpy_dtype(value.dtype) is None:
        raise InvalidArgumentError(f"{value.dtype} is not a dtype that a checkpoint can hold")
    return view(value)


def require_fillable(tensor: Any) -> None:
    if obstacle := _obstacle(tensor):
        raise InvalidArgumentError(f"this tensor cannot be filled in place, since it {obstacle}")


def require_storage(tensor: Any) -> None:
    if _has_lost_its_storage(tensor):
        raise InvalidArgumentError(
            "this tensor has lost its storage, as sharded training's do; gather it first"
        )


def pin(value: Any) -> None:
    """Stops its storage from being resized, which would leave a view of it dangling."""
    if is_tensor(value) and not oddity(value) and is_on_host(value):
        value.new_empty(0, dtype=sys.modules["torch"].uint8).set_(value.untyped_storage()).numpy()


def note_change(value: Any) -> None:
    """So that autograd refuses a backward pass that needs the old values."""
    if not value.is_inference():
        sys.modules["torch"].autograd.graph.increment_version(value)


def view(value: Any) -> Array:
    """Not by `numpy()`, which lacks bfloat16 and would stop the storage from being resized."""
    dtype = _numpy_dtype(value.dtype)
    assert dtype is not None
    if not value.numel():
        return np.empty(value.shape, dtype)
    return np.asarray(_Memory(value)).view(dtype)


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
        return "is sparse, nested or quantized"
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
    storage = value.untyped_storage()
    return bool(count) and (storage.nbytes() < needed or not storage.data_ptr())


class _Memory:
    """A tensor's elements as NumPy takes them, with no type but their size."""

    def __init__(self, tensor: Any) -> None:
        size, self._storage = tensor.element_size(), tensor.untyped_storage()
        strides = None if tensor.is_contiguous() else tuple(n * size for n in tensor.stride())
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.data_ptr(), False),
            "shape": tuple(tensor.shape),
            "strides": strides,
            "typestr": f"|V{size}",
        }
