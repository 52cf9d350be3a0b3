"""Moves a PyTorch tensor between an accelerator and the host, a bounded run at a time."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from tsckpt._core import dtypes
from tsckpt._core.boxes import parts_of_run
from tsckpt._core.errors import InvalidArgumentError
from tsckpt._core.slices import Box
from tsckpt._core.types import Array
from tsckpt._values import leaf_types
from tsckpt._values.adapters import pytorch
from tsckpt._values.pieces import LazyTensor

RUN_BYTES = 4 << 20  # that each thread of a save has in pinned memory
_TYPES_THAT_PIN = ("cuda", "xpu")
_BACKENDS = {"lazy": "torch._lazy.ts_backend", "xla": "torch_xla"}  # that `torch` has no module for


def is_on_accelerator(value: Any) -> bool:
    return pytorch.is_tensor(value) and not pytorch.is_on_host(value) and not pytorch.oddity(value)


def leaf_type_of(tensor: Any) -> str:
    """Return the form that records a tensor's device.

    The current device goes without its number, so that each rank gets the tensor on its own.
    """
    if tensor.is_cpu:
        return leaf_types.TORCH
    device = tensor.device
    current = getattr(_module_for(device.type), "current_device", lambda: device.index)()
    return f"{leaf_types.TORCH}:{device.type if device.index == current else device}"


def is_available(device: str) -> bool:
    """Whether this process has a device. The name comes from a file, so nothing is imported."""
    kind, _, index = device.partition(":")
    if kind == "cpu" or kind in _BACKENDS:
        return kind == "cpu" or sys.modules.get(_BACKENDS[kind]) is not None
    module = _module_for(kind)
    return hasattr(module, "device_count") and module.device_count() > int(index or 0)


def _module_for(kind: str) -> Any:
    """Return `torch.cuda` or the like, if the type of device has such a module."""
    torch = sys.modules["torch"]
    with contextlib.suppress(RuntimeError):
        return vars(torch).get(torch.device(kind).type)
    return None


class HostBuffer:
    """Memory that a device can copy to and from by itself. PyTorch keeps it for the next use."""

    def __init__(self, size: int, is_pinned: bool) -> None:
        torch = sys.modules["torch"]
        self._bytes = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=is_pinned)

    def take(self, offset: int, like: Any) -> tuple[Any, Array]:
        """A place for a copy of that tensor, as a tensor and as an array."""
        stretch = self._bytes[offset : offset + like.numel() * like.element_size()]
        tensor = stretch.view(like.dtype).view(like.shape)
        return tensor, pytorch.view(tensor)


class DeviceTensor:
    """A tensor that a reader fills through a host buffer. It implements `DeviceArray`."""

    def __init__(self, tensor: Any) -> None:
        self._tensor, self.shape, self.itemsize = tensor, tuple(tensor.shape), tensor.element_size()
        self.can_pin = _can_pin(tensor)

    def new_buffer(self, size: int) -> HostBuffer:
        return HostBuffer(size, self.can_pin)

    def stage(self, box: Box, buffer: Any, offset: int) -> tuple[Array, Callable[[], object]]:
        part = _part_of(self._tensor, box)
        staged, array = buffer.take(offset, part)
        return array, lambda: pytorch.assign(part, staged)  # returns once the buffer is free again


def _can_pin(tensor: Any) -> bool:
    return tensor.device.type in _TYPES_THAT_PIN


def _part_of(tensor: Any, box: Box) -> Any:
    return tensor.detach()[tuple(slice(axis.start, axis.stop) for axis in box)]


def elements_of(tensor: Any) -> LazyTensor:
    """Return a tensor's elements, to be downloaded a run at a time by other threads."""
    pytorch.require_storage(tensor)
    is_pinned, shape, dtype = _can_pin(tensor), tuple(tensor.shape), dtypes.resolve(tensor.dtype)
    address = pytorch.address_of(tensor)
    if is_pinned:  # the other threads have streams of their own
        _module_for(tensor.device.type).current_stream(tensor.device).synchronize()

    def require_in_place() -> None:
        pytorch.require_storage(tensor)
        if pytorch.address_of(tensor) != address:
            raise InvalidArgumentError("its storage was freed or resized while it was being saved")

    def make(start: int, out: Array) -> None:
        buffer, step = HostBuffer(RUN_BYTES, is_pinned), RUN_BYTES // dtype.itemsize
        for done in range(0, len(out), step):
            for box, target in parts_of_run(shape, start + done, out[done : done + step]):
                require_in_place()
                part = _part_of(tensor, box)
                staged, array = buffer.take(0, part)
                staged.copy_(part if is_pinned else part.cpu())  # XLA's can only make a new one
                np.copyto(target, array)
        require_in_place()

    return LazyTensor(shape, dtype, make)
