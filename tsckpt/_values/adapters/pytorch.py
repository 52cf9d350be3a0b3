"""PyTorch's tensors."""

import contextlib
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
    if _is_plain(value):
        if _has_lost_its_storage(value):  # before anything reads it
            raise InvalidArgumentError(
                "this tensor has lost its storage, as sharded training's do; gather it first"
            )
        with contextlib.suppress(UnimplementedError):
            return _view(value.resolve_conj().resolve_neg())
    return generic.to_numpy(value.detach().resolve_conj().resolve_neg())


def writable_view(value: Any) -> Array:
    if obstacle := _obstacle(value):
        raise InvalidArgumentError(f"this tensor cannot be filled in place, since it {obstacle}")
    try:
        return _view(value)
    except UnimplementedError as error:
        raise InvalidArgumentError(error.reason) from None


def pin(value: Any) -> None:
    """Stops its storage from being resized, which would leave a view of it dangling."""
    if _is_plain(value):
        value.new_empty(0, dtype=sys.modules["torch"].uint8).set_(value.untyped_storage()).numpy()


def note_change(value: Any) -> None:
    """So that autograd refuses a backward pass that needs the old values."""
    if not value.is_inference():
        sys.modules["torch"].autograd.graph.increment_version(value)


def _view(value: Any) -> Array:
    """Not by `numpy()`, which lacks bfloat16 and would stop the storage from being resized."""
    dtype = dtypes.resolve(value.dtype).numpy
    if not value.numel():
        return np.empty(value.shape, dtype)
    return np.asarray(_Memory(value)).view(dtype)


def _is_plain(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor) and not _oddity(value)


def _obstacle(value: Any) -> str | None:
    if oddity := _oddity(value):
        return oddity
    if value.is_conj() or value.is_neg():
        return "is a conjugated or negated view"
    return "has lost its storage" if _has_lost_its_storage(value) else None


def _oddity(value: Any) -> str | None:
    """Why its elements do not simply lie in its storage, in CPU memory."""
    torch = sys.modules["torch"]
    if isinstance(value, torch.nn.parameter.UninitializedTensorMixin):
        return "has not been initialised"
    if value.device.type != "cpu":
        return f"is on the device {value.device}, and not in CPU memory"
    if str(value.layout) != "torch.strided" or value.is_nested or value.is_quantized:
        return "is sparse, nested or quantized"
    if type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return f"is a {type(value).__name__}, which keeps its values elsewhere"
    return None


def _has_lost_its_storage(value: Any) -> bool:
    last = sum((n - 1) * step for n, step in zip(value.shape, value.stride(), strict=True))
    needed = (value.storage_offset() + last + 1) * value.element_size()
    storage = value.untyped_storage()
    return bool(value.numel()) and (storage.nbytes() < needed or not storage.data_ptr())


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
