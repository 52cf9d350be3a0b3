"""PyTorch's tensors."""

import sys
from typing import Any

import numpy as np

from tsckpt._core import dtypes
from tsckpt._core.errors import InvalidArgumentError, UnimplementedError
from tsckpt._core.types import Array
from tsckpt._values.adapters import generic


def owns(value: Any) -> bool:
    return hasattr(value, "resolve_conj")


def to_numpy(value: Any) -> Array:
    """PyTorch exports no gradients, and no sign flips that it has put off."""
    return generic.to_numpy(value.detach().resolve_conj().resolve_neg())


def writable_view(value: Any) -> Array:
    """Not by `numpy()`, which lacks bfloat16 and would stop the storage from being resized."""
    if obstacle := _obstacle(value):
        raise InvalidArgumentError(f"this tensor cannot be filled in place, since it {obstacle}")
    try:
        dtype = dtypes.resolve(value.dtype).numpy
    except UnimplementedError as error:
        raise InvalidArgumentError(error.reason) from None
    if not value.numel():
        return np.empty(value.shape, dtype)
    return np.asarray(_Memory(value)).view(dtype)


def note_change(value: Any) -> None:
    """So that autograd refuses a backward pass that needs the old values."""
    if not value.is_inference():
        sys.modules["torch"].autograd.graph.increment_version(value)


def _obstacle(value: Any) -> str | None:
    torch = sys.modules["torch"]
    if isinstance(value, torch.nn.parameter.UninitializedTensorMixin):
        return "has not been initialised"
    if value.device.type != "cpu":
        return f"is on the device {value.device}, and not in CPU memory"
    if str(value.layout) != "torch.strided" or value.is_nested or value.is_quantized:
        return "is sparse, nested or quantized"
    if value.is_conj() or value.is_neg():
        return "is a conjugated or negated view"
    if type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return f"is a {type(value).__name__}, which keeps its values elsewhere"
    last = sum((n - 1) * step for n, step in zip(value.shape, value.stride(), strict=True))
    needed = (value.storage_offset() + last + 1) * value.element_size()
    return (
        "has lost its storage"
        if value.numel() and value.untyped_storage().nbytes() < needed
        else None
    )


class _Memory:
    """A tensor's elements as NumPy takes them, with no type but their size."""

    def __init__(self, tensor: Any) -> None:
        size, self._storage = tensor.element_size(), tensor.untyped_storage()
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.data_ptr(), False),
            "shape": tuple(tensor.shape),
            "strides": tuple(step * size for step in tensor.stride()),
            "typestr": f"|V{size}",
        }
