"""Moves a PyTorch tensor between an accelerator and the host, a bounded run at a time."""

import sys
from typing import Any

import numpy as np

from tsckpt._core import dtypes
from tsckpt._core.boxes import parts_of_run
from tsckpt._core.slices import Box
from tsckpt._core.types import Array
from tsckpt._values.adapters import pytorch
from tsckpt._values.lazy import Lazy

RUN_BYTES = 4 << 20  # that each thread of a save has in pinned memory
_TYPES_THAT_PIN = ("cuda", "xpu")


def is_on_accelerator(value: Any) -> bool:
    return pytorch.is_tensor(value) and not pytorch.is_on_host(value) and not pytorch.oddity(value)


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


def can_pin(tensor: Any) -> bool:
    return tensor.device.type in _TYPES_THAT_PIN


def part_of(tensor: Any, box: Box) -> Any:
    return tensor.detach()[tuple(slice(axis.start, axis.stop) for axis in box)]


def elements_of(tensor: Any) -> Lazy:
    """Waits for the caller's stream, since the threads that will read the tensor have their own."""
    pytorch.require_storage(tensor)
    is_pinned, shape, dtype = can_pin(tensor), tuple(tensor.shape), dtypes.resolve(tensor.dtype)
    if is_pinned:
        sys.modules["torch"].accelerator.current_stream(tensor.device).synchronize()

    def make(start: int, out: Array) -> None:
        buffer, step = HostBuffer(RUN_BYTES, is_pinned), RUN_BYTES // dtype.itemsize
        for done in range(0, len(out), step):
            for box, target in parts_of_run(shape, start + done, out[done : done + step]):
                part = part_of(tensor, box)
                staged, array = buffer.take(0, part)
                staged.copy_(part if is_pinned else part.cpu())  # XLA's can only make a new one
                np.copyto(target, array)

    return Lazy(shape, dtype, make)
